// What a translated kernel runs on. It includes no header of the system's, which would take longer to compile than
// most kernels do.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef unsigned __int128 u128;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef __int128 s128;
typedef float f32;
typedef double f64;
typedef union { u8 u8; u16 u16; u32 u32; u64 u64; s8 s8; s16 s16; s32 s32; s64 s64; f32 f32; f64 f64; } Register;

// kernels.py has the same fields.
typedef struct {
  u32 grid[3], block[3], position[3];
  u32 dynamic_start, shared_bytes, is_counted;
  u64 globals;
  const u64 *bounds;  // The start and the end of each live array, in order.
  u64 bound_count;
  char fault[256];
} Launch;

typedef struct {
  u32 index[3], number, carry;
  u8 *local, *local_top;
  u64 caller;  // In a counted kernel, the key of the latest call.
} Thread;

typedef struct { u64 start, size; } Range;

enum { RECENT = 64 };
extern Launch launch;
extern Thread *thread;
extern u8 shared_memory[];
extern Range recent[RECENT];  // The arrays that the kernel's instructions touched last.

__attribute__((noreturn, cold)) void fault(const char *what, u64 address);
__attribute__((noreturn)) void finish(void);

// Memory: each access is checked for bounds and for alignment.

Range array_at(u64 address, u32 size);
void *in_local(u64 address, u32 size);
void *in_generic(u64 address, u32 size, u32 site);
u64 push_frame(u32 size);
void pop_frame(u64 frame);

static inline void *aligned(u64 address, u32 size) {
  if (address & (size - 1)) fault("a misaligned address", address);
  return (void *)address;
}

static inline void within_an_array(u64 address, u32 size, u32 site) {
  Range *array = &recent[site % RECENT];
  if (address - array->start >= array->size || address - array->start + size > array->size)
    *array = array_at(address, size);
}

static inline void *in_global(u64 address, u32 size, u32 site) {
  within_an_array(address, size, site);
  return aligned(address, size);
}

static inline void *in_shared(u64 offset, u32 size) {
  if ((u64)(u32)offset + size > launch.shared_bytes) fault("an address outside shared memory", offset);
  return shared_memory + (u32)(u64)aligned(offset, size);
}

#define IN_GLOBAL(address, size) in_global(address, size, __LINE__)
#define IN_GENERIC(address, size) in_generic(address, size, __LINE__)
#define IN_SHARED in_shared
#define IN_LOCAL in_local
#define IN_PARAM(address, size) (void *)(address)

// Work across threads.

enum Shuffle { SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_BFLY, SHUFFLE_IDX };
void sync_block(u32 site);
void wait_for_another_block(void);
void sync_warp(u32 mask);
u32 shuffle(enum Shuffle mode, u32 value, u32 distance, u32 limits, u32 mask, u8 *is_in_range);
u32 ballot(u32 opinion, u32 mask);

// The tensor cores, and the copies that feed them. An mma's operands are A's 4 words, B's 2, the 4 sums, and two types.

enum Factor { FACTOR_F16, FACTOR_BF16, FACTOR_TF32, FACTOR_S8, FACTOR_U8 };
const u32 *multiply_matrices(const u32 operands[12], u32 site);
const u32 *load_matrices(u32 address, u32 count, u32 is_transposed, u32 site);
void start_copy(void *to, u64 from, u32 size, u32 source_size, u32 site);
void commit_copies(void);
void wait_for_copies(u32 groups_left);

// A wgmma of halves. A is in `words` if there are any, and else has a descriptor as B does. Transposed is MN-major.
typedef struct { u64 a, b; u32 columns, type, is_a_transposed, is_b_transposed; } Product;
void start_product(Product product, const u32 *words, f32 *sums, u32 keeps_sums, u32 site);
void commit_products(void);
void wait_for_products(u32 groups_left);
void publish_copies(void);

// Counting. kernels.py has a tally's fields, and ptx/counted.py the kinds. Each kind has one for global memory, and one for
// shared memory. An access is `width` bytes wide, of which it moves `size`.

enum { KINDS = 9 };
enum Space { SPACE_GLOBAL, SPACE_SHARED, SPACE_GENERIC };
typedef struct { u64 lanes, spent, least, widths; } Tally;
void note_use(u32 kind);
void note_access(u32 kind, enum Space space, u64 address, u32 width, u32 size, u64 key);

static inline u64 mixed(u64 key, u64 more) {
  key = (key + 2 * more + 1) * 0x9e3779b97f4a7c15;
  key = (key ^ key >> 32) * 0xd6e8feb86659fd93;
  return key ^ key >> 29;
}

// Arithmetic that C has no operator for.

enum Rounding { NEAREST, TOWARD_ZERO, DOWNWARD, UPWARD };
void set_rounding(enum Rounding direction);
u64 read_clock(void);
u16 to_f16(f64 x);
u16 to_bf16(f64 x);
u64 reversed_bits(u64 x, u32 width);
u32 permuted_bytes(u32 low, u32 high, u32 selectors);
u64 bit_field(u64 x, u8 start, u8 length, u32 width, int is_signed);
u64 with_bit_field(u64 field, u64 x, u8 start, u8 length, u32 width);

static inline f32 as_f32(u32 bits) { return (Register){.u32 = bits}.f32; }
static inline f64 as_f64(u64 bits) { return (Register){.u64 = bits}.f64; }
static inline f32 from_f16(u16 bits) { return (union { u16 bits; _Float16 value; }){bits}.value; }
static inline f32 from_bf16(u16 bits) { return as_f32((u32)bits << 16); }
// To the nearest, and a tie away from zero.
static inline u32 to_tf32(f32 x) { return (x != x ? 0x7fffffff : (Register){.f32 = x}.u32 + 0x1000) & ~0x1fffu; }
static inline f32 flushed(f32 x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }
static inline f64 saturated(f64 x) { return x > 1 ? 1 : x > 0 ? x : 0; }

// A NaN loses to a number, and -0 is below 0.
static inline f64 least(f64 a, f64 b) { return a < b || b != b || (a == b && __builtin_signbit(a)) ? a : b; }
