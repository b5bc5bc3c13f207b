// Loads and stores. Pointers are aligned to one element, and nothing outside the lanes' span is touched.

//: load anyxN
$INLINE $T load_$t(const $S *p) { $T v; __builtin_memcpy(&v, p, sizeof v); return v; }

//: store anyxN
$INLINE void store_$t($S *p, $T v) { __builtin_memcpy(p, &v, sizeof v); }

//: load_masked anyx16 anyx32 anyx64 i16x8 u16x8 f32x8 i32x8 u32x8 f64x8 i64x8 u64x8 +avx512bw +avx512vl
$INLINE $T load_masked_$t(const $S *p, $I mask) {
  $T v;
  __asm__("vmovdqu$B %1, %0%{%2%}%{z%}" : "=v"(v) : "m"(*(const $S(*)[$N])p), "Yk"(mask_bits_$i(mask)));
  return v;
}

//: load_masked f32x4 f32x8 i32x4 i32x8 u32x4 u32x8 f64x2 f64x4 i64x2 i64x4 u64x2 u64x4 +avx
$INLINE $T load_masked_$t(const $S *p, $I mask) {
  $T v;
  __asm__("vmaskmovps %1, %2, %0" : "=x"(v) : "m"(*(const $S(*)[$N])p), "x"(mask));
  return v;
}

//: load_masked anyxN
$INLINE $T load_masked_$t(const $S *p, $I mask) {
  $T v = {0};
  for (int i = 0; i < $N; i++)
    if (mask[i]) v[i] = p[i];
  return v;
}

//: load_within anyxN
// For lanes that no instruction masks. The whole vector is read if the caller finds it within the array.
$INLINE $T load_within_$t(const $S *p, $I mask, int is_within) {
  return is_within ? ($T)(($I)load_$t(p) & mask) : load_masked_$t(p, mask);
}

//: gather_by_int32 f32x8 f32x16 i32x8 i32x16 u32x8 u32x16 +avx512bw +avx512vl index=i32 op=vgatherdps step=4
//: gather_by_int32 f64x8 i64x8 u64x8 +avx512bw +avx512vl index=i32 op=vgatherdpd step=8
//: gather_by_int64 f32x8 i32x8 u32x8 +avx512bw +avx512vl index=i64 op=vgatherqps step=4
//: gather_by_int64 f64x8 i64x8 u64x8 +avx512bw +avx512vl index=i64 op=vgatherqpd step=8
//: gather_words u32x8 u32x16 +avx512bw +avx512vl index=i32 op=vgatherdps step=1
$INLINE $T ${NAME}_$t(const void *p, ${index}x$N at, $I mask) {
  $T v = {0};
  uint64_t k = mask_bits_$i(mask);
  __asm__("$op (%2,%3,$step), %0%{%1%}" : "+&v"(v), "+Yk"(k) : "r"(p), "v"(at), "m"(*(const $S(*)[1 << 27])p));
  return v;
}

//: gather_by_int32 f32x4 f32x8 i32x4 i32x8 u32x4 u32x8 +avx2 index=i32 op=vgatherdps step=4
//: gather_by_int32 f64x4 i64x4 u64x4 +avx2 index=i32 op=vgatherdpd step=8
//: gather_by_int64 f32x4 i32x4 u32x4 +avx2 index=i64 op=vgatherqps step=4
//: gather_by_int64 f64x4 i64x4 u64x4 +avx2 index=i64 op=vgatherqpd step=8
//: gather_words u32x4 u32x8 +avx2 index=i32 op=vgatherdps step=1
$INLINE $T ${NAME}_$t(const void *p, ${index}x$N at, $I mask) {
  $T v = {0};
  __asm__("$op %1, (%2,%3,$step), %0" : "+&x"(v), "+&x"(mask) : "r"(p), "x"(at), "m"(*(const $S(*)[1 << 27])p));
  return v;
}

//: gather_by_int32 f32xN i32xN u32xN step=4
//: gather_by_int32 f64xN i64xN u64xN step=8
//: gather_words u32xN step=1
// `gather_words` counts its positions in bytes.
$INLINE $T ${NAME}_$t(const void *p, i32x$N at, $I mask) {
  $T v = {0};
#pragma GCC unroll $N
  for (int i = 0; i < $N; i++) {
    $S element = 0;
    if (mask[i]) __builtin_memcpy(&element, (const char *)p + (int64_t)at[i] * $step, sizeof element);
    v[i] = element;
  }
  return v;
}

//: store_masked anyx16 anyx32 anyx64 i16x8 u16x8 f32x8 i32x8 u32x8 f64x8 i64x8 u64x8 +avx512bw +avx512vl
$INLINE void store_masked_$t($S *p, $T v, $I mask) {
  __asm__("vmovdqu$B %1, %0%{%2%}" : "+m"(*($S(*)[$N])p) : "v"(v), "Yk"(mask_bits_$i(mask)));
}

//: store_masked f32x4 f32x8 i32x4 i32x8 u32x4 u32x8 f64x2 f64x4 i64x2 i64x4 u64x2 u64x4 +avx
// AMD's cores take a dozen cycles over the instruction, so the lanes of a known mask are stored plainly.
$INLINE void store_masked_$t($S *p, $T v, $I mask) {
  int lanes = 0, half = (1 << $N / 2) - 1;
#pragma GCC unroll $N
  for (int i = 0; i < $N; i++) lanes |= (mask[i] != 0) << i;
  if (!__builtin_constant_p(lanes)) {
    __asm__("vmaskmovps %1, %2, %0" : "+m"(*($S(*)[$N])p) : "x"(v), "x"(mask));
  } else if (lanes == (1 << $N) - 1) {
    __builtin_memcpy(p, &v, sizeof v);
  } else {
    if ((lanes & half) == half) __builtin_memcpy(p, &v, sizeof v / 2), lanes -= half;
#pragma GCC unroll $N
    for (int i = 0; i < $N; i++)
      if (lanes >> i & 1) p[i] = v[i];
  }
}

//: store_masked anyxN
$INLINE void store_masked_$t(volatile $S *p, $T v, $I mask) {
  for (int i = 0; i < $N; i++)
    if (mask[i]) p[i] = v[i];
}

//: prefetch any
// Into the second cache. It never faults, whatever the address.
$INLINE void prefetch_$t(const $S *p) { __builtin_prefetch(p, 0, 2); }

//: stream anyxN +avx
// Past the caches, where the address allows it. Other threads see it only after a fence.
$INLINE void stream_$t($S *p, $T v, int is_large) {
  if (is_large && (uintptr_t)p % sizeof v == 0) __asm__("vmovntps %1, %0" : "=m"(*($T *)p) : "v"(v));
  else store_$t(p, v);
}

//: stream_masked anyxN +avx
// With varying sizes, the ends of a row have masks even when they are full, and must then be streamed as the rest is.
$INLINE void stream_masked_$t($S *p, $T v, $I mask, int is_large) {
  if (is_large && !any_$i(~mask)) stream_$t(p, v, 1);
  else store_masked_$t(p, v, mask);
}

//: transpose anyxN
// Of $N rows that lie `stride` apart, with row `last` in place of any after it.
// Each round swaps blocks across the diagonal, half as large as the one before.
$INLINE void transpose_$t($S *columns, const $S *p, int64_t stride, int64_t last) {
  $T rows[$N];
  $U lane = iota_$u();
#pragma GCC unroll $N
  for (int i = 0; i < $N; i++) rows[i] = load_$t(p + (i < last ? i : last) * stride);
#pragma GCC unroll 6
  for (int round = 1; round <= __builtin_ctz($N); round++) {
#pragma GCC unroll $N
    for (int i = 0; i < $N; i++) {
      int half = $N >> round;
      if (i & half) continue;
      $U step = splat_$u(half);
      $I is_upper = (lane & step) != 0;
      $T a = rows[i], b = rows[i + half];
      rows[i] = permute_$t(a, b, select_$u(is_upper, lane - step + $N, lane));
      rows[i + half] = permute_$t(a, b, select_$u(is_upper, lane + $N, lane + step));
    }
  }
#pragma GCC unroll $N
  for (int i = 0; i < $N; i++) store_$t(columns + i * $N, rows[i]);
}
