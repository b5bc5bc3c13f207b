// Operations whose results are exact or correctly rounded: order, sign, square root and rounding.

//: at_most f32x4 f32x8 f32x16 +avx
$INLINE $T at_most_$t($T x, $T limit) {
  $T r;  // x, if either is NaN
  __asm__("vminps %1, %2, %0" : "=v"(r) : "v"(x), "v"(limit));
  return r;
}

//: at_most f64x2 f64x4 f64x8 +avx
$INLINE $T at_most_$t($T x, $T limit) {
  $T r;  // x, if either is NaN
  __asm__("vminpd %1, %2, %0" : "=v"(r) : "v"(x), "v"(limit));
  return r;
}

//: at_most floatxN
$INLINE $T at_most_$t($T x, $T limit) { return select_$t(limit < x, limit, x); }

//: minimum f32x4 +neon
$INLINE $T minimum_$t($T a, $T b) { $T r; __asm__("fmin %0.4s, %1.4s, %2.4s" : "=w"(r) : "w"(a), "w"(b)); return r; }

//: minimum floatxN
// A true mask is itself a NaN, and the test folds away when b is a constant.
$INLINE $T minimum_$t($T a, $T b) { return ($T)(($I)at_most_$t(a, b) | (b != b)); }

//: minimum i32x4 i32x8 i32x16 +avx2
$INLINE $T minimum_$t($T a, $T b) { $T r; __asm__("vpminsd %2, %1, %0" : "=v"(r) : "v"(a), "v"(b)); return r; }

//: minimum i8x16 i8x32 +avx2
$INLINE $T minimum_$t($T a, $T b) { $T r; __asm__("vpminsb %2, %1, %0" : "=x"(r) : "x"(a), "x"(b)); return r; }

//: minimum u8x16 u8x32 +avx2
$INLINE $T minimum_$t($T a, $T b) { $T r; __asm__("vpminub %2, %1, %0" : "=x"(r) : "x"(a), "x"(b)); return r; }

//: minimum integerxN
$INLINE $T minimum_$t($T a, $T b) { return select_$t(a < b, a, b); }

//: at_least f32x4 f32x8 f32x16 +avx
$INLINE $T at_least_$t($T x, $T limit) {
  $T r;  // x, if either is NaN
  __asm__("vmaxps %1, %2, %0" : "=v"(r) : "v"(x), "v"(limit));
  return r;
}

//: at_least f64x2 f64x4 f64x8 +avx
$INLINE $T at_least_$t($T x, $T limit) {
  $T r;  // x, if either is NaN
  __asm__("vmaxpd %1, %2, %0" : "=v"(r) : "v"(x), "v"(limit));
  return r;
}

//: at_least floatxN
$INLINE $T at_least_$t($T x, $T limit) { return select_$t(limit > x, limit, x); }

//: maximum f32x4 +neon
$INLINE $T maximum_$t($T a, $T b) { $T r; __asm__("fmax %0.4s, %1.4s, %2.4s" : "=w"(r) : "w"(a), "w"(b)); return r; }

//: maximum floatxN
// A true mask is itself a NaN, and the test folds away when b is a constant.
$INLINE $T maximum_$t($T a, $T b) { return ($T)(($I)at_least_$t(a, b) | (b != b)); }

//: maximum i32x4 i32x8 i32x16 +avx2
$INLINE $T maximum_$t($T a, $T b) { $T r; __asm__("vpmaxsd %2, %1, %0" : "=v"(r) : "v"(a), "v"(b)); return r; }

//: maximum i8x16 i8x32 +avx2
$INLINE $T maximum_$t($T a, $T b) { $T r; __asm__("vpmaxsb %2, %1, %0" : "=x"(r) : "x"(a), "x"(b)); return r; }

//: maximum u8x16 u8x32 +avx2
$INLINE $T maximum_$t($T a, $T b) { $T r; __asm__("vpmaxub %2, %1, %0" : "=x"(r) : "x"(a), "x"(b)); return r; }

//: maximum integerxN
$INLINE $T maximum_$t($T a, $T b) { return select_$t(a > b, a, b); }

//: abs floatxN
$INLINE $T abs_$t($T x) { return ($T)(($I)x & INT${B}_MAX); }

//: abs signedxN
$INLINE $T abs_$t($T x) { return (x ^ (x < 0)) - (x < 0); }

//: copysign floatxN
$INLINE $T copysign_$t($T x, $T sign) { return ($T)((($I)x & INT${B}_MAX) | (($I)sign & INT${B}_MIN)); }

//: times_sign floatxN
$INLINE $T times_sign_$t($T y, $T x) { return ($T)(($I)y ^ (($I)x & INT${B}_MIN)); }

//: sqrt f32x4 f32x8 f32x16 +avx
$INLINE $T sqrt_$t($T x) { $T r; __asm__("vsqrtps %1, %0" : "=v"(r) : "v"(x)); return r; }

//: sqrt f64x2 f64x4 f64x8 +avx
$INLINE $T sqrt_$t($T x) { $T r; __asm__("vsqrtpd %1, %0" : "=v"(r) : "v"(x)); return r; }

//: sqrt floatxN
$INLINE $T sqrt_$t($T x) {
  for (int i = 0; i < $N; i++) x[i] = __builtin_sqrt(x[i]);
  return x;
}

//: rounded f32x16 +avx512f
#define rounded_$t(x, mode) ({ $T r; __asm__("vrndscaleps %2, %1, %0" : "=v"(r) : "v"(x), "i"(mode)); r; })

//: rounded f64x8 +avx512f
#define rounded_$t(x, mode) ({ $T r; __asm__("vrndscalepd %2, %1, %0" : "=v"(r) : "v"(x), "i"(mode)); r; })

//: rounded f32x4 f32x8 +avx
#define rounded_$t(x, mode) ({ $T r; __asm__("vroundps %2, %1, %0" : "=x"(r) : "x"(x), "i"(mode)); r; })

//: rounded f64x2 f64x4 +avx
#define rounded_$t(x, mode) ({ $T r; __asm__("vroundpd %2, %1, %0" : "=x"(r) : "x"(x), "i"(mode)); r; })

//: rint f32x4 f32x8 f32x16 f64x2 f64x4 f64x8 +avx
$INLINE $T rint_$t($T x) { return rounded_$t(x, 8); }

//: rint floatxN
$INLINE $T rint_$t($T x) {
  for (int i = 0; i < $N; i++) x[i] = __builtin_rint(x[i]);
  return x;
}

//: floor f32x4 f32x8 f32x16 f64x2 f64x4 f64x8 +avx
$INLINE $T floor_$t($T x) { return rounded_$t(x, 9); }

//: floor floatxN
$INLINE $T floor_$t($T x) {
  for (int i = 0; i < $N; i++) x[i] = __builtin_floor(x[i]);
  return x;
}

//: ceil f32x4 f32x8 f32x16 f64x2 f64x4 f64x8 +avx
$INLINE $T ceil_$t($T x) { return rounded_$t(x, 10); }

//: ceil floatxN
$INLINE $T ceil_$t($T x) {
  for (int i = 0; i < $N; i++) x[i] = __builtin_ceil(x[i]);
  return x;
}

//: trunc f32x4 f32x8 f32x16 f64x2 f64x4 f64x8 +avx
$INLINE $T trunc_$t($T x) { return rounded_$t(x, 11); }

//: trunc floatxN
$INLINE $T trunc_$t($T x) {
  for (int i = 0; i < $N; i++) x[i] = __builtin_trunc(x[i]);
  return x;
}
