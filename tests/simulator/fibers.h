// What the scheduler keeps for each thread, and shares with the instructions that need more than one thread's registers.
#pragma once

#include <setjmp.h>

#include "kernel.h"

enum { WARP = 32, WORDS = 12, POISON = 0xff, SHARED_BYTES = 228 << 10, LOCAL_BYTES = 512 << 10 };
enum State { NEW, READY, AT_BARRIER, IN_WARP, DONE };

typedef struct {
  u8 *to;
  const u8 *from;
  u32 size, source_size, group;
} Copy;

typedef struct {
  Copy *pending;  // The oldest first.
  u32 count, room, groups;
  u32 are_unpublished;  // Whether some have landed since the last proxy fence.
} Copies;

typedef struct {
  struct { Product product; u64 digest; u32 group; } pending[64];  // The oldest first.
  u32 count, groups;
} Products;

typedef struct Fiber {
  Thread thread;
  enum State state;
  u32 site;                       // Of the barrier or the joint instruction that it waits at.
  u32 mask, present;              // The lanes that it waits for, and those that came.
  u32 offered[WORDS], posted[4];  // What it has for them, and what they may read once all have come.
  void (*joint)(struct Fiber *);  // What makes all the lanes' posted words, if they are not just the offered ones.
  Copies copies;
  Products products;  // Only a warp's first lane has any.
  jmp_buf start, resume;
} Fiber;

#define SELF ((Fiber *)thread)

// Waits until the whole warp is at this instruction and `joint` has run, and gives the lane's posted words.
const u32 *act_jointly(void (*joint)(Fiber *warp), u32 site);

// Spoils the destinations of the copies that have not been waited for, since they may land at any time.
void poison_copies(const Copies *copies);

// Adds the accesses that were noted to the tallies. They are all of one warp, whose lanes have ended or are at a barrier.
void count_requests(void);
