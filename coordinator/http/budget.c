#include "coordinator/http/budget.h"

#include <malloc.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/numbers.h"

#define USUAL_LIMIT (2 * GIB)
/* Growing buffers take up to twice what they hold, reading a body takes more, and shards may share the
 * host. */
#define USUAL_SHARE_OF_MEMORY 4
/* A request that holds no more than this is never ended for memory, and is admitted while any budget is
 * left. */
#define SMALL_BYTES ((int64_t)(64 * KIB))
/* Larger requests leave this fraction of the budget to the small ones, and to output that is still to
 * come. */
#define HEADROOM_DIVISOR 8
/* A request that is alone may hold this much, so that a budget chosen for small bodies allows an ordinary
 * reply. */
#define ALONE_BYTES ((int64_t)(4 * MIB))
#define TRIM_AFTER_BYTES ((int64_t)(8 * MIB))
#define TRIM_DELAY_SECONDS 0.25

#define ASK_FOR_LESS "ask for fewer choices, inputs, tokens or logprobs, or raise --max-buffered-bytes"

int64_t budget_usual_limit(int64_t least)
{
    uint64_t memory = machine_memory_available();
    uint64_t addresses = machine_address_space_available();
    return MAX((int64_t)MIN(MIN(memory, addresses) / USUAL_SHARE_OF_MEMORY, USUAL_LIMIT), least);
}

static bool may_hold_alone(const struct budget_account *account, int64_t bytes)
{
    const struct budget_account *first = LIST_FIRST(&account->budget->accounts);
    return bytes <= ALONE_BYTES && (!first || (first == account && !LIST_NEXT(first, open)));
}

static bool may_be_closed(const struct budget_account *account)
{
    return account->on_no_memory && account->held > SMALL_BYTES && !may_hold_alone(account, account->held);
}

static void close_largest_accounts(evutil_socket_t unused, short events, void *argument)
{
    (void)unused, (void)events;
    struct budget *budget = argument;
    while (budget->used > budget->limit) {
        struct budget_account *largest = NULL;
        struct budget_account *account;
        LIST_FOREACH(account, &budget->accounts, open)
        if (may_be_closed(account) && (!largest || account->held > largest->held))
            largest = account;
        if (!largest)
            return;
        struct error reason;
        error_format(
            &reason,
            "all requests together passed the %s that they may hold, and this one held most, with %s; "
            "try again, " ASK_FOR_LESS,
            size_text((uint64_t)budget->limit).text, size_text((uint64_t)largest->held).text);
        largest->on_no_memory(largest->context, &reason);
    }
}

/* By itself, glibc returns only the top of a heap to the system, which one small block can prevent. */
static void trim_heaps(evutil_socket_t unused, short events, void *argument)
{
    (void)unused, (void)events;
    ((struct budget *)argument)->freed = 0;
    malloc_trim(0);
}

void budget_init(struct budget *budget, struct event_base *loop, int64_t limit)
{
    *budget = (struct budget){.limit = limit,
                              .overdrawn = evtimer_new(loop, close_largest_accounts, budget),
                              .trim = evtimer_new(loop, trim_heaps, budget)};
    CHECK(budget->overdrawn && budget->trim);
}

void budget_free(struct budget *budget)
{
    event_free(budget->overdrawn);
    event_free(budget->trim);
    budget->overdrawn = budget->trim = NULL;
}

void budget_take(struct budget *budget, size_t bytes)
{
    budget->used += (int64_t)bytes;
}

void budget_give_back(struct budget *budget, size_t bytes)
{
    budget->used -= (int64_t)bytes;
    budget->freed += (int64_t)bytes;
    if (budget->freed >= TRIM_AFTER_BYTES && budget->trim && !evtimer_pending(budget->trim, NULL)) {
        struct timeval delay = clock_timeval(TRIM_DELAY_SECONDS);
        CHECK(evtimer_add(budget->trim, &delay) == 0);
    }
}

static void add_to(struct budget_account *account, size_t bytes)
{
    if (account->held == 0 && bytes > 0)
        LIST_INSERT_HEAD(&account->budget->accounts, account, open);
    account->held += (int64_t)bytes;
    budget_take(account->budget, bytes);
}

bool budget_reserve(struct budget_account *account, size_t bytes, struct error *error)
{
    const struct budget *budget = account->budget;
    int64_t wanted = (int64_t)bytes;
    int64_t most = budget->limit - budget->limit / HEADROOM_DIVISOR;
    bool is_modest = wanted <= SMALL_BYTES || may_hold_alone(account, wanted);
    if (!is_modest && wanted > MAX(most, ALONE_BYTES))
        return FAIL(error,
                    "the request and its reply need about %s of memory, and one may have %s; " ASK_FOR_LESS,
                    size_text(bytes).text, size_text((uint64_t)MAX(most, ALONE_BYTES)).text);
    if (is_modest ? budget->used > budget->limit : budget->used + wanted > most)
        return FAIL(error, BUDGET_IS_SPENT);
    add_to(account, bytes);
    return true;
}

void budget_grow(struct budget_account *account, size_t bytes)
{
    struct budget *budget = account->budget;
    add_to(account, bytes);
    if (budget->used > budget->limit && may_be_closed(account))
        event_active(budget->overdrawn, EV_TIMEOUT, 0);
}

void budget_close(struct budget_account *account)
{
    if (account->held > 0)
        LIST_REMOVE(account, open);
    budget_give_back(account->budget, (size_t)account->held);
    *account = (struct budget_account){.budget = account->budget};
}
