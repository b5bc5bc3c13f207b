// Every device converts float16 this way, even one that has no arithmetic on it.

//: widen_half f32
$INLINE $T widen_half_$t(ushort h) { return vload_half(0, (const half *)&h); }

//: narrow_half f32
$INLINE ushort narrow_half_$t($T x) { ushort h; vstore_half_rte(x, 0, (half *)&h); return h; }

//: rounded_product float
$INLINE $T rounded_product_$t($T a, $T b) { volatile $T r = a * b; return r; }
