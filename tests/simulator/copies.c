// Asynchronous copies into shared memory. Each is as early and as late as it may be: its destination is poisoned when
// it is issued and at each barrier, and its data lands only at the wait that covers it.
#include <stdlib.h>
#include <string.h>

#include "fibers.h"

void start_copy(void *to, u64 from, u32 size, u32 source_size, u32 site) {
  if (source_size > size) fault("a copy whose source is larger than its destination", 0);
  aligned(from, size);
  if (source_size) within_an_array(from, source_size, site);
  Copies *copies = &SELF->copies;
  if (copies->count == copies->room)
    copies->pending = realloc(copies->pending, (copies->room += 64) * sizeof *copies->pending);
  copies->pending[copies->count++] = (Copy){memset(to, POISON, size), (u8 *)from, size, source_size, copies->groups};
}

void commit_copies(void) { SELF->copies.groups++; }

void publish_copies(void) { SELF->copies.are_unpublished = 0; }

void poison_copies(const Copies *copies) {
  for (u32 at = 0; at < copies->count; at++) memset(copies->pending[at].to, POISON, copies->pending[at].size);
}

void wait_for_copies(u32 groups_left) {
  Copies *copies = &SELF->copies;
  u32 landed = 0;
  for (; landed < copies->count && copies->pending[landed].group + groups_left < copies->groups; landed++) {
    const Copy *copy = copies->pending + landed;
    memset(copy->to, 0, copy->size);
    if (copy->source_size) memcpy(copy->to, copy->from, copy->source_size);
  }
  copies->count -= landed;
  copies->are_unpublished |= landed;
  for (u32 at = 0; at < copies->count; at++) copies->pending[at] = copies->pending[at + landed];
  poison_copies(copies);  // Again, in case an earlier one has just landed there.
}
