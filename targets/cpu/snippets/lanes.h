// Making vectors, and choosing among their lanes. A mask has lanes of 0 or -1.
//
// Instructions are spelled in inline assembly throughout this folder: <immintrin.h> takes ten times as long
// to compile as a kernel does, and the compilers disagree on the names of the builtins beneath it.

//: splat anyxN
$INLINE $T splat_$t($S x) { return x - ($T){0}; }

//: iota anyxN
$INLINE $T iota_$t(void) { return ($T){$LANES}; }

//: select anyxN
$INLINE $T select_$t($I mask, $T a, $T b) { return ($T)((mask & ($I)a) | (~mask & ($I)b)); }

//: permute anyxN
// Lanes of a, then b, by number. The numbers must be constants for this to become a shuffle.
$INLINE __attribute__((always_inline)) $T permute_$t($T a, $T b, $U lane) {
#ifdef __clang__
  $T r = a;
#pragma unroll
  for (int i = 0; i < $N; i++) r[i] = (lane[i] & $N ? b : a)[lane[i] % $N];
  return r;
#else
  return __builtin_shuffle(a, b, lane);
#endif
}

//: look_up f32x16 +avx512f
// The lanes of a table that the low four bits of each number pick.
$INLINE $T look_up_$t($T table, $I numbers) {
  $T r;
  __asm__("vpermps %2, %1, %0" : "=v"(r) : "v"(numbers), "v"(table));
  return r;
}

//: from_uint8 i32x8 u32x8 +avx2 source=u8 op=vpmovzxbd holder=double
//: from_int8 i32x8 u32x8 +avx2 source=i8 op=vpmovsxbd holder=double
//: from_uint8 i32x4 u32x4 +avx2 source=u8 op=vpmovzxbd holder=float
//: from_int8 i32x4 u32x4 +avx2 source=i8 op=vpmovsxbd holder=float
// Compilers widen half a vector at a time, and by one step. Only as a float do they all put a few bytes in a register.
$INLINE $T ${NAME}_$t(${source}x$N x) {
  $T r;
  union { ${source}x$N lanes; $holder whole; } both = {x};
  __asm__("$op %1, %0" : "=x"(r) : "x"(both.whole));
  return r;
}

//: from_uint8 i16x16 u16x16 +avx2 source=u8 op=vpmovzxbw reg=x
//: from_int8 i16x16 u16x16 +avx2 source=i8 op=vpmovsxbw reg=x
//: from_uint16 i32x8 u32x8 +avx2 source=u16 op=vpmovzxwd reg=x
//: from_int16 i32x8 u32x8 +avx2 source=i16 op=vpmovsxwd reg=x
//: from_uint8 i32x16 u32x16 +avx512f source=u8 op=vpmovzxbd reg=v
//: from_int8 i32x16 u32x16 +avx512f source=i8 op=vpmovsxbd reg=v
$INLINE $T ${NAME}_$t(${source}x$N x) { $T r; __asm__("$op %1, %0" : "=$reg"(r) : "$reg"(x)); return r; }

//: from_int32 i8x8 u8x8 +avx2 source=i32
//: from_uint32 i8x8 u8x8 +avx2 source=u32
// The low bytes move to the start of each half of the register, and then the halves meet.
$INLINE $T ${NAME}_$t(${source}x$N x) {
  u8x32 lane = iota_u8x32(), bytes = permute_u8x32((u8x32)x, (u8x32)x, (lane & 16) | (lane & 3) << 2);
  return ($T)((u64x4)permute_u32x8((u32x8)bytes, (u32x8)bytes, (iota_u32x8() & 1) * 4))[0];
}

//: from_int32 i8x4 u8x4 +avx2 source=i32
//: from_uint32 i8x4 u8x4 +avx2 source=u32
$INLINE $T ${NAME}_$t(${source}x$N x) {
  return ($T)((u32x4)permute_u8x16((u8x16)x, (u8x16)x, (iota_u8x16() & 3) << 2))[0];
}

//: from_int32 f64x4 +avx
$INLINE $T from_int32_$t(i32x$N x) { $T r; __asm__("vcvtdq2pd %1, %0" : "=x"(r) : "x"(x)); return r; }

//: from_float32 i64x4 +avx512dq source=f32
//: from_int64 f32x4 f32x8 +avx512dq source=i64
$INLINE $T ${NAME}_$t(${source}x$N x) { return __builtin_convertvector(x, $T); }

//: from_float32 i64x4 +avx2
// No instruction converts between floats and 64-bit integers, but those are positions and nearly always small.
$INLINE $T from_float32_$t(f32x$N x) {
  i32x$N narrow = __builtin_convertvector(x, i32x$N);
  return any_i32x$N(narrow == INT32_MIN) ? __builtin_convertvector(x, $T) : __builtin_convertvector(narrow, $T);
}

//: from_int64 f32x4 f32x8 +avx2
$INLINE $T from_int64_$t(i64x$N x) {
  $I high = __builtin_convertvector((u64x$N)(x - INT32_MIN) >> 32, $I);
  return any_$i(high != 0) ? __builtin_convertvector(x, $T) : __builtin_convertvector(__builtin_convertvector(x, $I), $T);
}

//: mask_bits i8x16 i8x32 i8x64 +avx512bw +avx512vl op=vptestmb
//: mask_bits i16x8 i16x16 i16x32 +avx512bw +avx512vl op=vptestmw
//: mask_bits i32x4 i32x8 i32x16 +avx512bw +avx512vl op=vptestmd
//: mask_bits i64x2 i64x4 i64x8 +avx512bw +avx512vl op=vptestmq
$INLINE uint64_t mask_bits_$t($T mask) { uint64_t k; __asm__("$op %1, %1, %0" : "=k"(k) : "v"(mask)); return k; }

//: any i8x64 i16x32 i32x16 i64x8 +avx512bw +avx512vl
$INLINE int any_$t($T mask) { return mask_bits_$t(mask) != 0; }

//: any i8x16 i8x32 i16x8 i16x16 i32x4 i32x8 i64x2 i64x4 +avx2
$INLINE int any_$t($T mask) { int r; __asm__("vpmovmskb %1, %0" : "=r"(r) : "x"(mask)); return r != 0; }

//: any signedxN
$INLINE int any_$t($T mask) {
  $S r = 0;
  for (int i = 0; i < $N; i++) r |= mask[i];
  return r != 0;
}

//: right_shift unsignedxN
$INLINE $T right_shift_$t($T x, $T count) { return (x >> (count & ($B - 1))) & ($T)(count < $B); }
