/* The thread pool of CPU kernels: C11 and pthreads, with no Python in it.
 *
 * One caller at a time owns the pool. It cuts its range into chunks, deals them out as one contiguous share
 * for each thread, and announces the job. A thread takes chunks from the front of its own share and then from
 * the back of the others'. Workers do not sign in or out: the call ends when the chunks are done, whoever did
 * them, and a worker may read the job only while it holds a chunk. */

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

/* Semaphores, not condition variables: a worker that is descheduled must hold no lock that the caller needs. */
#ifdef __APPLE__
#include <dispatch/dispatch.h>
typedef dispatch_semaphore_t semaphore;
static void semaphore_start(semaphore *s) { *s = dispatch_semaphore_create(0); }
static void semaphore_raise(semaphore *s) { dispatch_semaphore_signal(*s); }
static void semaphore_await(semaphore *s) { dispatch_semaphore_wait(*s, DISPATCH_TIME_FOREVER); }
#else
#include <semaphore.h>
typedef sem_t semaphore;
static void semaphore_start(semaphore *s) { sem_init(s, 0, 0); }
static void semaphore_raise(semaphore *s) { sem_post(s); }
static void semaphore_await(semaphore *s) {
    while (sem_wait(s) != 0) continue; /* A signal came. */
}
#endif

enum {
    MAX_THREADS = 1024,
    CHUNKS_PER_THREAD = 16,
    /* The least work, in cycles, that is worth a chunk, a spinning worker, and waking a worker. */
    CHUNK_CYCLES = 6000,
    AWAKE_CYCLES = 6000,
    ASLEEP_CYCLES = 60000,
    /* Long enough to bridge the Python between two kernels. */
    SPIN_NANOSECONDS = 200000,
    /* Past this, whoever is awaited may be waiting for this very core. */
    YIELD_NANOSECONDS = 20000,
    /* Each thread wakes this many, so that the caller does not pay for a large machine's every worker. */
    FAN_OUT = 4,
    STACK_BYTES = 8 << 20,
    /* The most that a kernel's buffers may take, with room for its spills and for a signal. */
    TASK_STACK_BYTES = (2 << 20) + (256 << 10),
};

typedef void (*gf_task)(const void *closure, int64_t begin, int64_t end);

/* Seat 0 is the caller's. 128 bytes apart, because processors fetch cache lines in pairs. */
static struct seat {
    /* The job's number (32 bits), the first chunk left (16) and one past the last (16). */
    _Alignas(128) _Atomic uint64_t share;
    _Alignas(128) atomic_bool asleep;
    semaphore alarm;
} seats[MAX_THREADS];

static _Alignas(128) struct {
    gf_task task;
    const void *closure;
    int64_t chunk_size;
    int64_t longer_chunks; /* The first so many have one iteration more. */
    fenv_t floating_point;
} job;

/* The job's number (32 bits) and its threads (32). */
static struct { _Alignas(128) _Atomic uint64_t value; } announcement;
static struct { _Alignas(128) _Atomic uint32_t value; } unfinished;

static _Alignas(128) struct {
    atomic_bool taken;
    _Atomic int32_t thread_count;
    _Atomic int64_t last_call;
    /* These two belong to whoever has taken the pool. */
    uint32_t job_number;
    uint32_t seated;
} pool = {.thread_count = 1};

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static void relax(void) {
#if defined(__x86_64__) || defined(__i386__)
    __asm__ volatile("pause");
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static void wake(struct seat *seat) {
    if (atomic_load(&seat->asleep) && atomic_exchange(&seat->asleep, false)) semaphore_raise(&seat->alarm);
}

static void wake_followers(uint32_t self, uint32_t threads) {
    for (uint32_t other = self * FAN_OUT + 1; other <= (self + 1) * FAN_OUT && other < threads; other++)
        wake(&seats[other]);
}

/* Spins and then sleeps until `ready`. Whoever makes that true must then `wake` the seat. */
static void wait_until(bool (*ready)(uint32_t self, uint64_t seen), uint32_t self, uint64_t seen) {
    if (ready(self, seen)) return;
    for (int64_t start = now(), waited = 0; waited < SPIN_NANOSECONDS; waited = now() - start) {
        for (int turn = 0; turn < 32; turn++) {
            if (ready(self, seen)) return;
            relax();
        }
        if (waited > YIELD_NANOSECONDS) sched_yield();
    }
    struct seat *seat = &seats[self];
    while (!ready(self, seen)) {
        atomic_store(&seat->asleep, true);
        /* If a waker has already cleared the flag, its signal is on the way and has to be consumed. */
        if (!ready(self, seen) || !atomic_exchange(&seat->asleep, false)) semaphore_await(&seat->alarm);
    }
}

static bool is_called(uint32_t self, uint64_t seen) {
    uint64_t latest = atomic_load(&announcement.value);
    return latest != seen && self < (uint32_t)latest;
}

static bool is_finished(uint32_t self, uint64_t seen) {
    (void)self, (void)seen;
    return atomic_load(&unfinished.value) == 0;
}

/* A chunk of that job from the seat's share, or -1. */
static int32_t claim(struct seat *seat, uint32_t job_number, bool from_front) {
    uint64_t share = atomic_load(&seat->share);
    for (;;) {
        uint16_t first = (uint16_t)(share >> 16), end = (uint16_t)share;
        if (share >> 32 != job_number || first == end) return -1;
        if (atomic_compare_exchange_weak(&seat->share, &share, from_front ? share + (1 << 16) : share - 1))
            return from_front ? first : end - 1;
    }
}

static void work(uint32_t self, uint64_t announced) {
    uint32_t job_number = (uint32_t)(announced >> 32), threads = (uint32_t)announced;
    bool has_mode = self == 0;
    wake_followers(self, threads);
    for (uint32_t step = 0; step < threads; step++) {
        struct seat *seat = &seats[(self + step) % threads];
        uint32_t done = 0;
        for (int32_t chunk; (chunk = claim(seat, job_number, step == 0)) >= 0; done++) {
            /* Rounding and denormals must not depend on which thread gets a chunk. */
            if (!has_mode) fesetenv(&job.floating_point);
            has_mode = true;
            int64_t begin = chunk * job.chunk_size + least(chunk, job.longer_chunks);
            job.task(job.closure, begin, begin + job.chunk_size + (chunk < job.longer_chunks));
        }
        if (done && atomic_fetch_sub(&unfinished.value, done) == done) {
            wake(&seats[0]);
            return;
        }
    }
}

static void *serve(void *seat) {
    uint32_t self = (uint32_t)((struct seat *)seat - seats);
    for (uint64_t seen = 0;;) {
        wait_until(is_called, self, seen);
        seen = atomic_load(&announcement.value);
        if (self < (uint32_t)seen) work(self, seen);
    }
    return NULL;
}

static bool start_worker(struct seat *seat) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) != 0) return false;
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    /* The worker inherits this mask, which leaves signals to the program's own threads. Faults stay open, so
     * that a crash handler still reports them. */
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV), sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGILL), sigdelset(&blocked, SIGFPE);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    pthread_t thread;
    bool started = pthread_create(&thread, &attributes, serve, seat) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return started;
}

/* Gives the number of threads there are for the job: fewer than wanted, if the system refuses more. */
static uint32_t fill_seats(uint32_t wanted) {
    for (; pool.seated < wanted; pool.seated++) {
        struct seat *seat = &seats[pool.seated];
        atomic_store(&seat->share, 0);
        atomic_store(&seat->asleep, false);
        semaphore_start(&seat->alarm);
        if (pool.seated > 0 && !start_worker(seat)) return pool.seated;
    }
    return wanted;
}

/* Only the forking thread lives on in a child, and another may have been in the middle of a job. */
static void forget_workers(void) {
    pool.seated = 0;
    atomic_store(&announcement.value, 0);
    atomic_store(&pool.last_call, 0);
    atomic_store(&pool.taken, false);
}

static void share_out(gf_task task, const void *closure, int64_t extent, int64_t cycles, uint32_t threads) {
    int64_t each = least(CHUNKS_PER_THREAD, cycles / threads / CHUNK_CYCLES);
    uint64_t chunks = (uint64_t)least(extent, (each > 1 ? each : 1) * threads);
    job.task = task;
    job.closure = closure;
    job.chunk_size = extent / (int64_t)chunks;
    job.longer_chunks = extent % (int64_t)chunks;
    fegetenv(&job.floating_point);
    atomic_store(&unfinished.value, (uint32_t)chunks);

    uint64_t number = (uint64_t)++pool.job_number << 32;
    for (uint32_t seat = 0; seat < threads; seat++) {
        uint64_t first = seat * chunks / threads, end = (seat + 1) * chunks / threads;
        atomic_store_explicit(&seats[seat].share, number | first << 16 | end, memory_order_release);
    }
    atomic_store(&announcement.value, number | threads);
    work(0, number | threads);
    wait_until(is_finished, 0, 0);
}

/* Sets how many threads a call may use, the caller included. Until then it is 1. */
void gf_set_thread_count(int32_t count) {
    atomic_store(&pool.thread_count, count < 1 ? 1 : (int32_t)least(count, MAX_THREADS));
}

static void run(gf_task task, const void *closure, int64_t extent, int64_t cost, int32_t max_threads) {
    int64_t cycles;
    if (__builtin_mul_overflow(extent, cost > 1 ? cost : 1, &cycles)) cycles = INT64_MAX;
    int64_t threads = least(atomic_load(&pool.thread_count), least(extent, cycles / AWAKE_CYCLES));
    if (max_threads > 0) threads = least(threads, max_threads);
    if (threads < 2) {
        task(closure, 0, extent);
        return;
    }

    /* Soon after another call the workers are spinning, or else a run of calls will repay waking them. */
    if (now() - atomic_load(&pool.last_call) > SPIN_NANOSECONDS) threads = least(threads, cycles / ASLEEP_CYCLES);
    if (threads < 2 || atomic_exchange(&pool.taken, true)) {
        task(closure, 0, extent);
    } else {
        share_out(task, closure, extent, cycles, fill_seats((uint32_t)threads));
        atomic_store(&pool.taken, false);
    }
    atomic_store_explicit(&pool.last_call, now(), memory_order_relaxed);
}

/* A task keeps its buffers on the stack, and the caller's may be small. Such a thread gets a spare one. */
static _Thread_local struct {
    bool is_measured, is_on_spare;
    uintptr_t low, high; /* Both 0 if they are unknown. */
    char *spare;
} stack;
static pthread_key_t spare_key; /* Frees it when the thread ends. */
static bool has_spare_key;

static void measure_stack(void) {
    stack.is_measured = true;
#ifdef __linux__
    pthread_attr_t attributes;
    void *low;
    size_t bytes;
    if (pthread_getattr_np(pthread_self(), &attributes) != 0) return;
    if (pthread_attr_getstack(&attributes, &low, &bytes) == 0) {
        stack.low = (uintptr_t)low;
        stack.high = stack.low + bytes;
    }
    pthread_attr_destroy(&attributes);
#endif
}

static bool has_spare_stack(void) {
    if (stack.spare == NULL && has_spare_key && (stack.spare = malloc(TASK_STACK_BYTES)) != NULL)
        pthread_setspecific(spare_key, stack.spare);
    return stack.spare != NULL;
}

/* function(argument), with the stack pointer at `top`. C cannot say that, and musl has no makecontext. */
#if defined(__x86_64__)
#define CALL_ON_STACK "push %rbp\n mov %rsp, %rbp\n mov %rdx, %rsp\n call *%rsi\n leave\n ret\n"
#elif defined(__aarch64__)
#define CALL_ON_STACK \
    "stp x29, x30, [sp, #-16]!\n mov x29, sp\n mov sp, x2\n blr x1\n mov sp, x29\n ldp x29, x30, [sp], #16\n ret\n"
#endif
#ifdef CALL_ON_STACK
__attribute__((visibility("hidden"))) void call_on_stack(void *argument, void function(void *), char *top)
    __asm__("gf_call_on_stack");
__asm__(".text\n .p2align 4\n .globl gf_call_on_stack\n gf_call_on_stack:\n" CALL_ON_STACK);
#else
static void call_on_stack(void *argument, void function(void *), char *top) { (void)top, function(argument); }
#endif

struct call {
    gf_task task;
    const void *closure;
    int64_t extent, cost;
    int32_t max_threads;
};

static void run_on_spare_stack(void *argument) {
    const struct call *call = argument;
    stack.is_on_spare = true;
    run(call->task, call->closure, call->extent, call->cost, call->max_threads);
    stack.is_on_spare = false;
}

/* Calls `task` on ranges that together cover 0 to `extent` once, and returns when all are done. `cost` is
 * about the cycles of one iteration. `max_threads` lowers the thread count for this call, unless it is 0. */
void gf_parallel_for(gf_task task, const void *closure, int64_t extent, int64_t cost, int32_t max_threads) {
    if (extent <= 0) return;
    if (!stack.is_measured) measure_stack();
    uintptr_t here = (uintptr_t)__builtin_frame_address(0);
    bool has_room = here > stack.low + TASK_STACK_BYTES && here < stack.high;
    if (has_room || stack.is_on_spare || !has_spare_stack()) {
        run(task, closure, extent, cost, max_threads);
    } else {
        struct call call = {task, closure, extent, cost, max_threads};
        call_on_stack(&call, run_on_spare_stack, stack.spare + TASK_STACK_BYTES);
    }
}

__attribute__((constructor)) static void start(void) {
    pthread_atfork(NULL, NULL, forget_workers);
    has_spare_key = pthread_key_create(&spare_key, free) == 0;
}
