// wgmma, for which each of four warps computes 16 rows. Its sums are ready at once here. But it may read shared memory
// at any time until the wait that covers it, so that wait fails if the operands there have changed.
#include <string.h>

#include "fibers.h"

enum { TERMS = 16, MOST_COLUMNS = 256 };

static f64 left[16][TERMS], right[TERMS][MOST_COLUMNS], results[16][MOST_COLUMNS];
static Product current;

// Where an element lies, for a descriptor with the swizzle of 128 bytes. Its fields count in 16 bytes.
static u32 place_of(u64 descriptor, u32 is_transposed, u32 line, u32 term) {
  u32 start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
  u32 plain = is_transposed ? start + line / 64 * leading + line % 64 * 2 + term / 8 * stride + term % 8 * 128
                            : start + line / 8 * stride + line % 8 * 128 + term * 2;
  return plain ^ (plain >> 7 & 7) << 4;
}

// Gives a digest of the operands that a warp has in shared memory. If `keeps`, they also go to `left` and `right`.
static u64 fetch(Product product, u32 warp, int keeps) {
  u64 digest = 0;
  for (int side = !product.a; side < 2; side++)
    for (u32 line = 0; line < (side ? product.columns : 16); line++)
      for (u32 term = 0; term < TERMS; term++) {
        u32 at = side ? place_of(product.b, product.is_b_transposed, line, term)
                      : place_of(product.a, product.is_a_transposed, warp % 4 * 16 + line, term);
        u16 bits = *(u16 *)in_shared(at, 2);
        digest = digest * 1000003 + bits;
        if (keeps) *(side ? &right[term][line] : &left[line][term]) = element_of(bits, 0, product.type);
      }
  return digest;
}

static void multiply_a_quarter(Fiber *warp) {
  fetch(current, warp->thread.number / WARP, 1);
  for (int lane = 0; lane < WARP && !current.a; lane++)  // They lie as for an mma.
    for (int i = 0; i < 4; i++)
      for (int at = 0; at < 2; at++)
        left[lane / 4 + i % 2 * 8][(lane % 4 + i / 2 * 4) * 2 + at] = element_of(warp[lane].offered[i], at, current.type);
  for (int row = 0; row < 16; row++) {
    memset(results[row], 0, current.columns * sizeof(f64));
    for (int term = 0; term < TERMS; term++)
      for (u32 column = 0; column < current.columns; column++) results[row][column] += left[row][term] * right[term][column];
  }
}

void start_product(Product product, const u32 *words, f32 *sums, u32 keeps_sums, u32 site) {
  u32 lane = thread->number % WARP;
  if (launch.block[0] * launch.block[1] * launch.block[2] % (4 * WARP)) fault("wgmma without four whole warps", 0);
  if (product.b >> 46 != 1 << 16 || (!words && product.a >> 46 != 1 << 16)) fault("a layout for wgmma that is not simulated", 0);
  if (SELF->copies.are_unpublished) fault("wgmma after copies, with no proxy fence", 0);
  if (lane == 0) {
    Products *products = &SELF->products;
    if (products->count == sizeof products->pending / sizeof *products->pending) fault("too many pending wgmma", 0);
    products->pending[products->count].product = product;
    products->pending[products->count].digest = fetch(product, thread->number / WARP, 0);
    products->pending[products->count++].group = products->groups;
  }
  if (words) memcpy(SELF->offered, words, 4 * sizeof *words);
  current = product;
  act_jointly(multiply_a_quarter, site);
  for (u32 at = 0; at < product.columns / 2; at++)
    sums[at] = (keeps_sums ? sums[at] : 0) + results[lane / 4 + at % 4 / 2 * 8][at / 4 * 8 + lane % 4 * 2 + at % 2];
}

void commit_products(void) { SELF->products.groups++; }

void wait_for_products(u32 groups_left) {
  Products *products = &SELF->products;
  u32 done = 0;
  for (; done < products->count && products->pending[done].group + groups_left < products->groups; done++)
    if (fetch(products->pending[done].product, thread->number / WARP, 0) != products->pending[done].digest)
      fault("shared memory changed under a pending wgmma", 0);
  products->count -= done;
  memmove(products->pending, products->pending + done, products->count * sizeof *products->pending);
}
