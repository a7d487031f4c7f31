/* Threads that live as long as the back end and share each operation's tasks. The caller works too, and waits
 * only for tasks that were taken, so a thread that has lost its core between tasks delays nobody. */
#pragma once

#include <stdint.h>

#include "base/error.h"

struct pool;

/* `thread` is below the pool's size, and no two running tasks have the same one. */
typedef void (*pool_task)(void *job, int32_t task, int32_t thread);

/* `threads` counts the caller. */
struct pool *pool_create(int32_t threads, struct error *error);
void pool_destroy(struct pool *pool);

/* Runs tasks 0 to `count` - 1, started in that order, and returns when all are done. */
void pool_run(struct pool *pool, int32_t count, pool_task task, void *job);
