/* A kernel's source as an outline and the numbers in it. Plans for other shapes have kernels of the
 * same outline, so one that is built with those numbers as arguments serves them all. */
#ifndef AP_RUNTIME_DEVICE_KERNEL_OUTLINE_H
#define AP_RUNTIME_DEVICE_KERNEL_OUTLINE_H

#include "base/hash.h"
#include "base/text.h"
#include "runtime/plan/plan.h"

/* The arguments follow the room for the cuts. */
enum { AP_FIRST_ARGUMENT = 2 * AP_MAX_KERNEL_CUTS, AP_MAX_KERNEL_ARGUMENTS = 192 };

typedef struct ap_literal {
  int64_t start, end; /* in the source */
  int64_t value;      /* of a float, its bits */
  bool is_float;
  bool is_argument;
} ap_literal;

typedef struct ap_outline {
  ap_digest digest;
  AP_VEC(ap_literal) literals;
} ap_outline;

AP_NODISCARD ap_status ap_outline_of(const char *source, ap_arena *arena, ap_error *err,
                                     ap_outline *out_outline);

/* In how many numbers that are compiled into `built` the two differ; -1 for different outlines. */
int64_t ap_outline_distance(const ap_outline *built, const ap_outline *wanted);
/* Makes arguments of those numbers of `wanted`, and of the arguments of `built`, unless they are
 * too many. */
void ap_outline_widen(const ap_outline *built, ap_outline *wanted);

void ap_outline_print(ap_text *text, const ap_outline *outline, const char *source);

#endif
