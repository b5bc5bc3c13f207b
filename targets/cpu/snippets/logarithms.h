// log and the functions built on it. Each splits its argument as 2^n (1 + f), with 1 + f within a factor
// of sqrt(2) of 1.

//: log_exponent_edges floatxN
// What to add to n: the logarithm itself where that is not finite, else 0.
$INLINE $T log_exponent_edges_$t($T x) {
  $T infinity = splat_$t(__builtin_inff());
  $T edge = select_$t(x == 0, -infinity, select_$t(x < 0, splat_$t(__builtin_nanf("")), x));
  return select_$t((x > 0) & (x < infinity), splat_$t(0), edge);
}

//: log_split f32xN
// Finds n and returns f.
$INLINE $T log_split_$t($T x, $T *n) {
  $T bias = splat_$t(0x1p23f + 127);
  if (__builtin_expect(any_$i(~((x >= 0x1p-126f) & (x <= 0x1.fffffep127f))), 0)) {
    bias += select_$t(x < 1, splat_$t(23), splat_$t(0)) - log_exponent_edges_$t(x);
    x = select_$t(x < 1, x * 0x1p23f, x);
  }
  $U bits = ($U)x + (0x3f800000 - 0x3f3504f3);  // from the bits of sqrt(1/2) to those of 1
  *n = ($T)(bits >> 23 | 0x4b000000) - bias;
  return ($T)((bits & 0x7fffff) + 0x3f3504f3) - 1;
}

//: log_split f64xN
// Finds n and returns f.
$INLINE $T log_split_$t($T x, $T *n) {
  $T bias = splat_$t(0x1p52 + 1023);
  if (__builtin_expect(any_$i(~((x >= 0x1p-1022) & (x <= 0x1.fffffffffffffp1023))), 0)) {
    bias += select_$t(x < 1, splat_$t(52), splat_$t(0)) - log_exponent_edges_$t(x);
    x = select_$t(x < 1, x * 0x1p52, x);
  }
  $U bits = ($U)x + (0x3ff0000000000000 - 0x3fe6a09e667f3bcd);  // from the bits of sqrt(1/2) to those of 1
  *n = ($T)(bits >> 52 | 0x4330000000000000) - bias;
  return ($T)((bits & 0xfffffffffffff) + 0x3fe6a09e667f3bcd) - 1;
}

//: log1p_small f32xN
$INLINE $T log1p_small_$t($T f) { return mad_$t(f * f, log1p_poly_$t(f), f); }

//: log1p_small f64xN
// 2 atanh(s), with its first term written f - s f so that the error in s hardly counts.
$INLINE $T log1p_small_$t($T f) {
  $T s = f / (2 + f), z = s * s;
  return mad_$t(-s, mad_$t(-2 * z, atanh_poly_$t(z), f), f);
}

//: log floatxN
$INLINE $T log_$t($T x) {
  $T n, f = log_split_$t(x, &n);
  return mad_$t(n, ($S)0.6931471805599453, log1p_small_$t(f));
}

//: log2 floatxN
$INLINE $T log2_$t($T x) {
  $T n, f = log_split_$t(x, &n);
  return mad_$t(log1p_small_$t(f), ($S)1.4426950408889634, n);
}

//: log10 floatxN
// log10(2) is in two parts, so that powers of ten give whole numbers.
$INLINE $T log10_$t($T x) {
  $T n, f = log_split_$t(x, &n);
  return mad_$t(n, 0x1.344p-2f, mad_$t(n, ($S)4.605038981195214e-06, log1p_small_$t(f) * ($S)0.4342944819032518));
}

//: log1p floatxN
// The logarithm of the rounded sum, corrected to first order for what the rounding lost.
$INLINE $T log1p_$t($T x) {
  $T sum = 1 + x, correction = (x - (sum - 1)) / sum;
  return copysign_$t(log_$t(sum) + select_$t(correction == correction, correction, splat_$t(0)), x);
}

//: asinh floatxN
// Beyond 2^28 this is log(2|x|), and the square could overflow.
$INLINE $T asinh_$t($T x) {
  $T a = abs_$t(x), z = a * a;
  $I large = a > 0x1p28f;
  $T y = log1p_$t(select_$t(large, a - 1, a + z / (1 + sqrt_$t(1 + z))));
  return copysign_$t(select_$t(large, y + ($S)0.6931471805599453, y), x);
}

//: acosh floatxN
// Beyond 2^28 this is log(2x), and the square could overflow.
$INLINE $T acosh_$t($T x) {
  $T d = x - 1;
  $I large = x > 0x1p28f;
  $T y = log1p_$t(select_$t(large, d, d + sqrt_$t(mad_$t(d, d, 2 * d))));
  return ($T)(($I)select_$t(large, y + ($S)0.6931471805599453, y) | (x < 1));
}

//: atanh floatxN
$INLINE $T atanh_$t($T x) {
  $T a = abs_$t(x);
  return copysign_$t(0.5f * log1p_$t((a + a) / (1 - a)), x);
}

//: pow f32xN
// 2^(y log2|x|), in double because y magnifies the logarithm's error. The C library settles the lanes where
// that has no meaning: NaN, 0 times infinity, and roots of negative numbers.
$INLINE $T pow_$t($T x, $T y) {
  $T n, f = log_split_$t(abs_$t(x), &n);
  f64x$N wide = __builtin_convertvector(f, f64x$N), s = wide / (2 + wide), z = s * s;
  f64x$N w = (__builtin_convertvector(n, f64x$N) + s * pow_log2_poly_$t(z)) * __builtin_convertvector(y, f64x$N);
  $T rough = __builtin_convertvector(w, $T), shifted = clamp_$t(rough, -160, 160) + shifter_$t();
  f64x$N r = w - __builtin_convertvector(shifted - shifter_$t(), f64x$N);
  $T p = __builtin_convertvector(r * pow_exp2_poly_$t(r) + 1, $T);
  p = scale_$t(select_$t(abs_$t(rough) < 160, p, splat_$t(1)), shifted);
  $I whole = rint_$t(y) == y, odd = whole & (rint_$t(y * 0.5f) * 2 != y);
  p = copysign_$t(p, ($T)(odd & ($I)x));
  $I unsettled = (rough != rough) | ((x < 0) & ~whole);
  if (__builtin_expect(any_$i(unsettled), 0))
    for (int i = 0; i < $N; i++)
      if (unsettled[i]) p[i] = __builtin_powf(x[i], y[i]);
  return p;
}
