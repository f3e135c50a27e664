#include "tests/gpu/calls/attention_reference.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* The indices of b, h, g, q and k in the rank's blocks. */
typedef struct position {
  int64_t of[5];
} position;

static double *row_at(const attention_values *a, int role, position at) {
  double *row = a->values[role];
  for (int i = 0; i < 5; i++)
    row += at.of[i] * ap_dim_named(&a->tensors[role], "bhgqk"[i]).stride;
  return row;
}

static double dot(const double *x, const double *y, int64_t depth) {
  double sum = 0;
  for (int64_t i = 0; i < depth; i++)
    sum += x[i] * y[i];
  return sum;
}

static void add_to(double *sum, double weight, const double *x, int64_t depth) {
  for (int64_t i = 0; i < depth; i++)
    sum[i] += weight * x[i];
}

#define FOR_KEYS for (at.of[4] = 0; at.of[4] < keys; at.of[4]++)
#define ROW(role) row_at(a, role, at)

static void attend(const attention_values *a, position at, double *weights) {
  int64_t keys = ap_dim_named(&a->tensors[K], 'k').extent;
  int64_t depth = ap_dim_named(&a->tensors[Q], 'd').extent;
  int64_t query = ap_dim_named(&a->tensors[Q], 'q').offset + at.of[3];
  double scale = 1 / sqrt((double)depth), top = -INFINITY, total = 0;
  int64_t first_id = at.of[0] * keys;
  keys = a->causal && query < keys ? query + 1 : keys;
  FOR_KEYS {
    /* A score is an f32, so a huge mask swallows the product. */
    double mask = a->values[MASK] ? *ROW(MASK) : 0;
    if (a->ids[0] && a->ids[0][first_id + at.of[3]] != a->ids[1][first_id + at.of[4]])
      mask = -INFINITY;
    weights[at.of[4]] = (float)(dot(ROW(Q), ROW(K), depth) * scale + mask);
    top = fmax(top, weights[at.of[4]]);
  }
  *ROW(LSE) = top;
  if (top == -INFINITY)
    return;
  FOR_KEYS total += weights[at.of[4]] = exp(weights[at.of[4]] - top);
  *ROW(LSE) += log(total);
  FOR_KEYS add_to(ROW(OUT), weights[at.of[4]] /= total, ROW(V), depth);
  double delta = dot(ROW(DOUT), ROW(OUT), depth);
  FOR_KEYS {
    double dscore = weights[at.of[4]] * (dot(ROW(DOUT), ROW(V), depth) - delta) * scale;
    add_to(ROW(DV), weights[at.of[4]], ROW(DOUT), depth);
    add_to(ROW(DQ), dscore, ROW(K), depth);
    add_to(ROW(DK), dscore, ROW(Q), depth);
  }
}

void attention_reference(const attention_values *a) {
  const ap_strided *q = &a->tensors[Q], *k = &a->tensors[K];
  ap_strided_dim heads = ap_dim_named(q, 'h'), kv_heads = ap_dim_named(k, 'g');
  double *weights = calloc((size_t)ap_dim_named(k, 'k').extent, sizeof *weights);
  for (int64_t b = 0; weights && b < ap_dim_named(q, 'b').extent; b++)
    for (int64_t h = 0; h < heads.extent; h++) {
      int64_t g = (heads.offset + h) / (heads.size / kv_heads.size) - kv_heads.offset;
      for (int64_t query = 0; query < ap_dim_named(q, 'q').extent; query++)
        attend(a, (position){{b, h, g, query}}, weights);
    }
  free(weights);
}
