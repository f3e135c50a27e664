
/* Convolution where no library takes it, one element of the result at a time. The tensors are
 * those of ir/ops/convolution.c, with three dims of space. */
typedef struct ap_space_dim {
  ap_i64 x, y, taps, stride, padding, dilation;
} ap_space_dim;

typedef struct ap_convolution {
  int is_bf16;
  const void *x, *y, *w;
  ap_i64 batch, channels, filters, depth; /* the depth is the channels of a group */
  ap_space_dim dims[3];
} ap_convolution;

#define AP_VOLUME(c, field) ((c)->dims[0].field * (c)->dims[1].field * (c)->dims[2].field)

/* The place in x that a tap reads for a place in y, or -1. Places count the batch too. */
AP_INLINE ap_i64 ap_place_in_x(const ap_convolution *c, ap_i64 place, ap_i64 tap) {
  ap_i64 found = 0, scale = 1;
  for (int i = 2; i >= 0; i--) {
    const ap_space_dim *d = &c->dims[i];
    ap_i64 at = place % d->y * d->stride + tap % d->taps * d->dilation - d->padding;
    if (at < 0 || at >= d->x)
      return -1;
    found += at * scale;
    scale *= d->x, place /= d->y, tap /= d->taps;
  }
  return found + place * scale;
}

/* The reverse. */
AP_INLINE ap_i64 ap_place_in_y(const ap_convolution *c, ap_i64 place, ap_i64 tap) {
  ap_i64 found = 0, scale = 1;
  for (int i = 2; i >= 0; i--) {
    const ap_space_dim *d = &c->dims[i];
    ap_i64 start = place % d->x + d->padding - tap % d->taps * d->dilation;
    if (start < 0 || start % d->stride != 0 || start / d->stride >= d->y)
      return -1;
    found += start / d->stride * scale;
    scale *= d->y, place /= d->x, tap /= d->taps;
  }
  return found + place * scale;
}

AP_INLINE ap_i64 ap_filters_of_group(const ap_convolution *c) {
  return c->depth > 0 ? c->filters / (c->channels / c->depth) : c->filters;
}

AP_SHARED_CODE float ap_convolve_y(const ap_convolution *c, ap_i64 element) {
  const ap_i64 filter = element % c->filters, taps = AP_VOLUME(c, taps);
  const ap_i64 first = filter / ap_filters_of_group(c) * c->depth;
  float sum = 0.0f;
  for (ap_i64 tap = 0; tap < taps; tap++) {
    const ap_i64 place = ap_place_in_x(c, element / c->filters, tap);
    for (ap_i64 i = 0; place >= 0 && i < c->depth; i++)
      sum = ap_fma(ap_get(c->is_bf16, c->x, place * c->channels + first + i),
                   ap_get(c->is_bf16, c->w, (filter * c->depth + i) * taps + tap), sum);
  }
  return sum;
}

AP_SHARED_CODE float ap_convolve_x(const ap_convolution *c, ap_i64 element) {
  const ap_i64 channel = element % c->channels, taps = AP_VOLUME(c, taps);
  const ap_i64 count = ap_filters_of_group(c), first = channel / c->depth * count;
  float sum = 0.0f;
  for (ap_i64 tap = 0; tap < taps; tap++) {
    const ap_i64 place = ap_place_in_y(c, element / c->channels, tap);
    for (ap_i64 filter = first; place >= 0 && filter < first + count; filter++)
      sum = ap_fma(ap_get(c->is_bf16, c->y, place * c->filters + filter),
                   ap_get(c->is_bf16, c->w, (filter * c->depth + channel % c->depth) * taps + tap),
                   sum);
  }
  return sum;
}

AP_SHARED_CODE float ap_convolve_w(const ap_convolution *c, ap_i64 element) {
  const ap_i64 taps = AP_VOLUME(c, taps), filter = element / taps / c->depth;
  const ap_i64 channel = filter / ap_filters_of_group(c) * c->depth + element / taps % c->depth;
  ap_sum sum = 0.0f;
  for (ap_i64 from = 0; from < c->batch * AP_VOLUME(c, y); from++) {
    const ap_i64 place = ap_place_in_x(c, from, element % taps);
    if (place >= 0)
      sum = ap_add(sum, ap_get(c->is_bf16, c->x, place * c->channels + channel) *
                            ap_get(c->is_bf16, c->y, from * c->filters + filter));
  }
  return (float)sum;
}
