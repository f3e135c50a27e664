/* Two launches and no atomics. The first threads the positions that name each row into a list, in
 * order; the second walks the lists. `links` has each row's first position, then each position's
 * next. */

/* Each warp owns every so many rows, and reads all the ids, from the last to the first. */
AP_INLINE void ap_link_ids(const ap_scatter *s, ap_i64 *links) {
  const unsigned warps = gridDim.x * (blockDim.x / 32); /* a power of two */
  const unsigned warp = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  ap_i64 *first = links, *next = links + s->num_rows;
  for (ap_i64 row = warp + (ap_i64)lane * warps; row < s->num_rows; row += 32 * warps)
    first[row] = -1;
  __syncwarp();
  for (ap_i64 at = (s->num_ids + 31) / 32 * 32 - 32; at >= 0; at -= 32) {
    const ap_i64 row = at + lane < s->num_ids ? ap_scatter_row(s, at + lane) : -1;
    unsigned waiting = __ballot_sync(AP_WARP, row >= 0 && (row & (warps - 1)) == warp);
    while (waiting) {
      const int leader = __ffs(waiting) - 1;
      const unsigned same = __ballot_sync(AP_WARP, row == __shfl_sync(AP_WARP, row, leader));
      const unsigned later = same >> lane >> 1;
      if (same >> lane & 1)
        next[at + lane] = later ? at + lane + __ffs(later) : first[row];
      __syncwarp();
      if ((int)lane == leader)
        first[row] = at + lane;
      __syncwarp();
      waiting &= ~same;
    }
  }
}

/* LANES divides the width. */
template <typename T, int LANES> AP_INLINE void ap_sum_linked(const ap_scatter *s, ap_i64 *links) {
  const ap_i64 packs = s->width / LANES, *next = links + s->num_rows;
  AP_FOR_ITEMS(ap_i64, item, s->num_rows * packs, 1) {
    ap_sum sum[LANES] = {};
    for (ap_i64 position = links[item / packs]; position >= 0; position = next[position]) {
      const T *from = (const T *)s->rows + position * s->width + item % packs * LANES;
      const ap_pack<T, LANES> term = ap_load<LANES>(from, LANES);
      AP_FOR_LANES(i, LANES, LANES) sum[i] = ap_add(sum[i], term.lanes[i]);
    }
    ap_pack<T, LANES> result;
    AP_FOR_LANES(i, LANES, LANES) result.lanes[i] = sum[i];
    ap_store((T *)s->table + item * LANES, result, LANES);
  }
}
