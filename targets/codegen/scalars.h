// Scalar operations that C lacks, or leaves undefined for some operands. Every dialect shares them.

//: minimum float op=<
//: maximum float op=>
// On its own, the comparison becomes one instruction. Joined with the test for NaN, it is a branch that data decides.
$INLINE $T ${NAME}_$t($T a, $T b) { $T chosen = b $op a ? b : a; return b != b ? b : chosen; }

//: minimum integer op=<
//: maximum integer op=>
$INLINE $T ${NAME}_$t($T a, $T b) { return b $op a ? b : a; }

//: abs signed
$INLINE $T abs_$t($T x) { return x < 0 ? ($T)(0 - ($U)x) : x; }

//: trunc_divide signed
$INLINE $T trunc_divide_$t($T a, $T b) { return b == 0 ? 0 : b == -1 ? ($T)(0 - ($U)a) : a / b; }

//: trunc_divide unsigned
$INLINE $T trunc_divide_$t($T a, $T b) { return b == 0 ? 0 : a / b; }

//: fmod signed
$INLINE $T fmod_$t($T a, $T b) { return b == 0 || b == -1 ? 0 : a % b; }

//: fmod unsigned
$INLINE $T fmod_$t($T a, $T b) { return b == 0 ? 0 : a % b; }

//: floor_divide integer
$INLINE $T floor_divide_$t($T a, $T b) {
  return trunc_divide_$t(a, b) - (fmod_$t(a, b) != 0 && (a < 0) != (b < 0));
}

//: remainder integer
$INLINE $T remainder_$t($T a, $T b) {
  $T r = fmod_$t(a, b);
  return r != 0 && (r < 0) != (b < 0) ? r + b : r;
}

//: remainder float
$INLINE $T remainder_$t($T a, $T b) {
  $T r = $LIBM(fmod)(a, b);
  return r == 0 ? $LIBM(copysign)(r, b) : (r < 0) != (b < 0) ? r + b : r;
}

//: floor_divide float
// From the exact remainder: a / b itself may round up to a whole number.
$INLINE $T floor_divide_$t($T a, $T b) {
  $T r = $LIBM(fmod)(a, b), q = (a - r) / b - (r != 0 && (r < 0) != (b < 0));
  return b == 0 ? a / b : q == 0 ? $LIBM(copysign)(q, a / b) : $LIBM(rint)(q);
}

//: pow integer
$INLINE $T pow_$t($T base, $T exponent) {
  if (exponent < 0 && base != 1 && base != ($T)-1) return 0;
  $T result = 1;
  for ($U left = exponent; left; left >>= 1, base = multiply_$t(base, base))
    if (left & 1) result = multiply_$t(result, base);
  return result;
}

//: multiply integer
$INLINE $T multiply_$t($T a, $T b) { return ($T)(1u * ($U)a * ($U)b); }

//: left_shift integer
$INLINE $T left_shift_$t($T x, $T count) { return ($U)count < $B ? ($T)(($U)x << count) : 0; }

//: right_shift integer
$INLINE $T right_shift_$t($T x, $T count) { return ($U)count < $B ? x >> count : -(x < 0); }

//: bits float
$INLINE $U bits_$t($T x) { union { $T number; $U bits; } both = {x}; return both.bits; }

//: from_bits float
$INLINE $T from_bits_$t($U x) { union { $U bits; $T number; } both = {x}; return both.number; }

//: round_to_odd f32
$INLINE $T round_to_odd_$t(double x) {
  $T near = ($T)x;
  return near == x || x != x ? near : from_bits_$t((bits_$t(near) - (x < 0 ? near < x : near > x)) | 1);
}

//: widen_bfloat f32
$INLINE $T widen_bfloat_$t(unsigned short h) { return from_bits_$t(($U)h << 16); }

//: narrow_bfloat f32
$INLINE unsigned short narrow_bfloat_$t($T x) {
  $U bits = bits_$t(x);
  return (x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

//: widen_half f32
$INLINE $T widen_half_$t(unsigned short h) {
  $U size = h & 0x7fff, normal = ((size << 13) + (112 << 23)) | (size >= 0x7c00 ? 0x7f800000 : 0);
  return from_bits_$t((size < 0x400 ? bits_$t(size * 0x1p-24f) : normal) | ($U)(h & 0x8000) << 16);
}

//: narrow_half f32
$INLINE unsigned short narrow_half_$t($T x) {
  $U size = minimum_$u(bits_$t(x) & 0x7fffffff, 0x47800000);
  $U normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  $U denormal = bits_$t(from_bits_$t(size) + 0.5f) & 0x7ff;  // the last place of 0.5f is that of a denormal half
  return (x != x ? 0x7e00 : size < 0x38800000 ? denormal : normal) | (bits_$t(x) >> 16 & 0x8000);
}
