/* The module $name, for '$target'. */
/* Exported from $origin. */

#ifndef ${prefix}_module_h
#define ${prefix}_module_h

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ${PREFIX}_ARENA_BYTES ((size_t)$arena)
$counts

/* Gives 0, or a fault, after which the outputs mean nothing: -1 if this CPU lacks instructions that the kernels
 * hold, and a positive number if an index that came from data was out of bounds.
 *
$arrays
 *
 * `arena` is scratch memory of ${PREFIX}_ARENA_BYTES, at any address. Calls that run at once each need their own.
 * The outputs and the arena must overlap nothing. Arrays are row-major, unless strides are given, in elements. */
int ${prefix}_run($parameters);

/* The message of a fault, in UTF-8; NULL for any other number. */
const char *${prefix}_fault(int fault);

/* How many threads a call may use, the caller included. It starts at 1, and all modules share it. */
void gf_set_thread_count(int32_t count);

#ifdef __cplusplus
}
#endif

#endif
