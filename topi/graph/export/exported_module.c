/* Launches the kernels in turn. */

#include "${prefix}_module.h"

typedef union { void *pointer; int64_t integer; double real; } argument;
typedef void parallel_for_t(void task(const void *closure, int64_t begin, int64_t end), const void *closure,
                            int64_t trips, int64_t cycles_a_trip, int32_t max_threads);
typedef void entry_t(const argument *arguments, parallel_for_t *parallel_for);

parallel_for_t gf_parallel_for;
$declarations

const char *${prefix}_fault(int fault) {
    switch (fault) {
${faults}    default: return NULL;
    }
}

int ${prefix}_run($parameters) {
    char *scratch = (char *)(((uintptr_t)arena + $slack) & ~(uintptr_t)$slack);
    int32_t status = 0;
    (void)scratch;
$body
    return status;
}
