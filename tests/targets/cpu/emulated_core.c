/* Runs the launches that arrive on its input, and answers each with the buffers as the kernel left them.
 *
 * A launch is the library's path, the kernel's name, the number of threads, the buffers and the arguments.
 * A number is an int64, and a run of bytes or a list follows its length. An argument is the place of a buffer
 * and an offset into it, or -1 and a scalar's bits. */

#include "pool.c"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

typedef void kernel_function(const int64_t *arguments, __typeof__(gf_parallel_for) *parallel_for);

static int64_t read_number(void) {
    int64_t number;
    if (fread(&number, sizeof number, 1, stdin) != 1) exit(0);
    return number;
}

static char *read_bytes(int64_t *length) {
    *length = read_number();
    char *bytes = aligned_alloc(64, *length / 64 * 64 + 64);
    if (!bytes || fread(bytes, 1, *length, stdin) != (size_t)*length) exit(1);
    bytes[*length] = 0;
    return bytes;
}

static kernel_function *read_kernel(void) {
    int64_t length;
    char *path = read_bytes(&length), *name = read_bytes(&length);
    void *library = dlopen(path, RTLD_NOW);
    kernel_function *kernel = library ? dlsym(library, name) : NULL;
    if (!kernel) {
        fprintf(stderr, "%s\n", dlerror());
        exit(1);
    }
    free(path);
    free(name);
    return kernel;
}

static void launch(void) {
    kernel_function *kernel = read_kernel();
    gf_set_thread_count(read_number());
    int64_t buffer_count = read_number(), lengths[buffer_count + 1];
    char *buffers[buffer_count + 1];
    for (int64_t i = 0; i < buffer_count; i++) buffers[i] = read_bytes(&lengths[i]);
    int64_t argument_count = read_number(), arguments[argument_count + 1];
    for (int64_t i = 0; i < argument_count; i++) {
        int64_t place = read_number(), value = read_number();
        arguments[i] = place < 0 ? value : (int64_t)(buffers[place] + value);
    }
    kernel(arguments, gf_parallel_for);
    for (int64_t i = 0; i < buffer_count; i++) {
        fwrite(buffers[i], 1, lengths[i], stdout);
        free(buffers[i]);
    }
    putchar('\n');
    fflush(stdout);
}

int main(void) {
    for (;;) launch();
}
