// float16 and bfloat16, held as their bits, to and from float32. Narrowing rounds to nearest even.

//: widen_half f32x8 f32x16 +f16c
$INLINE $T widen_half_$t(u16x$N h) { $T r; __asm__("vcvtph2ps %1, %0" : "=v"(r) : "v"(h)); return r; }

//: widen_half f32x4 +f16c
$INLINE $T widen_half_$t(u16x4 h) { $T r; __asm__("vcvtph2ps %1, %0" : "=x"(r) : "x"((u64x2){(uint64_t)h})); return r; }

//: widen_half f32xN
$INLINE $T widen_half_$t(u16x$N h) {
  $I bits = __builtin_convertvector(h, $I), size = bits & 0x7fff;
  $I normal = ((size << 13) + (112 << 23)) | ((size >= 0x7c00) & 0x7f800000);
  $T denormal = __builtin_convertvector(size, $T) * 0x1p-24f;
  return copysign_$t(select_$t(size < 0x400, denormal, ($T)normal), ($T)(($U)bits << 16));
}

//: narrow_half f32x8 f32x16 +f16c
$INLINE u16x$N narrow_half_$t($T x) { u16x$N h; __asm__("vcvtps2ph $$0, %1, %0" : "=v"(h) : "v"(x)); return h; }

//: narrow_half f32x4 +f16c
$INLINE u16x4 narrow_half_$t($T x) { u64x2 h; __asm__("vcvtps2ph $$0, %1, %0" : "=x"(h) : "x"(x)); return (u16x4)h[0]; }

//: narrow_half f32xN
$INLINE u16x$N narrow_half_$t($T x) {
  $T size = at_most_$t(abs_$t(x), splat_$t(65536.0f));
  $U bits = ($U)size;
  $U normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  $U denormal = ($U)(size + 0.5f) & 0x7ff;  // the last place of 0.5f is that of a denormal half
  $U h = select_$u(x != x, splat_$u(0x7e00), select_$u(size < 0x1p-14f, denormal, normal));
  return __builtin_convertvector(h | (($U)x >> 16 & 0x8000), u16x$N);
}

//: widen_bfloat f32x8 f32x16 +avx2
$INLINE $T widen_bfloat_$t(u16x$N h) { $U r; __asm__("vpmovzxwd %1, %0" : "=v"(r) : "v"(h)); return ($T)(r << 16); }

//: widen_bfloat f32xN
$INLINE $T widen_bfloat_$t(u16x$N h) { return ($T)(__builtin_convertvector(h, $U) << 16); }

//: narrow_bfloat f32xN
$INLINE u16x$N narrow_bfloat_$t($T x) {
  $U bits = ($U)x, nearest = bits + 0x7fff + (bits >> 16 & 1);
  return __builtin_convertvector(select_$u(x != x, bits | 0x400000, nearest) >> 16, u16x$N);
}
