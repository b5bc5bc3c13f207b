// Products and sums with one rounding. The compiler is told to contract nothing, so each is asked for here.
//
// `fma` always rounds once. `multiply_add` does so where the CPU has the instruction, and else rounds twice.
// So it does for scalars, whose sums are one chain of steps, and an addition is the shorter step.

//: fused floatxN
// The two compilers have no builtin in common, but clang can be told to contract one expression.
#ifdef __clang__
#define fused_$t(builtin) ({ _Pragma("clang fp contract(on)") a * b + c; })
#else
#define fused_$t(builtin) builtin
#endif

//: fma f32x16 +avx512f op=vfmaddps512
//: fma f64x8 +avx512f op=vfmaddpd512
$INLINE $T fma_$t($T a, $T b, $T c) { return fused_$t(__builtin_ia32_${op}_mask(a, b, c, -1, 4)); }

//: fma f32x8 +fma op=ia32_vfmaddps256
//: fma f64x4 +fma op=ia32_vfmaddpd256
//: fma f32x4 +fma op=ia32_vfmaddps
//: fma f64x2 +fma op=ia32_vfmaddpd
//: fma f32x4 +neon op=aarch64_fmav4sf
//: fma f64x2 +neon op=aarch64_fmav2df
$INLINE $T fma_$t($T a, $T b, $T c) { return fused_$t(__builtin_$op(a, b, c)); }

//: fma floatxN
$INLINE $T fma_$t($T a, $T b, $T c) {
  for (int i = 0; i < $N; i++) c[i] = fma_$s(a[i], b[i], c[i]);
  return c;
}

//: fma float
$INLINE $T fma_$t($T a, $T b, $T c) { return $LIBM(fma)(a, b, c); }

//: multiply_add floatxN +fma
//: multiply_add floatxN +neon
$INLINE $T multiply_add_$t($T a, $T b, $T c) { return fma_$t(a, b, c); }

//: multiply_add float floatxN
$INLINE $T multiply_add_$t($T a, $T b, $T c) { return a * b + c; }

//: mad floatxN
// multiply_add of vectors and scalars alike.
#define mad_$t(a, b, c) multiply_add_$t((a) - ($T){0}, (b) - ($T){0}, (c) - ($T){0})
