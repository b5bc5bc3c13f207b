// Counts what a card would spend on one block's accesses. Lanes run one after another here, so each notes its accesses,
// and those with the same key are afterwards put together as one request of the warp. See ptx/counted.py.
#include <stdlib.h>

#include "fibers.h"

enum { SECTOR = 32, BANKS = 32 };

typedef struct {
  u64 key, address;
  u8 kind, is_shared, lane, width, size;
} Access;

Tally tallies[KINDS][2];
static Access *accesses;
static u64 access_count, access_room;

void note_use(u32 kind) { tallies[kind][0].lanes += launch.is_counted; }

void note_access(u32 kind, enum Space space, u64 address, u32 width, u32 size, u64 key) {
  if (!launch.is_counted || !size) return;
  if (space == SPACE_GENERIC) {
    if (address - (u64)thread->local < LOCAL_BYTES) return;
    space = address - (u64)shared_memory < SHARED_BYTES ? SPACE_SHARED : SPACE_GLOBAL;
    if (space == SPACE_SHARED) address -= (u64)shared_memory;
  }
  if (access_count == access_room) accesses = realloc(accesses, (access_room = 2 * access_room + 4096) * sizeof *accesses);
  accesses[access_count++] = (Access){mixed(key, space), address, kind, space == SPACE_SHARED, thread->number % WARP, width, size};
}

static int by_key_and_address(const void *first, const void *second) {
  const Access *a = first, *b = second;
  if (a->key != b->key) return a->key < b->key ? -1 : 1;
  return (a->address > b->address) - (a->address < b->address);
}

// The sectors that the request touches, and the fewest that could hold its bytes.
static void count_sectors(const Access *access, const Access *end, Tally *tally) {
  u64 bytes = 0, covered = 0, sector = -1;
  for (; access < end; access++) {
    u64 start = access->address > covered ? access->address : covered, stop = access->address + access->size;
    if (stop > start) bytes += stop - start, covered = stop;
    tally->spent += access->address / SECTOR != sector;  // An aligned access lies in one.
    sector = access->address / SECTOR;
  }
  tally->least += (bytes + SECTOR - 1) / SECTOR;
}

// A request is served 128 bytes at a time: by half warps if each lane takes 8 bytes, and by quarters if 16. Each part
// takes as many passes as it has different words in one bank. An aligned access that is wider than a word conflicts in
// all its banks or in none, so its first stands for all.
static void count_passes(const Access *access, const Access *end, Tally *tally) {
  u32 parts = access->width > 4 ? access->width / 4 : 1, words[8][BANKS] = {0}, passes[8] = {0};
  u64 latest[8] = {-1, -1, -1, -1, -1, -1, -1, -1};
  for (; access < end; access++) {
    u32 part = access->lane * parts / WARP, word = access->address / 4;
    if (latest[part] == word) continue;
    latest[part] = word;
    if (++words[part][word % BANKS] > passes[part]) passes[part]++;
  }
  for (u32 part = 0; part < parts; part++) tally->spent += passes[part], tally->least += passes[part] > 0;
}

void count_requests(void) {
  if (!access_count) return;
  qsort(accesses, access_count, sizeof *accesses, by_key_and_address);
  for (const Access *first = accesses, *end = first; first < accesses + access_count; first = end) {
    while (end < accesses + access_count && end->key == first->key) end++;
    Tally *tally = &tallies[first->kind][first->is_shared];
    tally->lanes += end - first;
    tally->widths |= first->width;
    (first->is_shared ? count_passes : count_sectors)(first, end, tally);
  }
  access_count = 0;
}
