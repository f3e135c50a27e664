/* Wraps the statements for one slice in a loop over the slices. An item is a
 * slice, and a team is one worker or one thread. */
#include "codegen/renderer/slices.h"

#include "base/checked.h"

/* Returns the expression that counts the slices, and gives the most that there can be. */
static const char *count_slices(ap_writer *w, const ap_sliced_tensor *result, int64_t *out_most) {
  ap_extent extents[AP_MAX_DIMS];
  uint32_t outer = 0;
  for (int dim = 0; dim < result->rank; dim++) {
    extents[dim] = result->dims[dim].extent;
    outer |= (uint32_t)!result->dims[dim].is_inner << dim;
  }
  *out_most = ap_largest_product(w, extents, outer);
  return ap_say_product(w, extents, outer);
}

/* A dim that is empty everywhere leaves no item, but a compiler still objects to dividing by 0. */
static void write_indices(ap_writer *w, const ap_sliced_tensor *result) {
  ap_line(w, "ap_i64 ap_rest = item;");
  for (int dim = result->rank; dim-- > 0;) {
    ap_extent extent = result->dims[dim].extent;
    extent.largest = ap_max(extent.largest, 1);
    if (result->dims[dim].is_inner)
      continue;
    ap_line(w, "const ap_i64 ap_at%d = ap_rest %% %s;", dim, ap_say_extent(w, extent));
    ap_line(w, "ap_rest /= %s;", ap_say_extent(w, extent));
  }
}

static void write_letters(ap_writer *w, const ap_slices *slices) {
  uint32_t written = 0;
  for (int i = 0; i < slices->num_tensors; i++)
    for (int dim = 0; dim < slices->tensors[i].rank; dim++) {
      const ap_sliced_dim *d = &slices->tensors[i].dims[dim];
      if (!d->letter || written >> (d->letter - 'a') & 1)
        continue;
      written |= 1U << (d->letter - 'a');
      ap_line(w, "const ap_i64 n_%c = %s, first_%c = %s;", d->letter,
              d->is_inner ? ap_say_extent(w, d->extent) : "1", d->letter,
              ap_say_sum(w, ap_say_offset(w, d->cut),
                         d->is_inner ? "0" : ap_say(w, "ap_at%d", d->follows)));
      ap_line(w, "(void)n_%c, (void)first_%c;", d->letter, d->letter);
    }
}

static const char *reader_name(ap_writer *w, const ap_slices *slices, int tensor) {
  return tensor < slices->num_read ? ap_say(w, "in%d", tensor)
                                   : ap_say(w, "got%d", tensor - slices->num_read);
}

/* It reads only names that start with ap_, since the statements may declare any other. */
static void write_macro(ap_writer *w, const ap_slices *slices, int tensor) {
  const ap_sliced_tensor *t = &slices->tensors[tensor];
  const char *parameters = "", *at = "(ap_i64)0";
  ap_line(w, "%s%s *ap_b%d = b%d;", tensor < slices->num_read ? "const " : "",
          ap_element_type(t->dtype), tensor, tensor);
  ap_line(w, "(void)ap_b%d;", tensor);
  for (int dim = 0; dim < t->rank; dim++) {
    const ap_sliced_dim *d = &t->dims[dim];
    if (d->is_inner)
      parameters = ap_say(w, "%s%sp%d", parameters, *parameters ? ", " : "", dim);
    const char *extent = ap_say(w, "ap_n%d_%d", tensor, dim);
    ap_line(w, "const ap_i64 %s = %s;", extent, ap_say_extent(w, d->extent));
    ap_line(w, "(void)%s;", extent);
    at = ap_say(w, "(%s * %s + %s)", at, extent,
                d->is_inner      ? ap_say(w, "(p%d)", dim)
                : d->follows < 0 ? "0"
                                 : ap_say(w, "ap_at%d", d->follows));
  }
  ap_line(w, "#define %s(%s) %s(ap_b%d[%s])", reader_name(w, slices, tensor), parameters,
          t->dtype == AP_BF16 ? "ap_widen" : "", tensor, at);
  if (tensor >= slices->num_read)
    ap_line(w, "#define out%d(%s%svalue) (ap_b%d[%s] = %s)", tensor - slices->num_read, parameters,
            *parameters ? ", " : "", tensor, at,
            t->dtype == AP_BF16 ? "ap_narrow(ap_round_bf16(value))"
            : t->dtype == AP_I1 ? "(value) != 0"
                                : "(value)");
}

static int64_t count_elements(ap_writer *w, const ap_slices *slices) {
  int64_t total = 0;
  for (int i = 0; i < slices->num_tensors; i++) {
    int64_t elements = 1;
    for (int dim = 0; dim < slices->tensors[i].rank; dim++)
      elements = ap_times(w, elements, slices->tensors[i].dims[dim].extent.largest);
    total = ap_plus(w, total, elements);
  }
  return total;
}

ap_status ap_render_slices(const ap_idiom *idiom, const ap_slices *slices, ap_arena *arena,
                           ap_error *err, ap_launches *out) {
  ap_kernel_buffer *buffers;
  AP_TRY_NEW(arena, buffers, slices->num_tensors, err);
  for (int i = 0; i < slices->num_tensors; i++)
    buffers[i].dtype = slices->tensors[i].dtype;
  ap_signature signature = {.num_buffers = slices->num_tensors,
                            .num_read = slices->num_read,
                            .num_cuts = slices->num_cuts,
                            .buffers = buffers};
  ap_writer w = ap_writer_start(idiom, signature, arena, out);
  const ap_sliced_tensor *result = &slices->tensors[slices->num_read];
  out->scratch_bytes = slices->takes_workspace;
  int64_t most;
  const char *count = count_slices(&w, result, &most);
  ap_launch_begin(&w, count_elements(&w, slices));
  idiom->for_items(&w, count, most, 1);
  write_indices(&w, result);
  write_letters(&w, slices);
  for (int i = 0; i < slices->num_tensors; i++)
    write_macro(&w, slices, i);
  ap_line(&w, "{\n%s\n}", slices->text);
  for (int i = 0; i < slices->num_tensors; i++)
    ap_line(&w, "#undef %s", reader_name(&w, slices, i));
  for (int i = slices->num_read; i < slices->num_tensors; i++)
    ap_line(&w, "#undef out%d", i - slices->num_read);
  ap_launch_end(&w);
  return ap_writer_finish(&w, err);
}
