/* A running sequence's slot and pages: how it gets them, shares them with its fork group, and loses them. */
#include <string.h>

#include "coordinator/schedule/state.h"

/* An admission sends the shards all of a sequence's tokens, even those that are cached. Past this many in one
 * plan, the rest wait for the next, so that many choices of a long prompt make no huge frame and no long
 * pause. */
#define MOST_ADMITTED_TOKENS (1 << 18)

int32_t seats_free(const struct scheduler *scheduler)
{
    const struct state_cache *states = &scheduler->cache.states;
    int32_t seats = link_most_running(scheduler->limits.slots, states->slots);
    return (states->fallbacks > 0 ? MIN(seats, states->slots - states->fallbacks) : seats) -
           scheduler_running(scheduler);
}

int32_t seats_reserved(const struct scheduler *scheduler)
{
    return MIN(seats_free(scheduler), scheduler->sequence_count - scheduler_running(scheduler));
}

void seats_evict(struct scheduler *scheduler, struct sequence *sequence)
{
    cache_release(&scheduler->cache, &sequence->placement.tables);
    ARRAY_PUSH(&scheduler->free_slots, sequence->placement.slot);
    ARRAY_PUSH(&scheduler->retired, sequence->placement.slot);
    adapter_slots_leave(scheduler->adapters, sequence);
    TAILQ_REMOVE(&scheduler->running, sequence, placement.queue);
    sequence->placement.slot = -1;
    sequence->progress.planned = 0;
}

static void preempt(struct scheduler *scheduler, struct sequence *sequence)
{
    seats_evict(scheduler, sequence);
    waiting_add(&scheduler->waiting, sequence, LANE_OF_RESUMERS);
    scheduler->preemptions++;
}

bool seats_grow(struct scheduler *scheduler, struct sequence *sequence)
{
    int32_t rows = cache_frees_blocks(&scheduler->cache) ? 1 : scheduler->limits.rows;
    int32_t end = MIN(sequence->progress.planned + rows, sequence_length(sequence));
    while (!cache_cover(&scheduler->cache, &sequence->placement.tables, end)) {
        struct sequence *last = TAILQ_LAST(&scheduler->running, sequence_list);
        preempt(scheduler, last);
        if (last == sequence)
            return false;
    }
    return true;
}

/* How many leading tokens of `sequence`, up to `most`, already have their KV in `relative` before this
 * step. */
static int32_t computed_in_common(const struct sequence *relative, const struct sequence *sequence,
                                  int32_t most)
{
    return sequence_common_tokens(
        relative, sequence,
        MIN(most, MIN(relative->progress.computed_before_last_run, sequence_token_count(relative))));
}

/* An incomplete block cannot be shared. So it is copied from the running sequence of the same fork group that
 * has computed most of it. */
static void copy_last_block(struct scheduler *scheduler, struct sequence *sequence)
{
    struct block_tables *tables = &sequence->placement.tables;
    int32_t most = MIN(sequence_first_draw(sequence), sequence->progress.planned + KV_PAGE_TOKENS);
    const struct sequence *source = NULL;
    for (const struct sequence *relative = TAILQ_FIRST(&scheduler->running);
         relative && sequence->progress.planned < most; relative = TAILQ_NEXT(relative, placement.queue)) {
        if (relative->request.fork_group != sequence->request.fork_group ||
            !cache_holds_entry(&scheduler->cache, &relative->placement.tables, block_tables_length(tables)))
            continue;
        int32_t common = computed_in_common(relative, sequence, most);
        if (common > sequence->progress.planned) {
            sequence->progress.planned = common;
            source = relative;
        }
    }
    if (source)
        cache_append_copy(&scheduler->cache, tables, &source->placement.tables, &scheduler->plan);
}

static void plan_admission(struct plan *plan, const struct sequence *sequence)
{
    int32_t count = sequence_token_count(sequence);
    int32_t listed_count = sequence->request.listed ? sequence->request.sampling.logprobs : 0;
    ARRAY_PUSH(&plan->admissions,
               (struct plan_admission){.sampling = sequence->request.sampling,
                                       .slot = sequence->placement.slot,
                                       .token_count = count,
                                       .prompt_length = sequence->request.prompt_length,
                                       .prompt_logprobs = sequence->request.prompt_logprobs,
                                       .bias_count = sequence->request.bias_count,
                                       .listed_count = listed_count,
                                       .adapter = sequence->placement.adapter_slot});
    ARRAY_RESERVE(&plan->tokens, plan->tokens.count + (size_t)count);
    sequence_copy_tokens(sequence, (struct range){0, count}, plan->tokens.items + plan->tokens.count);
    plan->tokens.count += (size_t)count;
    for (int32_t i = 0; i < sequence->request.bias_count; i++)
        ARRAY_PUSH(&plan->biases, sequence->request.biases[i]);
    for (int32_t i = 0; i < listed_count; i++)
        ARRAY_PUSH(&plan->listed, sequence->request.listed[i]);
}

/* Preempts one parked sequence to make room for `newcomer`. A parked beam waits for its siblings, so it must
 * not keep them out. Nothing is preempted once the plan has copies, which may read a parked sequence's
 * block. */
static bool unseat_parked(struct scheduler *scheduler, const struct sequence *newcomer)
{
    struct sequence *last =
        scheduler->plan.copies.count == 0 ? TAILQ_LAST(&scheduler->running, sequence_list) : NULL;
    for (; last && !sequence_precedes(last, newcomer);
         last = TAILQ_PREV(last, sequence_list, placement.queue)) {
        if (last->progress.is_parked) {
            preempt(scheduler, last);
            return true;
        }
    }
    return false;
}

bool seats_admit(struct scheduler *scheduler, struct sequence *sequence, int64_t promised)
{
    /* An admission sends all of a sequence's tokens, so a preempted one waits for its samples in flight. */
    if (sequence_awaits_samples(sequence) || scheduler->plan.tokens.count >= MOST_ADMITTED_TOKENS)
        return false;
    int64_t pages =
        cache_pages_to_come(&scheduler->cache, &sequence->placement.tables, sequence_length(sequence)) +
        promised;
    offload_restore(scheduler, sequence, pages);
    while (seats_free(scheduler) == 0 ||
           !prefix_cache_claim(&scheduler->cache, sequence, sequence_sharable_blocks(sequence), pages))
        if (!unseat_parked(scheduler, sequence))
            return false;
    sequence->placement.slot = scheduler->free_slots.items[--scheduler->free_slots.count];
    adapter_slots_enter(scheduler->adapters, sequence);
    offload_forget(scheduler, sequence);
    sequence->placement.plans_until = 0;
    sequence->placement.depth = 0;
    sequence->drafting = (struct sequence_drafting){0};
    sequence->placement.admitted_tokens = sequence_token_count(sequence);
    sequence->progress.computed_before_last_run = 0;
    sequence->placement.mask_sent = NULL;
    sequence->progress.planned = block_tables_length(&sequence->placement.tables) * KV_PAGE_TOKENS;
    if (!sequence->progress.was_admitted && scheduler->limits.prefix_caching)
        sequence->progress.cached_tokens = sequence->progress.planned;
    if (!sequence->progress.was_admitted)
        sequence->progress.admitted_at = scheduler->now;
    sequence->progress.was_admitted = true;
    /* A snapshot exists only at a page boundary. */
    if (sequence->request.fork_group && !cache_has_states(&scheduler->cache))
        copy_last_block(scheduler, sequence);
    plan_admission(&scheduler->plan, sequence);

    waiting_remove(&scheduler->waiting, sequence);
    sequence_list_insert(&scheduler->running, sequence, NULL);
    uint64_t preemptions = scheduler->preemptions;
    CHECK(seats_grow(scheduler, sequence) && scheduler->preemptions == preemptions);
    return true;
}

bool scheduler_follow(struct scheduler *scheduler, struct sequence *sequence, const struct sequence *leader)
{
    CHECK(sequence->progress.is_parked && leader->progress.is_parked &&
          sequence->request.prompt == leader->request.prompt &&
          sequence->progress.output.count == leader->progress.output.count);
    if (sequence->placement.slot < 0 || leader->placement.slot < 0)
        return false;

    int32_t kept = cache_follow(&scheduler->cache, &sequence->placement.tables, &leader->placement.tables,
                                leader->progress.planned);
    size_t same = (size_t)MAX(kept * KV_PAGE_TOKENS - leader->request.prompt_length, 0);
    if (same < leader->progress.output.count)
        memcpy(sequence->progress.output.items + same, leader->progress.output.items + same,
               (leader->progress.output.count - same) * sizeof(int32_t));
    sequence->progress.computed_before_last_run = 0;
    return true;
}
