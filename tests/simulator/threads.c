// Runs a grid, one block at a time, with a fiber for each thread.
//
// A thread runs until it must wait, and only then does the next one start. So a missing barrier gives a wrong answer,
// where on a card it would seldom show. Odd blocks take their threads last to first, which shows the opposite races.
#include <setjmp.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "fibers.h"

enum { MAX_THREADS = 1024, STACK_BYTES = 2 << 20 };

Launch launch;
Thread *thread;
_Alignas(1024) u8 shared_memory[SHARED_BYTES];
Range recent[RECENT];

static Fiber fibers[MAX_THREADS];
static jmp_buf scheduler;
static void (*kernel)(u8 **);
static u8 **parameters;

// Fibers. They switch by _longjmp, because swapcontext makes a system call each time.

static void wait_in(enum State state) {
  SELF->state = state;
  if (!_setjmp(SELF->resume)) _longjmp(scheduler, 1);
}

void finish(void) {
  SELF->state = DONE;
  _longjmp(scheduler, 1);
}

static void fiber_main(void) {
  if (_setjmp(SELF->start)) kernel(parameters);
  finish();
}

static void create(Fiber *fiber) {
  u8 *memory = mmap(0, STACK_BYTES + LOCAL_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  mprotect(memory, 4096, PROT_NONE);
  fiber->thread.local = memory + STACK_BYTES;
  ucontext_t context;
  getcontext(&context);
  // Staggered, or the tops of all the stacks would compete for the same lines of the cache.
  context.uc_stack = (stack_t){.ss_sp = memory, .ss_size = STACK_BYTES - (fiber - fibers) % 256 * 448};
  makecontext(&context, fiber_main, 0);
  thread = &fiber->thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

static void resume(Fiber *fiber) {
  thread = &fiber->thread;
  if (!_setjmp(scheduler)) _longjmp(fiber->state == NEW ? fiber->start : fiber->resume, 1);
}

static void report(const char *what) {
  const u32 *at = launch.position;
  snprintf(launch.fault, sizeof launch.fault, "%s, in block (%u, %u, %u)", what, at[0], at[1], at[2]);
}

void fault(const char *what, u64 address) {
  char text[160];
  snprintf(text, sizeof text, address ? "thread %u: %s, %#llx" : "thread %u: %s", thread->number, what, address);
  report(text);
  finish();
}

// Memory.

Range array_at(u64 address, u32 size) {
  u64 low = 0, high = launch.bound_count;
  while (low < high) {
    u64 middle = (low + high) / 2;
    if (launch.bounds[middle] <= address) low = middle + 1; else high = middle;
  }
  if (low % 2 == 0 || address + size > launch.bounds[low]) fault("an address outside every array", address);
  return (Range){launch.bounds[low - 1], launch.bounds[low] - launch.bounds[low - 1]};
}

void *in_local(u64 address, u32 size) {
  if (address < (u64)thread->local || address + size > (u64)thread->local_top)
    fault("an address outside local memory", address);
  return aligned(address, size);
}

void *in_generic(u64 address, u32 size, u32 site) {
  if (address - (u64)shared_memory < SHARED_BYTES) return in_shared(address - (u64)shared_memory, size);
  if (address - (u64)thread->local < LOCAL_BYTES) return in_local(address, size);
  return in_global(address, size, site);
}

u64 push_frame(u32 size) {
  u8 *frame = thread->local_top + -(u64)thread->local_top % 128;
  if (frame + size > thread->local + LOCAL_BYTES) fault("too much local memory", 0);
  thread->local_top = frame + size;
  return (u64)memset(frame, POISON, size);
}

void pop_frame(u64 frame) { thread->local_top = (u8 *)frame; }

// Work across threads.

void sync_block(u32 site) {
  SELF->site = site;
  wait_in(AT_BARRIER);
}

// Blocks run one at a time, so the wait would never end. That is no fault if blocks were left out to count this one.
void wait_for_another_block(void) {
  if (launch.is_counted) finish();
  fault("a wait for a block that comes later", 0);
}

void sync_warp(u32 mask) {
  if (!(mask >> thread->number % WARP & 1)) fault("a lane that is not in its own mask", mask);
  SELF->mask = mask;
  wait_in(IN_WARP);
}

// Posts a word for the lanes of `mask`, waits for theirs, and gives the warp's first lane.
static const Fiber *exchange(u32 mask, u32 word) {
  SELF->offered[0] = word;
  sync_warp(mask);
  return SELF - thread->number % WARP;
}

u32 shuffle(enum Shuffle mode, u32 value, u32 distance, u32 limits, u32 mask, u8 *is_in_range) {
  const Fiber *warp = exchange(mask, value);
  int lane = thread->number % WARP, step = distance % WARP, segment = limits >> 8 & 31;
  int first = lane & segment, limit = first | (limits & 31 & ~segment);
  int source = (int[]){lane - step, lane + step, lane ^ step, first | (step & ~segment)}[mode];
  *is_in_range = mode == SHUFFLE_UP ? source >= limit : source <= limit;
  if (!*is_in_range) return value;
  return SELF->present >> source & 1 ? warp[source].posted[0] : ~0u;  // An absent lane's value is undefined.
}

u32 ballot(u32 opinion, u32 mask) {
  const Fiber *warp = exchange(mask, opinion);
  u32 votes = 0;
  for (int lane = 0; lane < WARP; lane++) votes |= (u32)(warp[lane].posted[0] != 0) << lane;
  return votes & SELF->present;
}

const u32 *act_jointly(void (*joint)(Fiber *), u32 site) {
  Fiber *self = SELF;
  self->joint = joint;
  self->site = site;
  sync_warp(~0u);
  self->joint = 0;
  return self->posted;
}

// The scheduler.

static u32 lanes_in(const Fiber *warp, enum State state) {
  u32 lanes = 0;
  for (int lane = 0; lane < WARP; lane++) lanes |= (u32)(warp[lane].state == state) << lane;
  return lanes;
}

static void run_joint(Fiber *warp, u32 group) {
  int is_whole = group == ~0u;
  for (int lane = 0; lane < WARP; lane++) is_whole &= warp[lane].joint == warp->joint && warp[lane].site == warp->site;
  if (is_whole) warp->joint(warp); else report("mma or ldmatrix without the whole warp");
}

// Lets each group of lanes go on whose mask names only the group and lanes that have ended. False if there is none.
static int release_lanes(Fiber *warp, u32 waiting) {
  u32 ended = lanes_in(warp, DONE);
  int has_released = 0;
  while (waiting) {
    u32 mask = warp[__builtin_ctz(waiting)].mask, group = 0;
    for (int lane = 0; lane < WARP; lane++) group |= (u32)(waiting >> lane & 1 && warp[lane].mask == mask) << lane;
    waiting &= ~group;
    if (mask & ~(group | ended)) continue;
    int is_joint = 0;
    for (int lane = 0; lane < WARP; lane++) {
      if (!(group >> lane & 1)) continue;
      warp[lane].posted[0] = warp[lane].offered[0];
      warp[lane].present = group;
      warp[lane].state = READY;
      is_joint |= warp[lane].joint != 0;
    }
    if (is_joint) run_joint(warp, group);
    has_released = 1;
  }
  return has_released;
}

// Until each lane has ended or is at a barrier.
static void run_warp(Fiber *warp, int is_backward) {
  while (!launch.fault[0]) {
    for (int at = 0; at < WARP && !launch.fault[0]; at++) {
      Fiber *fiber = warp + (is_backward ? WARP - 1 - at : at);
      if (fiber->state == NEW || fiber->state == READY) resume(fiber);
    }
    u32 waiting = lanes_in(warp, IN_WARP);
    if (!waiting || launch.fault[0]) return;
    if (!release_lanes(warp, waiting)) report("a warp waits for a lane that never comes");
  }
}

// False once every thread has ended.
static int release_barrier(u32 count) {
  u32 site = 0;
  for (Fiber *fiber = fibers; fiber < fibers + count; fiber++) {
    if (fiber->state != AT_BARRIER) continue;
    if (site && site != fiber->site) report("threads wait at different barriers");
    site = fiber->site;
    fiber->state = READY;
    poison_copies(&fiber->copies);
  }
  return site != 0;
}

static void run_block(u32 count, int is_backward) {
  u32 warps = (count + WARP - 1) / WARP;
  memset(shared_memory, POISON, launch.shared_bytes);
  for (u32 at = 0; at < warps * WARP; at++) {
    fibers[at].state = at < count ? NEW : DONE;
    fibers[at].thread.local_top = fibers[at].thread.local;
    fibers[at].thread.caller = 0;
    fibers[at].joint = 0;
    fibers[at].copies.count = fibers[at].copies.groups = fibers[at].copies.are_unpublished = 0;
    fibers[at].products.count = fibers[at].products.groups = 0;
  }
  do
    for (u32 at = 0; at < warps; at++) {
      run_warp(fibers + WARP * (is_backward ? warps - 1 - at : at), is_backward);
      count_requests();
    }
  while (!launch.fault[0] && release_barrier(count));
}

static void unflatten(u32 index[3], u64 number, const u32 sizes[3]) {
  for (int axis = 0; axis < 3; number /= sizes[axis++]) index[axis] = number % sizes[axis];
}

// Runs the blocks from `first` up to `end`, or until `launch.fault` has a message.
void run_blocks(void (*function)(u8 **), u8 **given, u64 first, u64 end) {
  u32 count = launch.block[0] * launch.block[1] * launch.block[2];
  kernel = function;
  parameters = given;
  memset(recent, 0, sizeof recent);
  for (u32 at = 0; at < count; at++) {
    if (!fibers[at].thread.local) create(fibers + at);
    fibers[at].thread.number = at;
    unflatten(fibers[at].thread.index, at, launch.block);
  }
  for (u64 block = first; block < end && !launch.fault[0]; block++) {
    unflatten(launch.position, block, launch.grid);
    run_block(count, block % 2);
  }
}
