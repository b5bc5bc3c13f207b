// The instructions that are too long to print in a kernel.
#include <fenv.h>
#include <math.h>

#include "kernel.h"

void set_rounding(enum Rounding direction) {
  fesetround((int[]){FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD}[direction]);
}

// It only counts its own readings, so that a kernel which waits for the clock soon ends.
u64 read_clock(void) {
  static u64 ticks;
  return ticks += 1000000;
}

u16 to_f16(f64 x) { return x != x ? 0x7fff : (union { _Float16 value; u16 bits; }){x}.bits; }

u16 to_bf16(f64 x) {
  if (x != x) return 0x7fff;
  int exponent;
  frexp(x, &exponent);
  int last_place = (exponent < -125 ? -125 : exponent) - 8;
  return (Register){.f32 = ldexp(rint(ldexp(x, -last_place)), last_place)}.u32 >> 16;
}

u64 reversed_bits(u64 x, u32 width) {
  u64 result = 0;
  for (u32 at = 0; at < width; at++) result = result << 1 | (x >> at & 1);
  return result;
}

// Each four bits of `selectors` name one of the eight bytes, or its sign.
u32 permuted_bytes(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
  for (int at = 0; at < 4; at++, selectors >>= 4) {
    s8 byte = ((u64)high << 32 | low) >> 8 * (selectors & 7);
    result |= (u32)(u8)(selectors & 8 ? byte >> 7 : byte) << 8 * at;
  }
  return result;
}

u64 bit_field(u64 x, u8 start, u8 length, u32 width, int is_signed) {
  if (!length) return 0;
  if (start >= width) return is_signed ? -(x >> (width - 1) & 1) : 0;
  if (start + length > width) length = width - start;
  x <<= 64 - start - length;
  return is_signed ? (u64)((s64)x >> (64 - length)) : x >> (64 - length);
}

u64 with_bit_field(u64 field, u64 x, u8 start, u8 length, u32 width) {
  if (start >= width) return x;
  u64 mask = (length >= 64 ? ~0ULL : (1ULL << length) - 1) << start;
  return (x & ~mask) | (field << start & mask);
}
