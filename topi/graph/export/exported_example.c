/* Calls the module once, and prints the start of each output.
 *
 *     ./example                      on made-up inputs
 *     ./example INPUT... [OUTPUT...] on files of raw row-major elements, one for each input and then each output
 */

#include "${prefix}_module.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { INPUTS = $inputs, ARRAYS = $arrays, SHOWN = 6, SAMPLES = $samples };
enum kind { BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };

static struct array {
    const char *name, *type;
    enum kind kind;
    size_t item_bytes, count, bytes;
    int rank;
    const int64_t *shape, *strides;
    const char *samples;
    char *data;
} arrays[ARRAYS] = {
$table
};

static void fail(const char *subject, const char *problem) {
    fprintf(stderr, "%s: %s\n", subject, problem);
    exit(2);
}

static void *allocate(size_t bytes) {
    void *memory = malloc(bytes ? bytes : 1);
    if (!memory) fail("malloc", "out of memory");
    return memory;
}

/* `index` counts in row-major order. */
static char *element(const struct array *array, size_t index) {
    size_t offset = 0;
    for (int axis = array->rank - 1; axis >= 0; axis--) {
        offset += index % array->shape[axis] * array->strides[axis];
        index /= array->shape[axis];
    }
    return array->data + offset * array->item_bytes;
}

static void make_up(struct array *array) {
    for (size_t at = 0; at < array->count; at++)
        memcpy(element(array, at), array->samples + at % SAMPLES * array->item_bytes, array->item_bytes);
}

static void read_from(struct array *array, const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file) fail(path, "it cannot be opened");
    size_t at = 0;
    while (at < array->count && fread(element(array, at), array->item_bytes, 1, file) == 1) at++;
    if (at < array->count || fgetc(file) != EOF) {
        fprintf(stderr, "%s: the input %s is %s, which takes %zu bytes\n", path, array->name, array->type,
                array->count * array->item_bytes);
        exit(2);
    }
    fclose(file);
}

static void write_to(const struct array *array, const char *path) {
    FILE *file = fopen(path, "wb");
    if (!file) fail(path, "it cannot be opened");
    for (size_t at = 0; at < array->count; at++) fwrite(element(array, at), array->item_bytes, 1, file);
    if (ferror(file) || fclose(file) != 0) fail(path, "it cannot be written");
}

static double widened(uint16_t bits, int fraction_bits) {
    int most = (1 << (15 - fraction_bits)) - 1, exponent = bits >> fraction_bits & most;
    int fraction = bits & ((1 << fraction_bits) - 1), scale = -(most / 2) - fraction_bits;
    double size = exponent == most ? (fraction ? NAN : INFINITY)
                  : exponent       ? ldexp(fraction + (1 << fraction_bits), exponent + scale)
                                   : ldexp(fraction, 1 + scale);
    return bits >> 15 ? -size : size;
}

static void print_element(enum kind kind, const void *at) {
    switch (kind) {
    case INT8: printf("%d", *(const int8_t *)at); break;
    case INT16: printf("%d", *(const int16_t *)at); break;
    case INT32: printf("%lld", (long long)*(const int32_t *)at); break;
    case INT64: printf("%lld", (long long)*(const int64_t *)at); break;
    case BOOL:
    case UINT8: printf("%d", *(const uint8_t *)at); break;
    case UINT16: printf("%d", *(const uint16_t *)at); break;
    case UINT32: printf("%llu", (unsigned long long)*(const uint32_t *)at); break;
    case UINT64: printf("%llu", (unsigned long long)*(const uint64_t *)at); break;
    case FLOAT16: printf("%g", widened(*(const uint16_t *)at, 10)); break;
    case BFLOAT16: printf("%g", widened(*(const uint16_t *)at, 7)); break;
    case FLOAT32: printf("%.9g", *(const float *)at); break;
    case FLOAT64: printf("%.17g", *(const double *)at); break;
    }
}

static void print(const struct array *array) {
    printf("%s: %s = [", array->name, array->type);
    for (size_t at = 0; at < array->count && at < SHOWN; at++) {
        if (at) printf(", ");
        print_element(array->kind, element(array, at));
    }
    puts(array->count > SHOWN ? ", ...]" : "]");
}

int main(int count, char **words) {
    int files = count - 1;
    if (files != 0 && files != INPUTS && files != ARRAYS) {
        fprintf(stderr, "Give no files, or one for each input, or one for each of these:\n");
        for (int at = 0; at < ARRAYS; at++)
            fprintf(stderr, "  %s %s: %s\n", at < INPUTS ? "input" : "output", arrays[at].name, arrays[at].type);
        return 2;
    }
    for (int at = 0; at < ARRAYS; at++) arrays[at].data = allocate(arrays[at].bytes);
    for (int at = 0; at < INPUTS; at++) {
        if (files) read_from(&arrays[at], words[1 + at]);
        else make_up(&arrays[at]);
    }

    gf_set_thread_count((int32_t)sysconf(_SC_NPROCESSORS_ONLN));
    void *arena = allocate(${PREFIX}_ARENA_BYTES);
    int fault = ${prefix}_run($arguments);
    free(arena);

    if (fault) fprintf(stderr, "%s\n", ${prefix}_fault(fault));
    for (int at = INPUTS; at < ARRAYS && !fault; at++) {
        print(&arrays[at]);
        if (files == ARRAYS) write_to(&arrays[at], words[1 + at]);
    }
    for (int at = 0; at < ARRAYS; at++) free(arrays[at].data);
    return fault != 0;
}
