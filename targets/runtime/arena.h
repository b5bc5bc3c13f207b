/* Memory for arrays whose sizes are known only as a call goes on. It is kept between calls, and a warm one asks the
 * system for none. host_call.h must come first. */

#ifndef gf_arena_h
#define gf_arena_h

#include <stdlib.h>
#include <string.h>

enum { GF_ALIGNMENT = 64, GF_MOST_CHUNKS = 64, GF_SMALLEST_CHUNK = 4096 };

/* All zeros is an empty one. */
typedef struct gf_arena {
    struct { void *allocation; gf_block whole; } chunk[GF_MOST_CHUNKS];
    int64_t chunks, bytes, in_use, peak;
    gf_block *gap; /* the free ranges, by address */
    int64_t gaps, blocks, room;
} gf_arena;

static void gf_arena_free(gf_arena *arena) {
    for (int64_t at = 0; at < arena->chunks; at++) free(arena->chunk[at].allocation);
    free(arena->gap);
    memset(arena, 0, sizeof *arena);
}

static void gf_add_gap(gf_arena *arena, gf_block range) {
    gf_block *gap = arena->gap;
    int64_t at = 0, next;
    while (at < arena->gaps && (uintptr_t)gap[at].data < (uintptr_t)range.data) at++;
    next = at;
    if (next < arena->gaps && range.data + range.bytes == gap[next].data) range.bytes += gap[next++].bytes;
    if (at && gap[at - 1].data + gap[at - 1].bytes == range.data) at--, range = (gf_block){gap[at].data, gap[at].bytes + range.bytes};
    memmove(gap + at + 1, gap + next, (arena->gaps - next) * sizeof *gap);
    gap[at] = range, arena->gaps += at + 1 - next;
}

/* Its start is always moved up, so that two chunks never touch. */
static int gf_add_chunk(gf_arena *arena, int64_t bytes) {
    int fits = arena->chunks < GF_MOST_CHUNKS && (uint64_t)bytes <= SIZE_MAX - GF_ALIGNMENT;
    char *allocation = fits ? (char *)malloc((size_t)bytes + GF_ALIGNMENT) : NULL;
    if (!allocation) return 0;
    gf_block whole = {allocation + GF_ALIGNMENT - (uintptr_t)allocation % GF_ALIGNMENT, bytes};
    arena->chunk[arena->chunks].allocation = allocation, arena->chunk[arena->chunks++].whole = whole;
    arena->bytes += bytes;
    gf_add_gap(arena, whole);
    return 1;
}

/* Starts a call: all blocks are forgotten. Chunks are kept as they are, since their pages are already mapped. */
static void gf_arena_reset(gf_arena *arena) {
    arena->gaps = arena->blocks = arena->in_use = arena->peak = 0;
    for (int64_t at = 0; at < arena->chunks; at++) gf_add_gap(arena, arena->chunk[at].whole);
}

static void gf_arena_release(gf_arena *arena, gf_block *block) {
    if (!block->bytes) return;
    gf_add_gap(arena, *block);
    arena->blocks--, arena->in_use -= block->bytes, *block = (gf_block){NULL, 0};
}

/* The tightest gap; -1 if there is none. */
static int64_t gf_find_gap(const gf_arena *arena, int64_t bytes) {
    int64_t best = -1;
    for (int64_t at = 0; at < arena->gaps; at++)
        if (arena->gap[at].bytes >= bytes && (best < 0 || arena->gap[at].bytes < arena->gap[best].bytes)) best = at;
    return best;
}

static int gf_arena_allocate(gf_arena *arena, gf_block *block, int64_t bytes) {
    if (bytes < 0 || bytes > INT64_MAX / 8) return 0;
    if (block->bytes && bytes <= block->bytes) return 1;
    if (bytes < 2 * block->bytes) bytes = 2 * block->bytes; /* So a block that grows by rows is copied only now and then. */
    bytes = (bytes ? bytes + GF_ALIGNMENT - 1 : GF_ALIGNMENT) / GF_ALIGNMENT * GF_ALIGNMENT;
    if (arena->room <= arena->blocks + GF_MOST_CHUNKS) { /* Each block and each chunk ends one gap at most. */
        int64_t room = 2 * (arena->blocks + GF_MOST_CHUNKS);
        gf_block *gap = (gf_block *)realloc(arena->gap, (size_t)room * sizeof *gap);
        if (!gap) return 0;
        arena->gap = gap, arena->room = room;
    }
    int64_t at = gf_find_gap(arena, bytes);
    if (at < 0) {
        int64_t ample = (bytes > arena->bytes ? bytes + bytes / GF_SMALLEST_CHUNK / 4 * GF_SMALLEST_CHUNK : arena->bytes) + GF_SMALLEST_CHUNK;
        if (!gf_add_chunk(arena, ample) && !gf_add_chunk(arena, bytes)) return 0;
        at = gf_find_gap(arena, bytes);
    }
    gf_block made = {arena->gap[at].data, bytes}, *gap = arena->gap + at;
    gap->data += bytes, gap->bytes -= bytes;
    if (!gap->bytes) memmove(gap, gap + 1, (--arena->gaps - at) * sizeof *gap);
    arena->blocks++, arena->in_use += bytes;
    if (arena->in_use > arena->peak) arena->peak = arena->in_use;
    if (block->bytes) memcpy(made.data, block->data, (size_t)block->bytes);
    gf_arena_release(arena, block);
    *block = made;
    return 1;
}

#endif
