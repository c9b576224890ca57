// Each thread starts with a contiguous range of tasks, and steals from the others' when it runs
// out: from the front too, since a task prefetches the next one's weights. A loop ends when its
// tasks are done, so it never waits for a thread that took none, and a descheduled thread holds up
// only the task that it is running.
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum {
    LINE_BYTES = 64,
    HUGE_PAGE_BYTES = 2 << 20,
    SPIN_NS = 100000,  // spans the Python between two ops, but not the gap between two steps
    TURN_NS = 300000,  // well under the shortest time slice that Linux gives
};

// A counter that threads can wait on.
typedef struct {
    _Alignas(2 * LINE_BYTES) _Atomic int64_t value;
    _Atomic int sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} Counter;

typedef struct {
    _Alignas(2 * LINE_BYTES) _Atomic uint64_t range;  // unclaimed tasks: stop << 32 | start
    Pool *pool;
    pthread_t thread;
} Worker;

struct Pool {
    Counter loops_started, loops_finished;
    _Alignas(2 * LINE_BYTES) _Atomic int64_t unfinished_tasks;
    Task *task;
    const void *job;
    char *memory;
    size_t capacity, shared_bytes, thread_bytes;
    pthread_mutex_t owner;
    _Atomic bool closing;
    _Atomic int threads;
    Worker workers[];
};

static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void counter_init(Counter *counter) {
    pthread_mutex_init(&counter->mutex, NULL);
    pthread_cond_init(&counter->changed, NULL);
}

static void advance(Counter *counter) {
    counter->value++;
    if (!counter->sleepers) return;
    pthread_mutex_lock(&counter->mutex);
    int sleepers = atomic_exchange(&counter->sleepers, 0);  // so that they are woken only once
    pthread_mutex_unlock(&counter->mutex);
    if (sleepers) pthread_cond_broadcast(&counter->changed);
}

static void await_change(Counter *counter, int64_t seen) {
    if (counter->value != seen) return;
    for (int64_t deadline = now_ns() + SPIN_NS; now_ns() < deadline;)
        for (int i = 0; i < 32; i++) {
            if (counter->value != seen) return;
            relax();
        }
    pthread_mutex_lock(&counter->mutex);
    for (counter->sleepers++; counter->value == seen; counter->sleepers++)
        pthread_cond_wait(&counter->changed, &counter->mutex);
    pthread_mutex_unlock(&counter->mutex);
}

// The index of a task that the caller must run, or -1 if none is left.
static int64_t claim(Worker *worker) {
    uint64_t range = worker->range;
    for (;;) {
        uint32_t start = (uint32_t)range, stop = range >> 32;
        if (start == stop) return -1;
        if (atomic_compare_exchange_weak(&worker->range, &range, range + 1)) return start;
    }
}

static void *scratch_of(const Pool *pool, int thread) {
    return pool->memory + pool->shared_bytes + thread * pool->thread_bytes;
}

// The job is read only after a claim, since the loop cannot end while a claimed task is unfinished.
static void work(Pool *pool, int self) {
    int64_t done = 0;
    for (int i = 0, threads = pool->threads; i < threads; i++) {
        Worker *worker = &pool->workers[(self + i) % threads];
        for (int64_t index; (index = claim(worker)) >= 0; done++)
            pool->task(pool->job, index, scratch_of(pool, self));
    }
    if (done && atomic_fetch_sub(&pool->unfinished_tasks, done) == done)
        advance(&pool->loops_finished);
}

// A thread that is preempted inside a task stalls the loop for another process's whole time slice.
// So it offers its core between loops, where the others can go on without it.
static void *serve(void *argument) {
    Worker *worker = argument;
    Pool *pool = worker->pool;
    for (int64_t seen = 0, turn_end = 0;;) {
        if (now_ns() > turn_end) {
            sched_yield();
            turn_end = now_ns() + TURN_NS;
        }
        await_change(&pool->loops_started, seen);
        seen = pool->loops_started.value;
        if (pool->closing) return NULL;
        work(pool, (int)(worker - pool->workers));
    }
}

void pool_for(Pool *pool, int64_t count, Task *task, const void *job) {
    int threads = pool->threads;
    if (count <= 1 || threads == 1) {
        for (int64_t index = 0; index < count; index++) task(job, index, scratch_of(pool, 0));
        return;
    }
    int64_t finished = pool->loops_finished.value;
    pool->task = task;
    pool->job = job;
    atomic_store_explicit(&pool->unfinished_tasks, count, memory_order_relaxed);
    for (int i = 0; i < threads; i++) {
        uint64_t start = count * i / threads, stop = count * (i + 1) / threads;
        atomic_store_explicit(&pool->workers[i].range, stop << 32 | start, memory_order_release);
    }
    advance(&pool->loops_started);
    work(pool, 0);
    await_change(&pool->loops_finished, finished);
}

void *pool_reserve(Pool *pool, size_t shared_bytes, size_t thread_bytes) {
    pool->shared_bytes = round_up(shared_bytes, 2 * LINE_BYTES);
    pool->thread_bytes = round_up(thread_bytes, 2 * LINE_BYTES);
    size_t size = pool->shared_bytes + pool->threads * pool->thread_bytes;
    if (size >= pool->capacity) {
        size = round_up(size + 1, HUGE_PAGE_BYTES);
        free(pool->memory);
        pool->memory = aligned_alloc(HUGE_PAGE_BYTES, size);
        pool->capacity = pool->memory ? size : 0;
        if (!pool->memory) return NULL;
#ifdef MADV_HUGEPAGE
        madvise(pool->memory, size, MADV_HUGEPAGE);
#endif
    }
    for (int i = 0; thread_bytes && i < pool->threads; i++)
        memset(scratch_of(pool, i), 0, LINE_BYTES);
    return pool->memory;
}

Pool *pool_open(int threads) {
    size_t size = sizeof(Pool) + threads * sizeof(Worker);
    Pool *pool = aligned_alloc(_Alignof(Pool), size);
    if (!pool) return NULL;
    memset(pool, 0, size);
    counter_init(&pool->loops_started);
    counter_init(&pool->loops_finished);
    pthread_mutex_init(&pool->owner, NULL);

    // Only Python's threads may take signals. If the system refuses a thread, fewer do the work.
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    for (pool->threads = 1; pool->threads < threads; pool->threads++) {
        Worker *worker = &pool->workers[pool->threads];
        worker->pool = pool;
        if (pthread_create(&worker->thread, NULL, serve, worker)) break;
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return pool;
}

void pool_close(Pool *pool) {
    pool->closing = true;
    advance(&pool->loops_started);
    for (int i = 1; i < pool->threads; i++) pthread_join(pool->workers[i].thread, NULL);
    free(pool->memory);
    free(pool);
}

void pool_acquire(Pool *pool) { pthread_mutex_lock(&pool->owner); }

void pool_release(Pool *pool) { pthread_mutex_unlock(&pool->owner); }
