/* Drives pool.c with no Python. The argument names a scenario; a failed check ends the program with its line. */

#include "pool.c"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d failed\n", __LINE__), _exit(1)))

enum { THREADS = 7, COSTLY = 1000000, MOST = 500 };

/* Plain writes, so that the thread sanitizer sees whether the pool orders them. */
static void visit(const void *visits, int64_t begin, int64_t end) {
    CHECK(begin < end);
    for (int64_t i = begin; i < end; i++) ((int *)visits)[i]++;
}

static void check_coverage(int extent, int64_t cost, int max_threads) {
    int visits[MOST + 1] = {0};
    gf_parallel_for(visit, visits, extent, cost, max_threads);
    for (int i = 0; i <= MOST; i++) CHECK(visits[i] == (i < extent));
}

struct meeting {
    atomic_int arrived;
    int expected;
    void (*then)(void);
};

/* Ends only if as many threads as expected are inside at once. */
static void attend(const void *closure, int64_t begin, int64_t end) {
    struct meeting *meeting = (struct meeting *)closure;
    CHECK(end == begin + 1);
    meeting->arrived++;
    while (meeting->arrived < meeting->expected) sched_yield();
    if (meeting->then) meeting->then();
}

static void meet(int threads, void (*then)(void)) {
    gf_parallel_for(attend, &(struct meeting){0, threads, then}, threads, COSTLY, 0);
}

static void coverage(void) {
    for (int extent = -1; extent <= MOST; extent++) check_coverage(extent, extent % 3 ? COSTLY : 300, extent % 9);
}

static void add_length(const void *total, int64_t begin, int64_t end) {
    CHECK(0 <= begin && begin < end && end - begin < INT64_MAX);
    *(_Atomic int64_t *)total += end - begin;
}

static void overflow(void) {
    _Atomic int64_t total = 0;
    gf_parallel_for(add_length, &total, INT64_MAX, INT64_MAX, 0);
    CHECK(total == INT64_MAX);
}

static void small(void) {
    check_coverage(MOST, 1, 0);
    check_coverage(MOST, -5, 0);
    check_coverage(MOST, COSTLY, 1);
    CHECK(pool.seated == 0);
}

static void sleeping(void) {
    for (int round = 0; round < 20; round++) {
        meet(2 + round % (THREADS - 1), NULL);
        usleep(round * 100);
    }
}

static _Thread_local int last_call;
static atomic_int takers;

static void count_threads(const void *call, int64_t begin, int64_t end) {
    if (last_call != *(const int *)call) takers++;
    last_call = *(const int *)call;
    sched_yield();
}

static void limit(void) {
    for (int call = 1; call < 60; call++) {
        takers = 0;
        gf_parallel_for(count_threads, &call, 64, COSTLY, call % 2 ? 0 : 2);
        CHECK(takers <= (call % 2 ? THREADS : 2));
    }
}

static void cover_some(void) { check_coverage(100, COSTLY, 0); }
static void nested(void) { meet(THREADS, cover_some); }

static void *cover_all(void *unused) {
    coverage();
    return NULL;
}

static void concurrent(void) {
    pthread_t callers[3];
    for (int i = 0; i < 3; i++) pthread_create(&callers[i], NULL, cover_all, NULL);
    for (int i = 0; i < 3; i++) pthread_join(callers[i], NULL);
}

static void stalled(void) {
    /* Seats whose workers never turn up. */
    for (; pool.seated < THREADS; pool.seated++) semaphore_start(&seats[pool.seated].alarm);
    coverage();
}

static void check_upward(void) { CHECK(fegetround() == FE_UPWARD); }
static void check_nearest(void) { CHECK(fegetround() == FE_TONEAREST); }

static void rounding(void) {
    meet(THREADS, check_nearest);
    fesetround(FE_UPWARD);
    meet(THREADS, check_upward);
    fesetround(FE_TONEAREST);
    meet(THREADS, check_nearest);
}

static atomic_int deaf;

static void count_deaf(void) {
    sigset_t mask;
    pthread_sigmask(SIG_BLOCK, NULL, &mask);
    deaf += sigismember(&mask, SIGUSR1);
}

static void signals(void) {
    meet(THREADS, count_deaf);
    CHECK(deaf == THREADS - 1);
}

static void *cover_for_ever(void *unused) {
    for (;;) coverage();
    return NULL;
}

static void forking(void) {
    pthread_t load;
    pthread_create(&load, NULL, cover_for_ever, NULL);
    for (int round = 0; round < 20; round++) {
        pid_t child = fork();
        if (child == 0) {
            alarm(60);
            meet(THREADS, NULL);
            cover_some();
            _exit(0);
        }
        int status;
        CHECK(waitpid(child, &status, 0) == child && status == 0);
    }
}

int main(int count, char **arguments) {
#define SCENARIO(name) \
    if (strcmp(arguments[1], #name) == 0) name(), _exit(0)
    alarm(60);
    gf_set_thread_count(THREADS);
    SCENARIO(coverage);
    SCENARIO(overflow);
    SCENARIO(small);
    SCENARIO(sleeping);
    SCENARIO(limit);
    SCENARIO(nested);
    SCENARIO(concurrent);
    SCENARIO(stalled);
    SCENARIO(rounding);
    SCENARIO(signals);
    SCENARIO(forking);
    return 2;
}
