/* The one budget of memory for all requests: their bodies, what their handlers hold, and unsent replies. It
 * also sees to it that memory which they have freed goes back to the system. Loop thread only. */
#pragma once

#include <event2/event.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

#include "base/error.h"

#define BUDGET_IS_SPENT \
    "the server holds too many bytes of other requests; try again, or raise --max-buffered-bytes"

/* What one handler holds. With `budget` set and zeros otherwise, it is empty. */
struct budget_account {
    struct budget *budget;
    int64_t held;
    /* Must close the account. While it is NULL, the account is never asked to. */
    void (*on_no_memory)(void *context, const struct error *reason);
    void *context;
    LIST_ENTRY(budget_account) open; /* while `held` is above 0 */
};

struct budget {
    int64_t limit;
    int64_t used;
    int64_t freed; /* since memory last went back to the system */
    LIST_HEAD(, budget_account) accounts;
    struct event *overdrawn;
    struct event *trim;
};

/* The limit of a server that was given none: what the machine can spare, and at least `least`. */
int64_t budget_usual_limit(int64_t least);

void budget_init(struct budget *budget, struct event_base *loop, int64_t limit);
void budget_free(struct budget *budget);

/* For bytes that belong to no account. */
void budget_take(struct budget *budget, size_t bytes);
void budget_give_back(struct budget *budget, size_t bytes);

/* False, with the reason, if they do not fit. */
bool budget_reserve(struct budget_account *account, size_t bytes, struct error *error);
/* If they do not fit, the loop has the largest accounts closed until the rest do. */
void budget_grow(struct budget_account *account, size_t bytes);
void budget_close(struct budget_account *account);
