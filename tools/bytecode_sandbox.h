/* MLIR's bytecode reader can crash, spin or take all memory on a damaged file, and no look at the
 * bytes beforehand can tell. So the commands first let a child process read it, within limits. */
#ifndef AP_TOOLS_BYTECODE_SANDBOX_H
#define AP_TOOLS_BYTECODE_SANDBOX_H

#include "base/text.h"

/* Accepts text at once. Bytecode that fails must not be read again, since even a reading that ends
 * in an error may have damaged the heap. It forks, so it belongs before the first thread. */
AP_NODISCARD ap_status try_bytecode(const ap_text *source, const char *name, ap_error *err);

#endif
