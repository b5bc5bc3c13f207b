/* Calls the module once, and prints the start of each output.
 *
 *     ./example                      on made-up inputs
 *     ./example INPUT... [OUTPUT...] on files of raw row-major elements, one for each input and then each output
 *
 * If the module has sizes as arguments, words such as n=8 may come first.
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
    const char *name, *dtype;
    enum kind kind;
    size_t item_bytes;
    int is_late, rank; /* the shape of a late one depends on data */
    int64_t *shape, *strides;
    const char *samples;
    char *data;
} arrays[ARRAYS] = {
$table
};

static struct size { const char *name; int64_t value; } sizes[] = {${sizes}{NULL, 0}};

static size_t count_of(const struct array *array) {
    size_t count = 1;
    for (int axis = 0; axis < array->rank; axis++) count *= (size_t)array->shape[axis];
    return count;
}

static void print_type(FILE *stream, const struct array *array) {
    fprintf(stream, "%s[", array->dtype);
    for (int axis = 0; axis < array->rank; axis++) fprintf(stream, "%s%lld", axis ? ", " : "", (long long)array->shape[axis]);
    fprintf(stream, "]");
}

/* Whether `word` is one such as n=8. */
static int sets_size(const char *word) {
    for (struct size *size = sizes; size->name; size++) {
        size_t length = strlen(size->name);
        char *end;
        if (strncmp(word, size->name, length) || word[length] != '=') continue;
        size->value = strtoll(word + length + 1, &end, 10);
        return !*end && end > word + length + 1;
    }
    return 0;
}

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
    size_t offset = array->strides ? 0 : index;
    for (int axis = array->rank - 1; array->strides && axis >= 0; axis--) {
        offset += index % array->shape[axis] * array->strides[axis];
        index /= array->shape[axis];
    }
    return array->data + offset * array->item_bytes;
}

static void make_up(struct array *array) {
    for (size_t at = 0; at < count_of(array); at++)
        memcpy(element(array, at), array->samples + at % SAMPLES * array->item_bytes, array->item_bytes);
}

static void read_from(struct array *array, const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file) fail(path, "it cannot be opened");
    size_t at = 0;
    while (at < count_of(array) && fread(element(array, at), array->item_bytes, 1, file) == 1) at++;
    if (at < count_of(array) || fgetc(file) != EOF) {
        fprintf(stderr, "%s: the input %s is ", path, array->name);
        print_type(stderr, array);
        fprintf(stderr, ", which takes %zu bytes\n", count_of(array) * array->item_bytes);
        exit(2);
    }
    fclose(file);
}

static void write_to(const struct array *array, const char *path) {
    FILE *file = fopen(path, "wb");
    if (!file) fail(path, "it cannot be opened");
    for (size_t at = 0; at < count_of(array); at++) fwrite(element(array, at), array->item_bytes, 1, file);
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
    printf("%s: ", array->name);
    print_type(stdout, array);
    printf(" = [");
    for (size_t at = 0; at < count_of(array) && at < SHOWN; at++) {
        if (at) printf(", ");
        print_element(array->kind, element(array, at));
    }
    puts(count_of(array) > SHOWN ? ", ...]" : "]");
}

int main(int count, char **words) {
    while (count > 1 && sets_size(words[1])) count--, words++;
    for (int at = 0; at < ARRAYS; at++) {
        if (arrays[at].is_late) continue;
        int64_t elements = $count;
        if (elements < 0 || elements > INT64_MAX / 8) fail(arrays[at].name, "it has no shape with these sizes");
        arrays[at].data = allocate((size_t)elements * arrays[at].item_bytes);
    }
    int files = count - 1;
    if (files != 0 && files != INPUTS && files != ARRAYS) {
        fprintf(stderr, "Give no files, or one for each input, or one for each of these:\n");
        for (int at = 0; at < ARRAYS; at++) {
            fprintf(stderr, "  %s %s: ", at < INPUTS ? "input" : "output", arrays[at].name);
            print_type(stderr, &arrays[at]);
            fprintf(stderr, "\n");
        }
        return 2;
    }
    for (int at = 0; at < INPUTS; at++) {
        if (files) read_from(&arrays[at], words[1 + at]);
        else make_up(&arrays[at]);
    }

    gf_set_thread_count((int32_t)sysconf(_SC_NPROCESSORS_ONLN));
    $create
    int fault = ${prefix}_run($arguments);

    if (fault) fprintf(stderr, "%s\n", ${prefix}_fault(fault));
    for (int at = INPUTS; at < ARRAYS && !fault; at++) {
        print(&arrays[at]);
        if (files == ARRAYS) write_to(&arrays[at], words[1 + at]);
    }
    $destroy
    for (int at = 0; at < ARRAYS; at++) free(arrays[at].is_late ? NULL : arrays[at].data);
    return fault != 0;
}
