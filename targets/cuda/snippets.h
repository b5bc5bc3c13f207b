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

//: misalignment u32
$INLINE $T misalignment_$t(const void *at) { return (unsigned long long)at % 16; }

//: shared_address u32
$INLINE $T shared_address_$t(const void *at) { return __cvta_generic_to_shared(at); }

//: copy_async4 u32 bytes=4 cache=ca
//: copy_async8 u32 bytes=8 cache=ca
//: copy_async16 u32 bytes=16 cache=cg
// Writes zeros, and reads nothing, unless `holds`.
$INLINE void ${NAME}_$t(void *to, const void *from, bool holds) {
  asm volatile("cp.async.$cache.shared.global [%0], [%1], $bytes, %2;"
      :: "r"(shared_address_$t(to)), "l"(__cvta_generic_to_global(from)), "r"(holds ? $bytes : 0) : "memory");
}

//: commit_copies u32
$INLINE void commit_copies_$t() { asm volatile("cp.async.commit_group;" ::: "memory"); }

//: await_copies0 u32 pending=0
//: await_copies1 u32 pending=1
//: await_copies2 u32 pending=2
$INLINE void ${NAME}_$t() { asm volatile("cp.async.wait_group $pending;" ::: "memory"); }

//: load_matrices u32 form=x4
//: load_transposed u32 form=x4.trans
// Four matrices of 8 rows of 16 bytes. Each thread of the warp gives the address of one row.
$INLINE void ${NAME}_$t($T *to, const void *row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.$form.shared.b16 {%0, %1, %2, %3}, [%4];"
      : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address_$t(row)) : "memory");
}

//: load_byte_rows u32 odd=1 later=2
//: load_byte_columns u32 odd=2 later=1
// Transposing leaves two terms of two lines in a register. Two such become four terms of each line.
$INLINE void ${NAME}_$t($T *to, const void *row) {
  $T pairs[4];
  load_transposed_$t(pairs, row);
  to[0] = __byte_perm(pairs[0], pairs[1], 0x6420);
  to[$odd] = __byte_perm(pairs[0], pairs[1], 0x7531);
  to[$later] = __byte_perm(pairs[2], pairs[3], 0x6420);
  to[3] = __byte_perm(pairs[2], pairs[3], 0x7531);
}

//: mma_f16f16 u32 form=m16n8k16.row.col.f32.f16.f16.f32 sum=float kind=f
//: mma_bf16bf16 u32 form=m16n8k16.row.col.f32.bf16.bf16.f32 sum=float kind=f
//: mma_of_tf32s u32 form=m16n8k8.row.col.f32.tf32.tf32.f32 sum=float kind=f
//: mma_s8s8 u32 form=m16n8k32.row.col.s32.s8.s8.s32 sum=int kind=r
//: mma_s8u8 u32 form=m16n8k32.row.col.s32.s8.u8.s32 sum=int kind=r
//: mma_u8s8 u32 form=m16n8k32.row.col.s32.u8.s8.s32 sum=int kind=r
//: mma_u8u8 u32 form=m16n8k32.row.col.s32.u8.u8.s32 sum=int kind=r
$INLINE void ${NAME}_$t($sum *d0, $sum *d1, $sum *d2, $sum *d3, const $T *a, const $T *b) {
  asm volatile("mma.sync.aligned.$form {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+$kind"(*d0), "+$kind"(*d1), "+$kind"(*d2), "+$kind"(*d3)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

//: mma_tf32tf32 u32
// The instruction would cut its operands short, so they are rounded first.
$INLINE void mma_tf32tf32_$t(float *d0, float *d1, float *d2, float *d3, const $T *a, const $T *b) {
  $T rounded[6];
#pragma unroll
  for (int i = 0; i < 6; i++) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded[i]) : "f"(__uint_as_float(i < 4 ? a[i] : b[i - 4])));
  mma_of_tf32s_$t(d0, d1, d2, d3, rounded, rounded + 4);
}

//: pack_float16 u32 type=f16
//: pack_bfloat16 u32 type=bf16
$INLINE $T ${NAME}_$t(float low, float high) {
  $T both;  // The name is in two parts, or it would be taken for one of our vector types.
  asm("cvt.rn.$type" "x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}

//: store_global8 u32 space=global kind=l address=__cvta_generic_to_global
//: store_shared8 u32 space=shared kind=r address=shared_address_u32
// The compiler takes a plain store of a vector apart, and does not always put it together again.
$INLINE void ${NAME}_$t(void *to, uint2 x) {
  asm volatile("st.$space.v2.b32 [%0], {%1, %2};" :: "$kind"($address(to)), "r"(x.x), "r"(x.y) : "memory");
}

//: store_global16 u32 space=global kind=l address=__cvta_generic_to_global
//: store_shared16 u32 space=shared kind=r address=shared_address_u32
// The compiler takes a plain store of a vector apart, and does not always put it together again.
$INLINE void ${NAME}_$t(void *to, uint4 x) {
  asm volatile("st.$space.v4.b32 [%0], {%1, %2, %3, %4};"
      :: "$kind"($address(to)), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w) : "memory");
}

//: quick_exp2 f32
// For results that become halves, which cannot hold the denormals that it flushes.
$INLINE $T quick_exp2_$t($T x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }

//: quick_maximum f32
// Of two zeros it may give either.
$INLINE $T quick_maximum_$t($T a, $T b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }

//: descriptor u64
// Of a matrix for wgmma, with a swizzle of 128 bytes. Its groups of eight rows are 1024 bytes apart.
$INLINE $T descriptor_$t(const void *panel, unsigned offset, unsigned band) {
  unsigned low = (shared_address_u32(panel) % 0x40000 >> 4) + (offset >> 4) + (band >> 4 << 16);
  return ($T)0x40000040 << 32 | low;
}

//: publish_panels u32
// wgmma reads shared memory by another route than that of the stores and the copies.
$INLINE void ${NAME}_$t() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

//: begin_products u32 step=fence
//: commit_products u32 step=commit_group
$INLINE void ${NAME}_$t() { asm volatile("wgmma.$step.sync.aligned;" ::: "memory"); }

//: await_products0 u32 pending=0
//: await_products1 u32 pending=1
$INLINE void ${NAME}_$t() { asm volatile("wgmma.wait_group.sync.aligned $pending;" ::: "memory"); }

//: pin_sums u32 type=float kind=f
//: pin_words u32 type=unsigned kind=r
// Keeps the compiler from moving a use of these registers across the start of a wgmma, or across the wait for it.
$INLINE void ${NAME}_$t($type *registers, int count) {
#pragma unroll
  for (int i = 0; i < count; i++) asm volatile("" : "+$kind"(registers[i]) :: "memory");
}

//: post u32
// A word for other blocks, with the mark that it is there.
$INLINE void post_$t(unsigned long long *cell, $T word) { *(volatile unsigned long long *)cell = 1ull << 32 | word; }

//: await_posts u32
$INLINE void await_posts_$t($T *words, const unsigned long long *cells, int count) {
  for (;;) {
    bool are_there = true;
#pragma unroll
    for (int i = 0; i < count; i++) {
      unsigned long long cell = ((const volatile unsigned long long *)cells)[i];
      words[i] = cell;
      are_there &= cell >> 32;
    }
    if (are_there) return;
    asm volatile("nanosleep.u32 100;");
  }
}
