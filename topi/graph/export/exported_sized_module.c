/* Works out the sizes, and launches the kernels. */

#include "${prefix}_module.h"

$host_code
$arena
parallel_for_t gf_parallel_for;
$declarations

static entry_t *const all_kernels[] = {$kernels};
static const void *const all_weights[] = {$weights};

struct ${prefix}_workspace {
    gf_call call;
    gf_arena arena;
    int64_t count;
};

${prefix}_workspace *${prefix}_create(void) { return (${prefix}_workspace *)calloc(1, sizeof(${prefix}_workspace)); }

void ${prefix}_destroy(${prefix}_workspace *workspace) {
    if (workspace) gf_arena_free(&workspace->arena);
    free(workspace);
}

static int allocate_block(gf_call *call, gf_block *block, int64_t bytes) {
    return gf_arena_allocate(&((${prefix}_workspace *)call)->arena, block, bytes);
}

static void release_block(gf_call *call, gf_block *block) { gf_arena_release(&((${prefix}_workspace *)call)->arena, block); }

static int is_interrupted(gf_call *call) { return (void)call, 0; }

/* A fault is twice the number of a step, and one more if a kernel reported it. */
static int run_steps(${prefix}_workspace *workspace, argument *values, void **arrays) {
$check    gf_arena_reset(&workspace->arena);
    workspace->call = (gf_call){values, arrays, all_kernels, all_weights, gf_parallel_for,
                                allocate_block, release_block, is_interrupted, &workspace->count, 0};
    int64_t stop = all_steps(&workspace->call);
    return 2 * (int)stop + (workspace->call.status != 0);
}

const char *${prefix}_fault(int fault) {
    switch (fault) {
${faults}    default: return NULL;
    }
}

int64_t ${prefix}_shape($shape_parameters) {
    static const int first[] = {$firsts}, is_late[] = {$lates};
    argument values[$shape_values] = {$given};
    gf_call call = {.values = values};
    int64_t count = 1;
    if (array < 0 || array >= $count || is_late[array] || all_shapes(&call)) return -1;
    for (int at = first[array]; at < first[array + 1]; at++) count = gf_bytes(count, *shape++ = values[at].integer);
    return count;
}

$entries
