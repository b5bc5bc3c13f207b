// The circular functions and their inverses. The former split their argument as n pi/2 + r, with n whole
// and |r| about pi/4 at most; arguments too large for that to be exact go to the C library, lane by lane.

//: quadrant_split f32xN +fma
// Finds n, in its low bits, and returns r. Fused, the first step is exact.
$INLINE $T quadrant_split_$t($T x, $U *quadrant) {
  $T shifted = mad_$t(x, 0.63661977f, 0x1.8p23f), n = shifted - 0x1.8p23f;
  *quadrant = ($U)shifted;
  return mad_$t(n, 0x1.ee59dap-50f, mad_$t(n, 0x1.777a5cp-25f, mad_$t(n, -0x1.921fb6p0f, x)));
}

//: quadrant_split f32xN
// Finds n, in its low bits, and returns r. The first part of pi/2 is short, so that its product is exact.
$INLINE $T quadrant_split_$t($T x, $U *quadrant) {
  $T shifted = mad_$t(x, 0.63661977f, 0x1.8p23f);
  *quadrant = ($U)shifted;
  f64x$N n = __builtin_convertvector(shifted - 0x1.8p23f, f64x$N), wide = __builtin_convertvector(x, f64x$N);
  return __builtin_convertvector(wide - n * 0x1.921fb544p0 - n * 0x1.0b4611a626331p-34, $T);
}

//: quadrant_split f64xN
// Finds n, in its low bits, and returns r. Three parts of pi/2 are short, so that their products are exact.
$INLINE $T quadrant_split_$t($T x, $U *quadrant) {
  $T shifted = mad_$t(x, 0.6366197723675814, 0x1.8p52), n = shifted - 0x1.8p52;
  *quadrant = ($U)shifted;
  $T r = mad_$t(n, 0x1.dde974p-27, mad_$t(n, -0x1.921fb58p0, x));
  return mad_$t(n, -0x1.45c06e0e68948p-86, mad_$t(n, -0x1.1a62633p-54, r));
}

//: beyond_split floatxN
$INLINE $I beyond_split_$t($T x) { return abs_$t(x) > 0x1p17f; }

//: quadrant_sin floatxN
// sin(quadrant pi/2 + r).
$INLINE $T quadrant_sin_$t($T r, $U quadrant) {
  $T z = r * r, y = select_$t((quadrant & 1) == 0, mad_$t(r * z, sin_poly_$t(z), r), mad_$t(z, cos_poly_$t(z), 1));
  return ($T)(($U)y ^ ((quadrant & 2) << ($B - 2)));
}

//: sin floatxN
$INLINE $T sin_$t($T x) {
  $U quadrant;
  $T r = quadrant_split_$t(abs_$t(x), &quadrant), y = times_sign_$t(quadrant_sin_$t(r, quadrant), x);
  $I far = beyond_split_$t(x);
  if (__builtin_expect(any_$i(far), 0))
    for (int i = 0; i < $N; i++)
      if (far[i]) y[i] = __builtin_sin(x[i]);
  return y;
}

//: cos floatxN
$INLINE $T cos_$t($T x) {
  $U quadrant;
  $T r = quadrant_split_$t(abs_$t(x), &quadrant), y = quadrant_sin_$t(r, quadrant + 1);
  $I far = beyond_split_$t(x);
  if (__builtin_expect(any_$i(far), 0))
    for (int i = 0; i < $N; i++)
      if (far[i]) y[i] = __builtin_cos(x[i]);
  return y;
}

//: tan floatxN
$INLINE $T tan_$t($T x) {
  $U quadrant;
  $T r = quadrant_split_$t(abs_$t(x), &quadrant);
  $T y = times_sign_$t(quadrant_sin_$t(r, quadrant) / quadrant_sin_$t(r, quadrant + 1), x);
  $I far = beyond_split_$t(x);
  if (__builtin_expect(any_$i(far), 0))
    for (int i = 0; i < $N; i++)
      if (far[i]) y[i] = __builtin_tan(x[i]);
  return y;
}

//: complement f32xN
// pi/2 - angle, with the part of pi/2 that one float cannot hold.
$INLINE $T complement_$t($T angle) { return 0x1.921fb6p0f - angle - 0x1.777a5cp-25f; }

//: complement f64xN
// pi/2 - angle, with the part of pi/2 that one double cannot hold.
$INLINE $T complement_$t($T angle) { return 0x1.921fb54442d18p0 - angle + 0x1.1a62633145c07p-54; }

//: atan_small floatxN
$INLINE $T atan_small_$t($T q) { return mad_$t(q * (q * q), atan_poly_$t(q * q), q); }

//: atan floatxN
$INLINE $T atan_$t($T x) {
  $T a = abs_$t(x), angle = atan_small_$t(at_most_$t(a, 1 / a));
  return copysign_$t(select_$t(a > 1, complement_$t(angle), angle), x);
}

//: atan2 floatxN
$INLINE $T atan2_$t($T y, $T x) {
  $T rise = abs_$t(y), run = abs_$t(x);
  $I steep = rise > run;
  $T q = select_$t(steep, run, rise) / select_$t(steep, rise, run);
  q = select_$t(rise == run, select_$t(run == 0, run, splat_$t(1)), q);  // two zeros or two infinities
  $T angle = atan_small_$t(q);
  angle = select_$t(steep, complement_$t(angle), angle);
  return copysign_$t(select_$t(($I)x < 0, ($S)3.141592653589793 - angle, angle), y);
}

//: asin_folded floatxN
// asin(a) up to 1/2, and beyond that acos(a) / 2, which is asin(sqrt((1 - a) / 2)).
$INLINE $T asin_folded_$t($T a) {
  $T z = at_most_$t(a * a, mad_$t(a, -0.5f, 0.5f)), s = select_$t(a > 0.5f, sqrt_$t(z), a);
  return mad_$t(s * z, asin_poly_$t(z), s);
}

//: asin floatxN
$INLINE $T asin_$t($T x) {
  $T a = abs_$t(x), angle = asin_folded_$t(a);
  return copysign_$t(select_$t(a > 0.5f, complement_$t(2 * angle), angle), x);
}

//: acos floatxN
$INLINE $T acos_$t($T x) {
  $T a = abs_$t(x), angle = asin_folded_$t(a);
  $T outer = select_$t(x < 0, ($S)3.141592653589793 - 2 * angle, 2 * angle);
  return select_$t(a > 0.5f, outer, ($S)1.5707963267948966 - copysign_$t(angle, x));
}
