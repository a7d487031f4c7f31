/* Threads that live as long as the back end and share each operation's items. The caller works too, and waits
 * only for items that were taken, so a thread that has lost its core between items delays nobody. */
#pragma once

#include <stdint.h>

#include "base/error.h"

struct pool;

/* `thread` is below the pool's size, and no two running items have the same one. */
typedef void (*pool_work)(void *job, int32_t item, int32_t thread);

/* `threads` counts the caller. */
struct pool *pool_create(int32_t threads, struct error *error);
void pool_destroy(struct pool *pool);

/* Runs items 0 to `count` - 1, started in that order, and returns when all are done. */
void pool_run(struct pool *pool, int32_t count, pool_work work, void *job);
