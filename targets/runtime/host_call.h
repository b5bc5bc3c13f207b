/* What a module's host function is called with. Saved modules hold code that was compiled against this, so a field
 * may only be added, at the end. */

#ifndef gf_host_call_h
#define gf_host_call_h

#include <stdint.h>

typedef union { void *pointer; int64_t integer; double real; } argument;
typedef void parallel_for_t(void task(const void *closure, int64_t begin, int64_t end), const void *closure,
                            int64_t trips, int64_t cycles_a_trip, int32_t max_threads);
typedef void entry_t(const argument *arguments, parallel_for_t *parallel_for);

/* The memory of one array. It is all zeros while it has none. */
typedef struct { char *data; int64_t bytes; } gf_block;

typedef struct gf_call gf_call;
struct gf_call {
    argument *values; /* of the variables: the caller sets those that it knows, and the steps set the rest */
    void **arrays;    /* the inputs, then the outputs; it sets those whose size depends on data */
    entry_t *const *kernels;
    const void *const *weights;
    parallel_for_t *parallel_for;
    int (*allocate)(gf_call *call, gf_block *block, int64_t bytes); /* keeps what the block holds; gives 0 if it cannot */
    void (*release)(gf_call *call, gf_block *block);
    int (*is_interrupted)(gf_call *call);
    int64_t *count; /* shared by all calls */
    int32_t status; /* what a kernel has reported */
};

/* It gives 0, or the number of the step at which it stopped, counted from 1. */
typedef int64_t gf_host_function(gf_call *call);

#endif
