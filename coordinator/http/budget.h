/* The memory budget of all requests: their bodies, what their handlers hold, and unsent replies. This module
 * also returns the memory that they have freed to the system. Event loop only. */
#pragma once

#include <event2/event.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

#include "base/error.h"

#define BUDGET_IS_SPENT \
    "the server holds too many bytes of other requests; try again, or raise --max-buffered-bytes"

/* The memory that one handler holds. An empty account has `budget` set and is otherwise zeros. */
struct budget_account {
    struct budget *budget;
    int64_t held;
    /* Called to reclaim memory; it must close the account. An account without this callback is never
     * reclaimed. */
    void (*on_no_memory)(void *context, const struct error *reason);
    void *context;
    LIST_ENTRY(budget_account) open; /* in the budget's list while `held` is above 0 */
};

struct budget {
    int64_t limit;
    int64_t used;
    int64_t freed; /* since memory was last returned to the system */
    LIST_HEAD(, budget_account) accounts;
    struct event *overdrawn;
    struct event *trim;
};

/* The default limit: what the machine can spare, and at least `least`. */
int64_t budget_usual_limit(int64_t least);

void budget_init(struct budget *budget, struct event_base *loop, int64_t limit);
void budget_free(struct budget *budget);

/* This and the next count bytes that belong to no account. */
void budget_take(struct budget *budget, size_t bytes);
void budget_give_back(struct budget *budget, size_t bytes);

/* Returns false, with the error set, if the bytes do not fit. */
bool budget_reserve(struct budget_account *account, size_t bytes, struct error *error);
/* Always succeeds. If the budget is then exceeded, the event loop closes the largest accounts until the rest
 * fit. */
void budget_grow(struct budget_account *account, size_t bytes);
void budget_close(struct budget_account *account);
