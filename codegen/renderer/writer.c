/* Indented lines, small expressions and checked sizes, for all that writes kernels. */
#include "codegen/renderer/writer.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/checked.h"

ap_writer ap_writer_start(const ap_idiom *idiom, ap_signature signature, ap_arena *arena,
                          ap_launches *out) {
  *out = (ap_launches){0};
  return (ap_writer){.idiom = idiom, .signature = signature, .arena = arena, .out = out};
}

ap_status ap_writer_finish(ap_writer *w, ap_error *err) {
  ap_arena_release(&w->phrases);
  ap_text_release(&w->text);
  if (w->failed)
    return ap_out_of_memory(err);
  if (w->overflowed)
    return ap_fail(err, AP_INVALID, "a kernel is too large: its work overflows 64 bits");
  int buffers = w->signature.num_buffers + (w->out->scratch_bytes > 0);
  if (buffers > AP_MAX_KERNEL_BUFFERS || w->signature.num_cuts > AP_MAX_KERNEL_CUTS)
    return ap_fail(err, AP_INVALID,
                   "a kernel takes %d buffers and %d cuts; the limits are %d and %d", buffers,
                   w->signature.num_cuts, AP_MAX_KERNEL_BUFFERS, AP_MAX_KERNEL_CUTS);
  return AP_OK;
}

void ap_launch_begin(ap_writer *w, int64_t work) {
  ap_launch_current(w)->work = work;
  w->idiom->begin(w);
}

void ap_launch_end(ap_writer *w) {
  while (w->depth > 0)
    ap_close(w);
  ap_kernel *kernel = ap_launch_current(w);
  kernel->source = ap_text_finish(&w->text, w->arena);
  w->failed |= !kernel->source;
  w->out->count++;
}

AP_PRINTF(2, 0) static const char *say_list(ap_writer *w, const char *format, va_list arguments) {
  va_list again;
  va_copy(again, arguments);
  int length = vsnprintf(NULL, 0, format, again);
  va_end(again);
  char *phrase = length < 0 ? NULL : ap_arena_array(&w->phrases, (int64_t)length + 1, 1);
  if (phrase && vsnprintf(phrase, (size_t)length + 1, format, arguments) == length)
    return phrase;
  w->failed = true;
  return "";
}

const char *ap_say(ap_writer *w, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const char *phrase = say_list(w, format, arguments);
  va_end(arguments);
  return phrase;
}

void ap_line(ap_writer *w, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  ap_text_printf(&w->text, "%*s%s\n", 2 * w->depth, "", say_list(w, format, arguments));
  va_end(arguments);
}

void ap_open(ap_writer *w, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  ap_line(w, "%s {", say_list(w, format, arguments));
  va_end(arguments);
  w->depth++;
}

void ap_close(ap_writer *w) {
  w->depth--;
  ap_line(w, "}");
}

const char *ap_say_number(ap_writer *w, int64_t number) { return ap_say(w, "%" PRId64, number); }

const char *ap_say_extent(ap_writer *w, ap_extent extent) {
  return extent.cut == AP_NO_CUT ? ap_say_number(w, extent.largest)
                                 : ap_say(w, "extent%d", extent.cut);
}

const char *ap_say_offset(ap_writer *w, int cut) {
  return cut == AP_NO_CUT ? "0" : ap_say(w, "offset%d", cut);
}

const char *ap_say_sum(ap_writer *w, const char *a, const char *b) {
  if (strcmp(a, "0") == 0)
    return b;
  return strcmp(b, "0") == 0 ? a : ap_say(w, "%s + %s", a, b);
}

const char *ap_say_scaled(ap_writer *w, const char *a, int64_t factor) {
  if (factor == 0 || strcmp(a, "0") == 0)
    return "0";
  if (strcmp(a, "1") == 0)
    return ap_say_number(w, factor);
  return factor == 1 ? a : ap_say(w, "%s * %" PRId64, a, factor);
}

const char *ap_say_product(ap_writer *w, const ap_extent *extents, uint32_t chosen) {
  const char *varying = NULL;
  int64_t fixed = 1;
  for (int dim = 0; chosen >> dim; dim++) {
    if (!(chosen >> dim & 1))
      continue;
    if (extents[dim].cut == AP_NO_CUT)
      fixed = ap_times(w, fixed, extents[dim].largest);
    else
      varying =
          ap_say(w, "%s%sextent%d", varying ? varying : "", varying ? " * " : "", extents[dim].cut);
  }
  return ap_say_scaled(w, varying ? varying : "1", fixed);
}

int64_t ap_largest_product(ap_writer *w, const ap_extent *extents, uint32_t chosen) {
  int64_t product = 1;
  for (int dim = 0; chosen >> dim; dim++)
    if (chosen >> dim & 1)
      product = ap_times(w, product, extents[dim].largest);
  return product;
}

int64_t ap_times(ap_writer *w, int64_t a, int64_t b) {
  int64_t product;
  if (ap_checked_mul(a, b, &product))
    return product;
  w->overflowed = true;
  return 1;
}

int64_t ap_plus(ap_writer *w, int64_t a, int64_t b) {
  int64_t sum;
  if (ap_checked_add(a, b, &sum))
    return sum;
  w->overflowed = true;
  return 1;
}

int64_t ap_power_of_two(int64_t wanted, int64_t limit) {
  int64_t power = 1;
  while (power < wanted && power < limit)
    power *= 2;
  return power;
}

const char *ap_element_type(ap_dtype dtype) {
  static const char *const names[] = {
      [AP_F32] = "float", [AP_BF16] = "ap_bf16", [AP_I64] = "ap_i64", [AP_I1] = "ap_i1"};
  return names[dtype];
}
