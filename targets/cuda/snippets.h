// What a card does in one instruction, in place of the portable snippets.

//: widen_half f32
$INLINE $T widen_half_$t(unsigned short h) { $T x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h)); return x; }

//: narrow_half f32
$INLINE unsigned short narrow_half_$t($T x) { unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x)); return h; }

//: shuffle any
$INLINE $T shuffle_$t($T x, int distance) { return __shfl_xor_sync(0xffffffff, x, distance); }

//: multiply_add float
$INLINE $T multiply_add_$t($T a, $T b, $T c) { return $LIBM(fma)(a, b, c); }

//: global_atomic_add i32 u32 op=Add
//: shared_atomic_add i32 u32 op=Add
//: global_atomic_minimum i32 u32 op=Min
//: shared_atomic_minimum i32 u32 op=Min
//: global_atomic_maximum i32 u32 op=Max
//: shared_atomic_maximum i32 u32 op=Max
$INLINE void ${NAME}_$t($T *total, $T x) { atomic$op(total, x); }

//: global_atomic_add i64 u64
$INLINE void ${NAME}_$t($T *total, $T x) { atomicAdd(($U *)total, ($U)x); }

//: shared_atomic_add i64 u64
// By halves, since a card would loop on a compare-and-swap. Whoever wraps the lower half carries into the upper.
$INLINE void ${NAME}_$t($T *total, $T x) {
  unsigned *halves = (unsigned *)total, low = x;
  unsigned high = (($U)x >> 32) + (atomicAdd(halves, low) + low < low);
  if (high) atomicAdd(halves + 1, high);
}
