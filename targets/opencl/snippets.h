// Every device converts float16 this way, even one that has no arithmetic on it.

//: widen_half f32
$INLINE $T widen_half_$t(ushort h) { return vload_half(0, (const half *)&h); }

//: narrow_half f32
$INLINE ushort narrow_half_$t($T x) { ushort h; vstore_half_rte(x, 0, (half *)&h); return h; }

//: multiply_add float
// Not fma(), which a device without the instruction works out slowly.
$INLINE $T multiply_add_$t($T a, $T b, $T c) {
#pragma OPENCL FP_CONTRACT ON
  return a * b + c;
}

//: global_atomic_add i32 u32 op=add space=global
//: shared_atomic_add i32 u32 op=add space=local
//: global_atomic_minimum i32 u32 op=min space=global
//: shared_atomic_minimum i32 u32 op=min space=local
//: global_atomic_maximum i32 u32 op=max space=global
//: shared_atomic_maximum i32 u32 op=max space=local
$INLINE void ${NAME}_$t(__$space $T *total, $T x) { atomic_$op(total, x); }

//: global_atomic_add i64 u64 space=global
//: shared_atomic_add i64 u64 space=local
// By halves, since wider atomics are optional. Whoever wraps the lower half carries into the upper.
$INLINE void ${NAME}_$t(__$space $T *total, $T x) {
  __$space uint *halves = (__$space uint *)total;
  uint low = x, lower = as_uint2(1ul).y;
  uint high = (($U)x >> 32) + (atomic_add(halves + lower, low) + low < low);
  if (high) atomic_add(halves + 1 - lower, high);
}

//: divide f32 +inexact_division
// The device's own may be 2.5 ulp off, so that 6 / 3 truncates to 1. A Newton step on the exact residual mends that.
$INLINE $T divide_$t($T a, $T b) {
  $T q = a / b, rest = fma(-q, b, a), next = q + rest / b;
  return fabs(fma(-next, b, a)) < fabs(rest) && fmin(fabs(a), fabs(q)) > 0x1p-100f ? next : q;
}

//: sqrt f32 +inexact_division
$INLINE $T sqrt_$t($T x) {
  $T root = sqrt(x), next = root + fma(-root, root, x) / (2 * root);
  // Of two candidates, the greater is the nearer if `x` is above their product.
  return isfinite(next) && x > 0x1p-100f && (fma(-next, root, x) > 0) == (next > root) ? next : root;
}

//: floor_divide f32 +inexact_division
$INLINE $T floor_divide_$t($T a, $T b) {
  $T r = fmod(a, b), q = divide_$t(a - r, b) - (r != 0 && (r < 0) != (b < 0));
  return b == 0 ? a / b : q == 0 ? copysign(q, a / b) : rint(q);
}

//: select i8 u8 i16 u16 i32 u32 f32 +rusticl
// Mesa can crash on a `?:` between a constant and a widened byte: it narrows the one to 16 bits and the other to 8.
$INLINE $T select_$t(bool holds, $T a, $T b) { return select(b, a, ($U)holds); }

//: minimum i8 u8 i16 u16 i32 u32 f32 +rusticl
$INLINE $T minimum_$t($T a, $T b) { return select_$t(b < a || b != b, b, a); }

//: maximum i8 u8 i16 u16 i32 u32 f32 +rusticl
$INLINE $T maximum_$t($T a, $T b) { return select_$t(b > a || b != b, b, a); }

//: left_shift i8 u8 +rusticl
$INLINE $T left_shift_$t($T x, $T count) { return select_$t(($U)count < $B, ($U)x << count, 0); }

//: widen_int i64 +rusticl
// Mesa 22 gives the wrong answer to `(long)x < 9` for an int `x`, which is how an index from data is checked.
$INLINE $T widen_int_$t(int x) { return upsample(x >> 31, (uint)x); }

//: zero f32 +rusticl
// llvmpipe takes `x * 0` for 0 and `x + 0` for `x`, whatever `x` is, unless it cannot see that the zero is one.
$INLINE $T zero_$t(void) { return as_float((uint)(get_group_id(2) >> 20)); }

//: misalignment u32
$INLINE $T misalignment_$t(const __global void *at) { return (size_t)at % 16; }
