/* The spellings that ap_spelling_of() chooses from. */
#ifndef AP_CODEGEN_SPELLING_TARGETS_H
#define AP_CODEGEN_SPELLING_TARGETS_H

#include "codegen/spelling/spelling.h"

extern const ap_spelling ap_cpu_spelling, ap_cuda_spelling;

#endif
