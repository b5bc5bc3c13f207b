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
