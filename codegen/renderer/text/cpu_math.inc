/* What is best done in double on a CPU. */
typedef double ap_sum;

AP_INLINE ap_sum ap_add(ap_sum a, ap_sum b) { return a + b; }

/* Whole quarter turns are taken off, and the rest goes through Taylor's series. */
AP_INLINE float ap_turned_sin(float x, int quarters) {
  int is_near = ap_abs(x) < 536870912.0f;
  float held = ap_select(is_near, x, 0.0f);
  int n = (int)(held * 0.63661977236758134 + ap_with_sign(0.5f, held));
  double r = held - n * 1.5707962512969971 - n * 7.5497894158615964e-08 - n * 5.3903028581581189e-15;
  double z = r * r;
  double odd = r * (1 - z * (1.0 / 6 - z * (1.0 / 120 - z * (1.0 / 5040 - z * (1.0 / 362880)))));
  double even =
      1 - z * (0.5 - z * (1.0 / 24 - z * (1.0 / 720 - z * (1.0 / 40320 - z * (1.0 / 3628800)))));
  n += quarters;
  float y = ap_select(n & 1, (float)even, (float)odd);
  return ap_select(is_near, ap_select((n & 2) != 0, -y, y), AP_NAN);
}

