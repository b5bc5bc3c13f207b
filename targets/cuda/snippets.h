// What a card does in one instruction, in place of the portable snippets.

//: widen_half f32
$INLINE $T widen_half_$t(unsigned short h) { $T x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h)); return x; }

//: narrow_half f32
$INLINE unsigned short narrow_half_$t($T x) { unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x)); return h; }

//: shuffle any
$INLINE $T shuffle_$t($T x, int distance) { return __shfl_xor_sync(0xffffffff, x, distance); }

//: multiply_add float
$INLINE $T multiply_add_$t($T a, $T b, $T c) { return $LIBM(fma)(a, b, c); }
