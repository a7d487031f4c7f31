/* A running sequence's slot and pages: how it gets them, shares them with its family, and loses them. */
#include <stdlib.h>
#include <string.h>

#include "coordinator/schedule/state.h"

/* An admission sends the shards all of a sequence's tokens, even those that are cached. Past this many in one
 * plan, the rest wait for the next, so that many choices of a long prompt make no huge frame and no long
 * pause. */
#define MOST_ADMITTED_TOKENS (1 << 18)

/* The last pages go first, so that the pool gives them away first. */
static void keep_first_pages(struct scheduler *scheduler, struct sequence *sequence, size_t count)
{
    while (sequence->pages.count > count)
        page_pool_release(scheduler->pool, sequence->pages.items[--sequence->pages.count]);
}

void seats_evict(struct scheduler *scheduler, struct sequence *sequence)
{
    if (sequence->page_to_copy != NO_PAGE)
        page_pool_release(scheduler->pool, sequence->page_to_copy);
    keep_first_pages(scheduler, sequence, 0);
    free(sequence->pages.items);
    memset(&sequence->pages, 0, sizeof sequence->pages);
    ARRAY_PUSH(&scheduler->free_slots, sequence->slot);
    ARRAY_PUSH(&scheduler->retired, sequence->slot);
    adapter_slots_leave(scheduler->adapters, sequence);
    TAILQ_REMOVE(&scheduler->running, sequence, queue);
    sequence->slot = -1;
    sequence->planned = 0;
}

static void preempt(struct scheduler *scheduler, struct sequence *sequence)
{
    seats_evict(scheduler, sequence);
    waiting_add(&scheduler->waiting, sequence, LANE_OF_RESUMERS);
    scheduler->preemptions++;
}

bool seats_grow(struct scheduler *scheduler, struct sequence *sequence)
{
    int32_t end = MIN(sequence->planned + scheduler->limits.rows, sequence_length(sequence));
    while ((int32_t)sequence->pages.count < scheduler_pages_for(scheduler, end)) {
        if (page_pool_available(scheduler->pool) > 0) {
            ARRAY_PUSH(&sequence->pages, page_pool_take(scheduler->pool));
            continue;
        }
        struct sequence *last = TAILQ_LAST(&scheduler->running, sequence_list);
        preempt(scheduler, last);
        if (last == sequence)
            return false;
    }
    return true;
}

/* How many leading tokens of `sequence`, up to `most`, have keys and values in `relative` before this step.
 */
static int32_t settled_in_common(const struct sequence *relative, const struct sequence *sequence,
                                 int32_t most)
{
    return sequence_common_tokens(relative, sequence,
                                  MIN(most, MIN(relative->settled, sequence_token_count(relative))));
}

/* A page that is not full cannot be shared, so it is copied from the running relative that has most of it. */
static void copy_last_page(struct scheduler *scheduler, struct sequence *sequence)
{
    int32_t most = MIN(sequence_first_draw(sequence), sequence->planned + KV_PAGE_TOKENS);
    int32_t source = NO_PAGE;
    for (const struct sequence *relative = TAILQ_FIRST(&scheduler->running);
         relative && sequence->planned < most; relative = TAILQ_NEXT(relative, queue)) {
        int32_t common =
            relative->family == sequence->family ? settled_in_common(relative, sequence, most) : 0;
        if (common > sequence->planned) {
            sequence->planned = common;
            source = relative->pages.items[sequence->pages.count];
        }
    }
    if (source == NO_PAGE)
        return;
    int32_t target = page_pool_take(scheduler->pool);
    ARRAY_PUSH(&sequence->pages, target);
    ARRAY_PUSH(&scheduler->plan.copies, (struct page_copy){source, target});
}

static void plan_admission(struct plan *plan, const struct sequence *sequence)
{
    int32_t count = sequence_token_count(sequence);
    ARRAY_PUSH(&plan->admissions, (struct plan_admission){.sampling = sequence->sampling,
                                                          .slot = sequence->slot,
                                                          .token_count = count,
                                                          .prompt_length = sequence->prompt_length,
                                                          .prompt_logprobs = sequence->prompt_logprobs,
                                                          .bias_count = sequence->bias_count,
                                                          .adapter = sequence->adapter_slot});
    ARRAY_RESERVE(&plan->tokens, plan->tokens.count + (size_t)count);
    sequence_copy_tokens(sequence, (struct range){0, count}, plan->tokens.items + plan->tokens.count);
    plan->tokens.count += (size_t)count;
    for (int32_t i = 0; i < sequence->bias_count; i++)
        ARRAY_PUSH(&plan->biases, sequence->biases[i]);
}

/* A parked sequence waits for its siblings, so it must not keep them out. One whose page this step may copy
 * stays. */
static bool unseat_parked(struct scheduler *scheduler, const struct sequence *newcomer)
{
    struct sequence *last =
        scheduler->plan.copies.count == 0 ? TAILQ_LAST(&scheduler->running, sequence_list) : NULL;
    for (; last && !sequence_precedes(last, newcomer); last = TAILQ_PREV(last, sequence_list, queue)) {
        if (last->is_parked) {
            preempt(scheduler, last);
            return true;
        }
    }
    return false;
}

bool seats_admit(struct scheduler *scheduler, struct sequence *sequence, int32_t promised)
{
    /* A preempted sequence returns with all its tokens, so it waits for the last of them. */
    if (sequence_awaits_samples(sequence) || scheduler->plan.tokens.count >= MOST_ADMITTED_TOKENS)
        return false;
    int32_t pages = scheduler_pages_for(scheduler, sequence_length(sequence)) + promised;
    while (scheduler->free_slots.count == 0 ||
           !prefix_cache_claim(&scheduler->cache, sequence, sequence_sharable_pages(sequence), pages))
        if (!unseat_parked(scheduler, sequence))
            return false;
    sequence->slot = scheduler->free_slots.items[--scheduler->free_slots.count];
    adapter_slots_enter(scheduler->adapters, sequence);
    sequence->pages_sent = 0;
    sequence->plans_until = 0;
    sequence->settled = 0;
    sequence->mask_sent = NULL;
    sequence->page_to_copy = NO_PAGE;
    sequence->pages_published = (int32_t)sequence->pages.count;
    sequence->planned = sequence->pages_published * KV_PAGE_TOKENS;
    if (!sequence->was_admitted && scheduler->limits.prefix_caching)
        sequence->cached_tokens = sequence->planned;
    if (!sequence->was_admitted)
        sequence->admitted_at = scheduler->now;
    sequence->was_admitted = true;
    if (sequence->family)
        copy_last_page(scheduler, sequence);
    plan_admission(&scheduler->plan, sequence);

    waiting_remove(&scheduler->waiting, sequence);
    sequence_list_insert(&scheduler->running, sequence, NULL);
    uint64_t preemptions = scheduler->preemptions;
    CHECK(seats_grow(scheduler, sequence) && scheduler->preemptions == preemptions);
    return true;
}

bool scheduler_follow(struct scheduler *scheduler, struct sequence *sequence, const struct sequence *leader)
{
    CHECK(sequence->is_parked && leader->is_parked && sequence->prompt == leader->prompt &&
          sequence->output.count == leader->output.count);
    if (sequence->slot < 0 || leader->slot < 0)
        return false;

    /* Two sequences that share a page have the same tokens up to its end. */
    int32_t *pages = sequence->pages.items;
    int32_t full = leader->planned / KV_PAGE_TOKENS;
    int32_t kept = full;
    for (; kept > 0 && pages[kept - 1] != leader->pages.items[kept - 1]; kept--) {
        page_pool_release(scheduler->pool, pages[kept - 1]);
        pages[kept - 1] = leader->pages.items[kept - 1];
        page_pool_share(scheduler->pool, pages[kept - 1]);
    }
    size_t same = (size_t)MAX(kept * KV_PAGE_TOKENS - leader->prompt_length, 0);
    if (same < leader->output.count)
        memcpy(sequence->output.items + same, leader->output.items + same,
               (leader->output.count - same) * sizeof(int32_t));
    sequence->pages_sent = kept;
    sequence->pages_published = leader->pages_published;
    sequence->prefix = leader->prefix;
    sequence->settled = 0;
    if (leader->planned % KV_PAGE_TOKENS > 0) {
        sequence->page_to_copy = leader->pages.items[full];
        page_pool_share(scheduler->pool, sequence->page_to_copy);
    }
    return true;
}
