// The instructions that a warp does on matrices. The scheduler calls each `joint` once, when all the lanes have come.
#include <string.h>

#include "fibers.h"

// Of an 8x8 matrix of 16-bit elements, lane 4 * g + t gets the elements 2 * t and 2 * t + 1 of row g: or, transposed,
// of column g. Lane 8 * m + r gave the address of row r of matrix m.
static void load_jointly(Fiber *warp) {
  u32 count = warp->offered[1], is_transposed = warp->offered[2];
  for (u32 matrix = 0; matrix < count; matrix++) {
    u16 rows[8][8];
    for (int row = 0; row < 8; row++) memcpy(rows[row], shared_memory + warp[8 * matrix + row].offered[0], 16);
    for (int lane = 0; lane < WARP; lane++) {
      int g = lane / 4, t = lane % 4;
      warp[lane].posted[matrix] = is_transposed ? rows[2 * t][g] | (u32)rows[2 * t + 1][g] << 16
                                                : rows[g][2 * t] | (u32)rows[g][2 * t + 1] << 16;
    }
  }
}

const u32 *load_matrices(u32 address, u32 count, u32 is_transposed, u32 site) {
  if (thread->number % WARP < 8 * count) in_shared(address, 16);
  memcpy(SELF->offered, (u32[]){address, count, is_transposed}, 3 * sizeof(u32));
  return act_jointly(load_jointly, site);
}

// Exact, in every type. The tensor cores ignore the last 13 bits of a tf32.
static inline f64 element_of(u32 word, int at, enum Factor type) {
  switch (type) {
    case FACTOR_F16: return from_f16(word >> 16 * at);
    case FACTOR_BF16: return from_bf16(word >> 16 * at);
    case FACTOR_TF32: return as_f32(word & ~0x1fffu);
    case FACTOR_S8: return (s8)(word >> 8 * at);
    default: return (u8)(word >> 8 * at);
  }
}

// All the shapes have one layout in words: a row of A or a column of B is 8 words, with its first terms in the low bits.
// Lane 4 * g + t brings word t of rows g and g + 8, then word t + 4 of those rows, then words t and t + 4 of column g.
// Its sums are those of row g, and then of row g + 8, in columns 2 * t and 2 * t + 1.
static inline __attribute__((always_inline)) void multiply(Fiber *warp, enum Factor left, enum Factor right, int packed) {
  typedef f64 Quad __attribute__((vector_size(32)));
  f64 a[16][32];
  union { f64 terms[8]; Quad quads[2]; } b[32], sums[16];
  for (int lane = 0; lane < WARP; lane++) {
    const u32 *words = warp[lane].offered;
    int g = lane / 4, t = lane % 4;
    for (int at = 0; at < packed; at++) {
      for (int i = 0; i < 4; i++) a[g + i % 2 * 8][(t + i / 2 * 4) * packed + at] = element_of(words[i], at, left);
      for (int i = 0; i < 2; i++) b[(t + i * 4) * packed + at].terms[g] = element_of(words[4 + i], at, right);
    }
    for (int i = 0; i < 4; i++)
      sums[g + i / 2 * 8].terms[2 * t + i % 2] = packed == 4 ? (f64)(s32)words[6 + i] : (f64)as_f32(words[6 + i]);
  }
  for (int term = 0; term < 8 * packed; term++)
    for (int row = 0; row < 16; row++)
      for (int half = 0; half < 2; half++) sums[row].quads[half] += a[row][term] * b[term].quads[half];
  for (int lane = 0; lane < WARP; lane++)
    for (int i = 0; i < 4; i++) {
      f64 sum = sums[lane / 4 + i / 2 * 8].terms[lane % 4 * 2 + i % 2];
      warp[lane].posted[i] = packed == 4 ? (u32)(s64)sum : (Register){.f32 = sum}.u32;
    }
}

static void multiply_jointly(Fiber *warp) {
  switch (warp->offered[10]) {
    case FACTOR_F16: return multiply(warp, FACTOR_F16, FACTOR_F16, 2);
    case FACTOR_BF16: return multiply(warp, FACTOR_BF16, FACTOR_BF16, 2);
    case FACTOR_TF32: return multiply(warp, FACTOR_TF32, FACTOR_TF32, 1);
    default: return multiply(warp, warp->offered[10], warp->offered[11], 4);
  }
}

const u32 *multiply_matrices(const u32 operands[12], u32 site) {
  memcpy(SELF->offered, operands, 12 * sizeof *operands);
  return act_jointly(multiply_jointly, site);
}
