// exp and the functions built on it. Each splits its argument as n log(2) + r, with n whole and r small.
//
// Adding the shifter rounds a float to a whole n, and leaves the exponent field of 2^n in its low bits.

//: shifter f32xN whole=0x1.8p23f bias=127
//: shifter f64xN whole=0x1.8p52 bias=1023
$INLINE $T shifter_$t(void) { return splat_$t($whole + $bias); }

//: two_to f32xN fraction_bits=23
//: two_to f64xN fraction_bits=52
$INLINE $T two_to_$t($T shifted) { return ($T)(($U)shifted << $fraction_bits); }

//: scale floatxN
// x 2^n, in two steps so that the result can be denormal or infinite.
$INLINE $T scale_$t($T x, $T shifted) {
  $U both = ($U)shifted + ($U)shifter_$t(), half = both >> 1;
  return x * two_to_$t(($T)half) * two_to_$t(($T)(both - half));
}

//: clamp floatxN
$INLINE $T clamp_$t($T x, $S low, $S high) { return at_most_$t(at_least_$t(x, splat_$t(low)), splat_$t(high)); }

//: exp_split f32xN limit=110 log2e=1.44269504f head=-0x1.62e4p-1f tail=-0x1.7f7d1cp-20f
//: exp_split f64xN limit=750 log2e=1.4426950408889634 head=-0x1.62e42fefa4p-1 tail=0x1.8432a1b0e2634p-43
// Finds n and returns expm1(r). The first part of log(2) is short, so that its product is exact.
$INLINE $T exp_split_$t($T x, $T *shifted) {
  x = clamp_$t(x, -$limit, $limit);
  *shifted = mad_$t(x, $log2e, shifter_$t());
  $T n = *shifted - shifter_$t(), r = mad_$t(n, $tail, mad_$t(n, $head, x));
  return mad_$t(r * r, expm1_poly_$t(r), r);
}

//: exp f32xN
// The square of exp(x / 2), which is always normal: one product then gives denormals, 0 and infinity.
$INLINE $T exp_$t($T x) {
  x = clamp_$t(x, -110, 110);
  $T shifted = mad_$t(x, 0.72134752f, shifter_$t()), n = shifted - shifter_$t(), power = two_to_$t(shifted);
  $T r = mad_$t(n, -0x1.7f7d1cp-19f, mad_$t(n, -0x1.62e4p0f, x));
  $T root = mad_$t(power * r, root_exp_poly_$t(r), power);
  return root * root;
}

//: exp f64xN
$INLINE $T exp_$t($T x) {
  $T shifted, p = exp_split_$t(x, &shifted);
  return scale_$t(p + 1, shifted);
}

//: exp2 f32xN limit=160
//: exp2 f64xN limit=1090
$INLINE $T exp2_$t($T x) {
  x = clamp_$t(x, -$limit, $limit);
  $T shifted = x + shifter_$t(), r = x - (shifted - shifter_$t());
  return scale_$t(mad_$t(r, exp2_poly_$t(r), 1), shifted);
}

//: expm1 floatxN
// 2^n (expm1(r) + 1 - 2^-n), where 2^-n stops mattering long before it would underflow.
$INLINE $T expm1_$t($T x) {
  $T shifted, p = exp_split_$t(at_least_$t(x, splat_$t(-40)), &shifted);
  $T n = at_most_$t(shifted - shifter_$t(), splat_$t(64));
  return copysign_$t(scale_$t(p + (1 - two_to_$t(shifter_$t() - n)), shifted), x);
}

//: half_exp floatxN
// exp(x) / 2, which is finite for longer than exp(x) is.
$INLINE $T half_exp_$t($T x) {
  $T shifted, p = exp_split_$t(x, &shifted);
  return scale_$t(p + 1, shifted - 1);
}

//: cosh floatxN
$INLINE $T cosh_$t($T x) {
  $T half = half_exp_$t(abs_$t(x));
  return half + 0.25f / half;
}

//: sinh floatxN
$INLINE $T sinh_$t($T x) {
  $T a = abs_$t(x), z = a * a, half = half_exp_$t(a);
  return copysign_$t(select_$t(a < 1, mad_$t(a * z, sinh_poly_$t(z), a), half - 0.25f / half), x);
}

//: tanh_denominator floatxN +fma
$INLINE $T tanh_denominator_$t($T power, $T w, $T r) { return mad_$t(1 + power, w, -r); }

//: tanh_denominator floatxN
// Slower by one dependent step, but its product is exact, so it needs no fusing.
$INLINE $T tanh_denominator_$t($T power, $T w, $T r) { return mad_$t(power, w, w - r); }

//: tanh floatxN
// With x = n log(2) / 2 + r and w = r / (1 - exp(-2r)), tanh(x) = ((2^n - 1) w + r) / ((2^n + 1) w - r).
// This is r itself near 0, and far out the error in w cancels, so one formula serves for every x.
$INLINE $T tanh_$t($T x) {
  x = clamp_$t(x, -20, 20);
  $T shifted = mad_$t(x, ($S)2.8853900817779268, shifter_$t()), power = two_to_$t(shifted);
  $T r = mad_$t(shifted - shifter_$t(), ($S)-0.34657359027997264, x);
  $T w = mad_$t(r * r, tanh_poly_$t(r * r), mad_$t(r, 0.5f, 0.5f));
  return mad_$t(-(1 - power), w, r) / tanh_denominator_$t(power, w, r);
}

//: erf_exponent f32xN limit=4
//: erf_exponent f64xN limit=6
$INLINE $T erf_exponent_$t($T a) { a = at_most_$t(a, splat_$t($limit)); return mad_$t(-a, erf_poly_$t(a), -a); }

//: erf floatxN
// -expm1(log(erfc(|x|))). That logarithm is smooth enough for one polynomial, so no lane takes a second path.
$INLINE $T erf_$t($T x) {
  $T u = erf_exponent_$t(abs_$t(x));
  $T shifted = mad_$t(u, ($S)1.4426950408889634, shifter_$t()), power = two_to_$t(shifted);
  $T r = mad_$t(shifted - shifter_$t(), ($S)-0.6931471805599453, u);
  return copysign_$t(mad_$t(-power, mad_$t(r * r, expm1_poly_$t(r), r), 1 - power), x);
}
