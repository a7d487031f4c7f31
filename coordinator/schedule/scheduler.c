#include "coordinator/schedule/scheduler.h"

#include <stdlib.h>
#include <string.h>

#include "common/numbers.h"
#include "coordinator/schedule/page_pool.h"

TAILQ_HEAD(queue, sequence);

struct step {
    ARRAY(struct sequence *) draws; /* NULL where the sequence has been removed since */
};

struct scheduler {
    struct scheduler_limits limits;
    struct page_pool *pool;
    struct queue running; /* both oldest first; all that run arrived before all that wait */
    struct queue waiting;
    int32_t sequence_count;
    ARRAY(int32_t) free_slots;
    ARRAY(int32_t) retired; /* since the last plan */
    struct plan plan;
    int32_t rows_left;    /* in the plan being made */
    int32_t decodes_left; /* likewise */
    struct step *steps;   /* [steps_in_flight] by plan number */
    uint64_t planned;
    uint64_t completed;
    uint64_t preemptions;
};

struct scheduler *scheduler_create(struct scheduler_limits limits)
{
    struct scheduler *scheduler = memory_new(1, sizeof *scheduler);
    scheduler->limits = limits;
    scheduler->pool = page_pool_create(limits.pages);
    scheduler->steps = memory_new((size_t)limits.steps_in_flight, sizeof *scheduler->steps);
    TAILQ_INIT(&scheduler->running);
    TAILQ_INIT(&scheduler->waiting);
    for (int32_t slot = limits.slots - 1; slot >= 0; slot--)
        ARRAY_PUSH(&scheduler->free_slots, slot);
    return scheduler;
}

void scheduler_destroy(struct scheduler *scheduler)
{
    CHECK(scheduler->sequence_count == 0);
    for (int32_t i = 0; i < scheduler->limits.steps_in_flight; i++)
        free(scheduler->steps[i].draws.items);
    page_pool_destroy(scheduler->pool);
    plan_free(&scheduler->plan);
    free(scheduler->steps);
    free(scheduler->free_slots.items);
    free(scheduler->retired.items);
    free(scheduler);
}

static struct step *step_of(const struct scheduler *scheduler, uint64_t number)
{
    return &scheduler->steps[number % (uint64_t)scheduler->limits.steps_in_flight];
}

static int32_t pages_for(int32_t tokens)
{
    return DIVIDE_UP(tokens, KV_PAGE_TOKENS);
}

/* Its tokens, counting those that only the shards know so far. */
static int32_t length_of(const struct sequence *sequence)
{
    return (int32_t)sequence->tokens.count + sequence->pending;
}

static const int32_t *tokens_of_page(const struct sequence *sequence, size_t page)
{
    return sequence->tokens.items + page * KV_PAGE_TOKENS;
}

/* A page is published as soon as it is planned: whoever finds it runs in the same step or a later one. */
static void publish_pages(struct scheduler *scheduler, struct sequence *sequence)
{
    int32_t full = MIN(sequence->planned, (int32_t)sequence->tokens.count) / KV_PAGE_TOKENS;
    for (; scheduler->limits.prefix_caching && sequence->pages_published < full; sequence->pages_published++)
        page_pool_publish(scheduler->pool, sequence->pages.items[sequence->pages_published],
                          &sequence->prefix, tokens_of_page(sequence, (size_t)sequence->pages_published));
}

/* Takes a running sequence's slot and pages away. Its last pages go first, so that they are evicted first. */
static void evict(struct scheduler *scheduler, struct sequence *sequence)
{
    while (sequence->pages.count > 0)
        page_pool_release(scheduler->pool, sequence->pages.items[--sequence->pages.count]);
    ARRAY_PUSH(&scheduler->free_slots, sequence->slot);
    ARRAY_PUSH(&scheduler->retired, sequence->slot);
    TAILQ_REMOVE(&scheduler->running, sequence, queue);
    sequence->slot = -1;
    sequence->planned = 0;
}

void scheduler_add(struct scheduler *scheduler, struct sequence *sequence)
{
    CHECK(sequence->tokens.count > 0 && length_of(sequence) < sequence->max_length);
    CHECK(pages_for(sequence->max_length - 1) <= scheduler->limits.pages);
    sequence->slot = -1;
    TAILQ_INSERT_TAIL(&scheduler->waiting, sequence, queue);
    scheduler->sequence_count++;
}

void scheduler_remove(struct scheduler *scheduler, struct sequence *sequence)
{
    if (sequence->slot >= 0)
        evict(scheduler, sequence);
    else
        TAILQ_REMOVE(&scheduler->waiting, sequence, queue);
    for (uint64_t number = scheduler->completed; sequence->pending > 0 && number < scheduler->planned;
         number++) {
        struct step *step = step_of(scheduler, number);
        for (size_t i = 0; i < step->draws.count; i++)
            if (step->draws.items[i] == sequence)
                step->draws.items[i] = NULL;
    }
    free(sequence->pages.items);
    memset(&sequence->pages, 0, sizeof sequence->pages);
    sequence->pending = 0;
    sequence->plans_until = 0;
    if (--scheduler->sequence_count == 0)
        CHECK(page_pool_available(scheduler->pool) == scheduler->limits.pages);
}

bool scheduler_is_in_flight(const struct scheduler *scheduler, const struct sequence *sequence)
{
    return sequence->plans_until > scheduler->completed;
}

int32_t scheduler_cached_tokens(const struct scheduler *scheduler, const struct sequence *sequence)
{
    uint64_t prefix = page_pool_root(sequence->cache_salt);
    size_t pages = 0;
    while (pages < (sequence->tokens.count - 1) / KV_PAGE_TOKENS &&
           page_pool_find(scheduler->pool, &prefix, tokens_of_page(sequence, pages)) != NO_PAGE)
        pages++;
    return (int32_t)pages * KV_PAGE_TOKENS;
}

/* Preempts from the newest sequence back until `sequence` has pages up to `end`. False if it had to go
 * itself. */
static bool grow(struct scheduler *scheduler, struct sequence *sequence, int32_t end)
{
    while ((int32_t)sequence->pages.count < pages_for(end)) {
        if (page_pool_available(scheduler->pool) > 0) {
            ARRAY_PUSH(&sequence->pages, page_pool_take(scheduler->pool));
            continue;
        }
        struct sequence *newest = TAILQ_LAST(&scheduler->running, queue);
        evict(scheduler, newest);
        TAILQ_INSERT_HEAD(&scheduler->waiting, newest, queue);
        scheduler->preemptions++;
        if (newest == sequence)
            return false;
    }
    return true;
}

/* Adds the sequence's next rows to the plan, if it has any. False if it was preempted instead. */
static bool advance(struct scheduler *scheduler, struct sequence *sequence)
{
    int32_t length = length_of(sequence);
    int32_t end = MIN(length, sequence->planned + scheduler->rows_left);
    bool decodes = sequence->plans_until > 0 && sequence->planned == length - 1;
    if (length == sequence->max_length || (scheduler->limits.stages > 1 && sequence->pending > 0) ||
        (decodes && scheduler->decodes_left == 0))
        return true;
    if (!grow(scheduler, sequence, end))
        return false;

    struct plan *plan = &scheduler->plan;
    int32_t new_pages = (int32_t)sequence->pages.count - sequence->pages_sent;
    ARRAY_PUSH(&plan->runs, (struct plan_run){sequence->slot, sequence->planned, end - sequence->planned,
                                              new_pages, end == length,
                                              sequence->pending > 0 ? PLAN_LAST_SAMPLED
                                                                    : sequence->tokens.items[end - 1]});
    while (new_pages-- > 0)
        ARRAY_PUSH(&plan->pages, sequence->pages.items[sequence->pages_sent++]);
    if (end == length) {
        ARRAY_PUSH(&step_of(scheduler, scheduler->planned)->draws, sequence);
        sequence->pending++;
    }
    scheduler->rows_left -= end - sequence->planned;
    scheduler->decodes_left -= decodes;
    sequence->planned = end;
    sequence->plans_until = scheduler->planned + 1;
    publish_pages(scheduler, sequence);
    return true;
}

/* Finds the sequence's cached pages, and holds them if the pool has room for all the rest of its tokens too.
 */
static bool claim_prefix(struct scheduler *scheduler, struct sequence *sequence)
{
    struct page_pool *pool = scheduler->pool;
    int32_t length = length_of(sequence);
    int32_t needed = pages_for(length);
    sequence->prefix = page_pool_root(sequence->cache_salt);
    /* The last token is always computed, for its logits. */
    while (scheduler->limits.prefix_caching &&
           (int32_t)sequence->pages.count < (length - 1) / KV_PAGE_TOKENS) {
        int32_t page =
            page_pool_find(pool, &sequence->prefix, tokens_of_page(sequence, sequence->pages.count));
        if (page == NO_PAGE)
            break;
        ARRAY_PUSH(&sequence->pages, page);
        needed -= page_pool_holders(pool, page) > 0;
    }
    if (needed > page_pool_available(pool)) {
        sequence->pages.count = 0;
        return false;
    }
    for (size_t i = 0; i < sequence->pages.count; i++)
        page_pool_share(pool, sequence->pages.items[i]);
    return true;
}

static bool admit(struct scheduler *scheduler, struct sequence *sequence)
{
    /* A preempted sequence returns with all its tokens, so it waits for the last of them. */
    if (scheduler->free_slots.count == 0 || sequence->pending > 0 || !claim_prefix(scheduler, sequence))
        return false;
    TAILQ_REMOVE(&scheduler->waiting, sequence, queue);
    TAILQ_INSERT_TAIL(&scheduler->running, sequence, queue);
    sequence->slot = scheduler->free_slots.items[--scheduler->free_slots.count];
    sequence->pages_sent = 0;
    sequence->plans_until = 0;
    sequence->pages_published = (int32_t)sequence->pages.count;
    sequence->planned = sequence->pages_published * KV_PAGE_TOKENS;
    if (!sequence->was_admitted)
        sequence->cached_tokens = sequence->planned;
    sequence->was_admitted = true;

    struct plan *plan = &scheduler->plan;
    ARRAY_PUSH(&plan->admissions,
               (struct plan_admission){sequence->sampling, sequence->slot, (int32_t)sequence->tokens.count});
    for (size_t i = 0; i < sequence->tokens.count; i++)
        ARRAY_PUSH(&plan->tokens, sequence->tokens.items[i]);
    return advance(scheduler, sequence);
}

const struct plan *scheduler_plan(struct scheduler *scheduler)
{
    if (scheduler->planned - scheduler->completed == (uint64_t)scheduler->limits.steps_in_flight)
        return NULL;
    struct plan *plan = &scheduler->plan;
    plan_clear(plan);
    step_of(scheduler, scheduler->planned)->draws.count = 0;
    scheduler->rows_left = scheduler->limits.rows;
    int32_t running = scheduler->limits.slots - (int32_t)scheduler->free_slots.count;
    scheduler->decodes_left = DIVIDE_UP(running, scheduler->limits.stages);

    uint64_t preemptions = scheduler->preemptions;
    struct sequence *sequence = TAILQ_FIRST(&scheduler->running);
    while (sequence && scheduler->rows_left > 0 && advance(scheduler, sequence))
        sequence = TAILQ_NEXT(sequence, queue);
    while (scheduler->rows_left > 0 && scheduler->preemptions == preemptions &&
           !TAILQ_EMPTY(&scheduler->waiting) && admit(scheduler, TAILQ_FIRST(&scheduler->waiting)))
        continue;
    if (plan->runs.count == 0)
        return NULL;

    for (; scheduler->retired.count > 0; scheduler->retired.count--)
        ARRAY_PUSH(&plan->retired, scheduler->retired.items[scheduler->retired.count - 1]);
    plan->number = scheduler->planned++;
    return plan;
}

int32_t scheduler_expected_samples(const struct scheduler *scheduler, uint64_t number)
{
    return number == scheduler->completed && number < scheduler->planned
               ? (int32_t)step_of(scheduler, number)->draws.count
               : -1;
}

void scheduler_complete(struct scheduler *scheduler, const struct sample *samples,
                        void (*on_token)(struct sequence *sequence, const struct sample *sample))
{
    CHECK(scheduler->completed < scheduler->planned);
    const struct step *step = step_of(scheduler, scheduler->completed);
    for (size_t i = 0; i < step->draws.count; i++) {
        struct sequence *sequence = step->draws.items[i];
        if (!sequence)
            continue;
        ARRAY_PUSH(&sequence->tokens, samples[i].chosen.token);
        sequence->pending--;
        publish_pages(scheduler, sequence);
        on_token(sequence, &samples[i]);
    }
    scheduler->completed++;
}

struct scheduler_counts scheduler_counts(const struct scheduler *scheduler)
{
    int32_t running = scheduler->limits.slots - (int32_t)scheduler->free_slots.count;
    return (struct scheduler_counts){
        .running = running,
        .waiting = scheduler->sequence_count - running,
        .pages = scheduler->limits.pages,
        .pages_used = scheduler->limits.pages - page_pool_available(scheduler->pool),
        .preemptions = scheduler->preemptions,
        .steps = scheduler->completed,
    };
}
