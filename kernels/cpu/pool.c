#include "kernels/cpu/pool.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/wait.h"

#define STOP UINT32_MAX

struct worker {
    struct pool *pool;
    int32_t index;
    pthread_t thread;
};

/* A job cannot end while one of its items is held, so whoever takes an item may read the job's fields. */
struct pool {
    struct wait_word untaken; /* items, or STOP */
    struct wait_word unfinished;
    pool_work work;
    void *job;
    int32_t count;
    int32_t worker_count;
    struct worker *workers;
};

/* Runs items until none is left to take. False once the pool is stopping. */
static bool take_items(struct pool *pool, int32_t thread)
{
    uint32_t untaken = atomic_load(&pool->untaken.value);
    while (untaken != 0 && untaken != STOP) {
        if (!atomic_compare_exchange_weak(&pool->untaken.value, &untaken, untaken - 1))
            continue;
        pool->work(pool->job, pool->count - (int32_t)untaken, thread);
        if (atomic_fetch_sub(&pool->unfinished.value, 1) == 1)
            wait_wake(&pool->unfinished);
        untaken = atomic_load(&pool->untaken.value);
    }
    return untaken != STOP;
}

static void *run_worker(void *argument)
{
    const struct worker *worker = argument;
    while (take_items(worker->pool, worker->index))
        wait_for_change(&worker->pool->untaken, 0);
    return NULL;
}

struct pool *pool_create(int32_t threads, struct error *error)
{
    struct pool *pool = aligned_alloc(_Alignof(struct pool), sizeof *pool);
    CHECK(pool);
    *pool = (struct pool){.workers = memory_new((size_t)threads, sizeof *pool->workers)};
    for (; pool->worker_count < threads - 1; pool->worker_count++) {
        struct worker *worker = &pool->workers[pool->worker_count];
        *worker = (struct worker){.pool = pool, .index = pool->worker_count + 1};
        int status = pthread_create(&worker->thread, NULL, run_worker, worker);
        if (status != 0) {
            error_format(error, "cannot start thread %d of %d: %s; lower --threads", worker->index + 1,
                         threads, strerror(status));
            pool_destroy(pool);
            return NULL;
        }
    }
    return pool;
}

void pool_destroy(struct pool *pool)
{
    atomic_store(&pool->untaken.value, STOP);
    wait_wake(&pool->untaken);
    for (int32_t i = 0; i < pool->worker_count; i++)
        pthread_join(pool->workers[i].thread, NULL);
    free(pool->workers);
    free(pool);
}

void pool_run(struct pool *pool, int32_t count, pool_work work, void *job)
{
    if (count <= 1 || pool->worker_count == 0) {
        for (int32_t i = 0; i < count; i++)
            work(job, i, 0);
        return;
    }
    pool->work = work;
    pool->job = job;
    pool->count = count;
    atomic_store_explicit(&pool->unfinished.value, (uint32_t)count, memory_order_relaxed);
    atomic_store(&pool->untaken.value, (uint32_t)count);
    wait_wake(&pool->untaken);
    take_items(pool, 0);
    for (uint32_t left = atomic_load(&pool->unfinished.value); left != 0;)
        left = wait_for_change(&pool->unfinished, left);
}
