/* A matmul as gemm calls.
 *
 * Letters that follow each other in every tensor that has them are merged. The three that make the
 * largest product that a gemm can address become its m, n and k, another becomes its batch, and any
 * that remain are loops over calls. */
#include "runtime/executor/call.h"
#include "runtime/plan/query.h"
#include "runtime/plan/spec.h"

enum { A = AP_MATMUL_A, B = AP_MATMUL_B, RESULT = AP_MATMUL_RESULT };

/* Stands for a dim that the gemm does not need. */
static const ap_letter unit = {.extent = 1};

static bool wraps(const ap_letter *outer, const ap_letter *inner) {
  for (int tensor = 0; tensor < AP_MATMUL_TENSORS; tensor++)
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
  if (candidate.size > best->size && is_row_major(RESULT, m, n, &g->result_row_stride) &&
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
    if (letter->strides[RESULT] && letter->extent > (largest ? largest->extent : 1))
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

static ap_status add_loops(const ap_preparation *p, const ap_letter *letter, int num_letters,
                           const choice *c, ap_gemm gemm) {
  if (num_letters == 0)
    return ap_add_call(p, (ap_call){.kind = AP_CALL_GEMM, .gemm = gemm});
  int64_t item = ap_dtype_bytes(gemm.dtype);
  for (int64_t i = 0; i < letter->extent; i++) {
    AP_TRY(add_loops(p, letter + 1, num_letters - 1, c, gemm));
    gemm.a = (const char *)gemm.a + letter->strides[c->left] * item;
    gemm.b = (const char *)gemm.b + letter->strides[c->right] * item;
    gemm.result = (char *)gemm.result + letter->strides[RESULT] * item;
    gemm.accumulate |= !letter->strides[RESULT];
  }
  return AP_OK;
}

ap_status ap_prepare_matmul(const ap_preparation *p) {
  const ap_type *types[AP_MATMUL_TENSORS];
  ap_region blocks[AP_MATMUL_TENSORS];
  for (int tensor = 0; tensor < AP_MATMUL_TENSORS; tensor++) {
    types[tensor] = ap_operand_type(p->plan, p->program, p->instruction, tensor);
    blocks[tensor] = ap_prepared_region(p, tensor);
  }
  ap_letters letters;
  AP_TRY(ap_spec_read(p->instruction->spec, types, p->rank, p->err, &letters));
  int64_t result_bytes = ap_box_elements(&blocks[RESULT].box) * ap_dtype_bytes(types[A]->dtype);
  if (result_bytes == 0)
    return AP_OK;
  if (ap_box_elements(&blocks[A].box) == 0 || ap_box_elements(&blocks[B].box) == 0)
    return ap_add_call(
        p, (ap_call){.kind = AP_CALL_ZERO, .zero = {blocks[RESULT].data, result_bytes}});

  merge_letters(&letters);
  choice best = {0};
  search(&letters, (choice){.left = A, .right = B}, 0, &best);
  search(&letters, (choice){.left = B, .right = A}, 0, &best);
  for (int side = 0; side < AP_COUNT(best.taken); side++)
    if (best.taken[side])
      *best.taken[side] = unit;
  take_batch(&letters, &best);
  best.gemm.dtype = types[A]->dtype;
  best.gemm.a = blocks[best.left].data;
  best.gemm.b = blocks[best.right].data;
  best.gemm.result = blocks[RESULT].data;
  return add_loops(p, letters.items, letters.count, &best, best.gemm);
}
