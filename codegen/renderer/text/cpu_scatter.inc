/* Each worker owns a run of the table's rows. It threads the positions that name each row into a
 * list, in its workspace, and then writes each row once. */
#define AP_STRIP 512

AP_INLINE void ap_scatter_rows(const ap_scatter *s, void *workspace, ap_i64 worker,
                               ap_i64 workers) {
  ap_i64 *first = workspace, *next = first + s->num_rows;
  ap_i64 begin = s->num_rows * worker / workers, end = s->num_rows * (worker + 1) / workers;
  for (ap_i64 row = begin; row < end; row++)
    first[row] = -1;
  for (ap_i64 position = s->num_ids - 1; position >= 0; position--) {
    ap_i64 row = ap_scatter_row(s, position);
    if (row >= begin && row < end) {
      next[position] = first[row];
      first[row] = position;
    }
  }
  for (ap_i64 row = begin; row < end; row++) {
    if (first[row] < 0) {
      AP_FOR_LANES(i, 0, s->width) ap_put(s->is_bf16, s->table, row * s->width + i, 0.0f);
      continue;
    }
    for (ap_i64 at = 0; at < s->width; at += AP_STRIP) {
      ap_i64 count = ap_min_i64(AP_STRIP, s->width - at);
      double sum[AP_STRIP];
      AP_FOR_LANES(i, 0, count) sum[i] = 0.0;
      for (ap_i64 position = first[row]; position >= 0; position = next[position])
        AP_FOR_LANES(i, 0, count) {
          sum[i] += ap_get(s->is_bf16, s->rows, position * s->width + at + i);
        }
      AP_FOR_LANES(i, 0, count) {
        ap_put(s->is_bf16, s->table, row * s->width + at + i, (float)sum[i]);
      }
    }
  }
}
