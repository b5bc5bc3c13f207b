/* The module $name, for '$target'. */
/* Exported from $origin. */

#ifndef ${prefix}_module_h
#define ${prefix}_module_h

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The scratch memory of one call at a time. It grows as calls need it. `create` gives NULL if there is no memory. */
typedef struct ${prefix}_workspace ${prefix}_workspace;
${prefix}_workspace *${prefix}_create(void);
void ${prefix}_destroy(${prefix}_workspace *workspace);

enum { $numbers };

/* Fills `shape` for the array with one of those numbers, and gives how many elements it has. It gives -1 for sizes
 * that make no sense, and for an output whose shape depends on data. */
int64_t ${prefix}_shape($shape_parameters);

/* Gives 0, or a fault, after which the outputs mean nothing: -1 if this CPU lacks instructions that the kernels
 * hold, and a positive number for a bad index, for sizes that the module does not take, or if memory ran out.
 *
$arrays
 *
 * The outputs must overlap nothing. Arrays are row-major, unless strides are given, in elements. An output whose shape
 * depends on data is set to memory in the workspace, which is good until the next call. */
int ${prefix}_run($parameters);
$resume
/* The message of a fault, in UTF-8; NULL for any other number. */
const char *${prefix}_fault(int fault);

/* How many threads a call may use, the caller included. It starts at 1, and all modules share it. */
void gf_set_thread_count(int32_t count);

#ifdef __cplusplus
}
#endif

#endif
