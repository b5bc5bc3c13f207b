// Operations whose results are exact or correctly rounded: order, sign, square root and rounding.

//: at_most f32x4 f32x8 f32x16 +avx op=vminps
//: at_most f64x2 f64x4 f64x8 +avx op=vminpd
//: at_least f32x4 f32x8 f32x16 +avx op=vmaxps
//: at_least f64x2 f64x4 f64x8 +avx op=vmaxpd
$INLINE $T ${NAME}_$t($T x, $T limit) {
  $T r;  // x, if either is NaN
  __asm__("$op %1, %2, %0" : "=v"(r) : "v"(x), "v"(limit));
  return r;
}

//: at_most floatxN op=<
//: at_least floatxN op=>
$INLINE $T ${NAME}_$t($T x, $T limit) { return select_$t(limit $op x, limit, x); }

//: minimum f32x4 +neon op=fmin
//: maximum f32x4 +neon op=fmax
$INLINE $T ${NAME}_$t($T a, $T b) { $T r; __asm__("$op %0.4s, %1.4s, %2.4s" : "=w"(r) : "w"(a), "w"(b)); return r; }

//: minimum floatxN limited=at_most
//: maximum floatxN limited=at_least
// A true mask is itself a NaN, and the test folds away when b is a constant.
$INLINE $T ${NAME}_$t($T a, $T b) { return ($T)(($I)${limited}_$t(a, b) | (b != b)); }

//: minimum i32x4 i32x8 i32x16 +avx2 op=vpminsd reg=v
//: maximum i32x4 i32x8 i32x16 +avx2 op=vpmaxsd reg=v
//: minimum i16x8 i16x16 +avx2 op=vpminsw reg=x
//: maximum i16x8 i16x16 +avx2 op=vpmaxsw reg=x
//: minimum u16x8 u16x16 +avx2 op=vpminuw reg=x
//: maximum u16x8 u16x16 +avx2 op=vpmaxuw reg=x
//: minimum i8x16 i8x32 +avx2 op=vpminsb reg=x
//: maximum i8x16 i8x32 +avx2 op=vpmaxsb reg=x
//: minimum u8x16 u8x32 +avx2 op=vpminub reg=x
//: maximum u8x16 u8x32 +avx2 op=vpmaxub reg=x
$INLINE $T ${NAME}_$t($T a, $T b) { $T r; __asm__("$op %2, %1, %0" : "=$reg"(r) : "$reg"(a), "$reg"(b)); return r; }

//: minimum integerxN op=<
//: maximum integerxN op=>
$INLINE $T ${NAME}_$t($T a, $T b) { return select_$t(a $op b, a, b); }

//: abs floatxN
$INLINE $T abs_$t($T x) { return ($T)(($I)x & INT${B}_MAX); }

//: abs signedxN
$INLINE $T abs_$t($T x) { return (x ^ (x < 0)) - (x < 0); }

//: copysign floatxN
$INLINE $T copysign_$t($T x, $T sign) { return ($T)((($I)x & INT${B}_MAX) | (($I)sign & INT${B}_MIN)); }

//: times_sign floatxN
$INLINE $T times_sign_$t($T y, $T x) { return ($T)(($I)y ^ (($I)x & INT${B}_MIN)); }

//: sqrt f32x4 f32x8 f32x16 +avx op=vsqrtps
//: sqrt f64x2 f64x4 f64x8 +avx op=vsqrtpd
$INLINE $T sqrt_$t($T x) { $T r; __asm__("$op %1, %0" : "=v"(r) : "v"(x)); return r; }

//: rounded f32x16 +avx512f op=vrndscaleps reg=v
//: rounded f64x8 +avx512f op=vrndscalepd reg=v
//: rounded f32x4 f32x8 +avx op=vroundps reg=x
//: rounded f64x2 f64x4 +avx op=vroundpd reg=x
#define rounded_$t(x, mode) ({ $T r; __asm__("$op %2, %1, %0" : "=$reg"(r) : "$reg"(x), "i"(mode)); r; })

//: rint f32x4 f32x8 f32x16 f64x2 f64x4 f64x8 +avx mode=8
//: floor f32x4 f32x8 f32x16 f64x2 f64x4 f64x8 +avx mode=9
//: ceil f32x4 f32x8 f32x16 f64x2 f64x4 f64x8 +avx mode=10
//: trunc f32x4 f32x8 f32x16 f64x2 f64x4 f64x8 +avx mode=11
$INLINE $T ${NAME}_$t($T x) { return rounded_$t(x, $mode); }

//: sqrt floatxN
//: rint floatxN
//: floor floatxN
//: ceil floatxN
//: trunc floatxN
$INLINE $T ${NAME}_$t($T x) {
  for (int i = 0; i < $N; i++) x[i] = __builtin_$NAME(x[i]);
  return x;
}
