/* Letters that follow each other in every tensor that has them are merged. The three that make the
 * largest product that a gemm can address become its m, n and k, another becomes its batch, and any
 * that remain are loops over calls. */
#include "runtime/device/product.h"

#include <string.h>

enum { A = AP_MATMUL_A, B = AP_MATMUL_B, BIAS = AP_MATMUL_BIAS, RESULT = AP_PRODUCT_RESULT };

typedef struct ap_letters {
  int count;
  ap_letter items[AP_PRODUCT_TENSORS * AP_MAX_DIMS];
} ap_letters;

/* Stands for a dim that the gemm does not need. */
static const ap_letter unit = {.extent = 1};

static bool wraps(const ap_letter *outer, const ap_letter *inner) {
  for (int tensor = 0; tensor < AP_PRODUCT_TENSORS; tensor++)
    if (outer->strides[tensor] != inner->strides[tensor] * inner->extent)
      return false;
  return true;
}

/* A letter that is merged away, or taken by the gemm, is left as a unit. */
static void merge_letters(ap_letters *letters) {
  for (int i = 0; i < letters->count; i++)
    for (int j = 0; j < letters->count; j++) {
      ap_letter *inner = &letters->items[i], *outer = &letters->items[j];
      if (inner->extent > 1 && outer->extent > 1 && wraps(outer, inner)) {
        inner->extent *= outer->extent;
        *outer = unit;
        j = -1;
      }
    }
}

static bool is_only_in(const ap_letter *letter, int first, int second) {
  return letter->extent > 1 && letter->strides[first] && letter->strides[second] &&
         !letter->strides[A + B + RESULT - first - second];
}

static bool is_row_major(int tensor, const ap_letter *rows, const ap_letter *columns,
                         int64_t *out_row_stride) {
  *out_row_stride = rows->extent > 1 ? rows->strides[tensor] : columns->extent;
  return columns->extent == 1 || columns->strides[tensor] == 1;
}

static bool is_matrix(int tensor, const ap_letter *rows, const ap_letter *columns,
                      bool *out_transposed, int64_t *out_row_stride) {
  *out_transposed = !is_row_major(tensor, rows, columns, out_row_stride);
  return !*out_transposed || is_row_major(tensor, columns, rows, out_row_stride);
}

/* A result that is stored transposed is the product of the operands swapped. */
typedef struct choice {
  int left, right;
  bool has_bias;
  ap_letter *taken[3]; /* m, n and k; NULL for a unit */
  ap_gemm gemm;
  double size;
} choice;

static void consider(choice candidate, choice *best) {
  const ap_letter *m = candidate.taken[0] ? candidate.taken[0] : &unit;
  const ap_letter *n = candidate.taken[1] ? candidate.taken[1] : &unit;
  const ap_letter *k = candidate.taken[2] ? candidate.taken[2] : &unit;
  ap_gemm *g = &candidate.gemm;
  *g = (ap_gemm){.m = m->extent, .n = n->extent, .k = k->extent, .batch = 1};
  candidate.size = (double)g->m * (double)g->n * (double)g->k;
  bool fits_bias = !m->strides[BIAS] && (!candidate.has_bias || n->extent == 1 || n->strides[BIAS]);
  if (candidate.size > best->size && fits_bias &&
      is_row_major(RESULT, m, n, &g->result_row_stride) &&
      is_matrix(candidate.left, m, k, &g->transpose_a, &g->a_row_stride) &&
      is_matrix(candidate.right, k, n, &g->transpose_b, &g->b_row_stride))
    *best = candidate;
}

static void search(ap_letters *letters, choice candidate, int side, choice *best) {
  if (side == AP_COUNT(candidate.taken)) {
    consider(candidate, best);
    return;
  }
  const int tensors[][2] = {{candidate.left, RESULT}, {candidate.right, RESULT}, {A, B}};
  search(letters, candidate, side + 1, best);
  for (int i = 0; i < letters->count; i++) {
    candidate.taken[side] = &letters->items[i];
    if (is_only_in(candidate.taken[side], tensors[side][0], tensors[side][1]))
      search(letters, candidate, side + 1, best);
  }
}

static void take_batch(ap_letters *letters, choice *c) {
  ap_letter *largest = NULL;
  for (int i = 0; i < letters->count; i++) {
    ap_letter *letter = &letters->items[i];
    if (letter->strides[RESULT] && !letter->strides[BIAS] &&
        letter->extent > (largest ? largest->extent : 1))
      largest = letter;
  }
  if (!largest)
    return;
  c->gemm.batch = largest->extent;
  c->gemm.a_batch_stride = largest->strides[c->left];
  c->gemm.b_batch_stride = largest->strides[c->right];
  c->gemm.result_batch_stride = largest->strides[RESULT];
  *largest = unit;
}

static void read_letters(const ap_library_call *call, ap_letters *letters) {
  char names[AP_COUNT(letters->items)];
  *letters = (ap_letters){0};
  for (int i = 0; i < call->num_tensors; i++) {
    const ap_strided *tensor = &call->tensors[i];
    for (int dim = 0; dim < tensor->rank; dim++) {
      const char *known = memchr(names, tensor->letters[dim], (size_t)letters->count);
      int index = known ? (int)(known - names) : letters->count++;
      names[index] = tensor->letters[dim];
      letters->items[index].extent = tensor->dims[dim].extent;
      letters->items[index].strides[i == call->num_read ? RESULT : i] = tensor->dims[dim].stride;
    }
  }
}

ap_status ap_product_of(const ap_library_call *call, ap_error *err, ap_product *out_product) {
  const ap_strided *result = &call->tensors[call->num_read];
  ap_product *p = out_product;
  *p = (ap_product){.has_bias = call->num_read > BIAS,
                    .accumulates = call->numbers[AP_MATMUL_ACCUMULATES]};
  if (ap_strided_elements(&call->tensors[A]) == 0 || ap_strided_elements(&call->tensors[B]) == 0) {
    p->zeroed_bytes = ap_strided_elements(result) * ap_dtype_bytes(result->dtype);
    return p->has_bias ? ap_fail(err, AP_INVALID, "a product with a bias has nothing to sum")
                       : AP_OK;
  }

  ap_letters letters;
  read_letters(call, &letters);
  merge_letters(&letters);
  choice best = {0};
  search(&letters, (choice){.left = A, .right = B, .has_bias = p->has_bias}, 0, &best);
  search(&letters, (choice){.left = B, .right = A, .has_bias = p->has_bias}, 0, &best);
  for (int side = 0; side < AP_COUNT(best.taken); side++)
    if (best.taken[side])
      *best.taken[side] = unit;
  take_batch(&letters, &best);
  p->gemm = best.gemm;
  p->gemm.dtype = call->tensors[A].dtype;
  p->gemm.result_dtype = result->dtype;
  p->left = best.left;
  p->right = best.right;
  for (int i = 0; i < letters.count; i++)
    if (letters.items[i].extent > 1)
      p->loops[p->num_loops++] = letters.items[i];
  return AP_OK;
}

typedef struct run {
  ap_device *device;
  ap_stream stream;
  const ap_product *product;
  ap_gemm_function *function;
  void *context;
} run;

static ap_status run_loops(const run *r, int loop, ap_gemm gemm, ap_error *err) {
  if (loop == r->product->num_loops)
    return r->function(r->device, r->stream, r->context, &gemm, err);
  const ap_letter *letter = &r->product->loops[loop];
  int64_t item = ap_dtype_bytes(gemm.dtype), result_item = ap_dtype_bytes(gemm.result_dtype);
  for (int64_t i = 0; i < letter->extent; i++) {
    AP_TRY(run_loops(r, loop + 1, gemm, err));
    gemm.a = (const char *)gemm.a + letter->strides[r->product->left] * item;
    gemm.b = (const char *)gemm.b + letter->strides[r->product->right] * item;
    gemm.result = (char *)gemm.result + letter->strides[RESULT] * result_item;
    gemm.accumulate |= !letter->strides[RESULT];
    gemm.bias = gemm.bias && letter->strides[RESULT]
                    ? (const char *)gemm.bias + letter->strides[BIAS] * result_item
                    : NULL;
  }
  return AP_OK;
}

ap_status ap_run_product(ap_device *device, ap_stream stream, const ap_product *product,
                         void *const *data, int64_t micro_batch, ap_gemm_function *function,
                         void *context, ap_error *err) {
  ap_gemm gemm = product->gemm;
  gemm.accumulate = product->accumulates && micro_batch > 0;
  gemm.result = data[BIAS + product->has_bias];
  if (product->zeroed_bytes > 0)
    return gemm.accumulate
               ? AP_OK
               : device->table->zero(device, stream, gemm.result, product->zeroed_bytes, err);
  gemm.a = data[product->left];
  gemm.b = data[product->right];
  gemm.bias = product->has_bias ? data[BIAS] : NULL;
  return run_loops(&(run){device, stream, product, function, context}, 0, gemm, err);
}
