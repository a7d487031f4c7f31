/* Drafted tokens on their way through a step: into a run as proposals, and back as accepted or not.
 *
 * The KV of a rejected proposal is simply written again. A recurrent state has no such way back, so the run
 * also keeps the state from before its proposals. If one is rejected the sequence goes on from there, and its
 * next run repeats the accepted ones as further rows. */
#include "coordinator/schedule/state.h"

/* The position before which the sequence's proposals must end. */
static int64_t furthest_end(const struct scheduler *scheduler, const struct sequence *sequence)
{
    const struct cache *cache = &scheduler->cache;
    const struct block_tables *tables = &sequence->placement.tables;
    int64_t end = MIN(sequence->request.max_length - 1, cache_reach(cache, tables));
    if (!cache_has_states(cache))
        return end;
    if (scheduler->plan.states.items[scheduler->plan.states.count - 1].snapshot >= 0 ||
        page_pool_available(cache->states.pool) <= seats_reserved(scheduler))
        return 0;
    /* Only a run that starts at a page boundary leaves the prefix cache a snapshot of the output. */
    return MIN(end, ROUND_UP((int64_t)sequence_length(sequence), KV_PAGE_TOKENS));
}

/* Adds the mask for the draw after the draft's token `index`. `*mask` is that of the draw before, and becomes
 * this one. False if that token should not be proposed. */
static bool plan_mask_after(struct plan *plan, struct sequence *sequence, int32_t index,
                            const uint32_t **mask, enum plan_mask *planned)
{
    const struct sequence_draft *draft = &sequence->draft;
    if (*mask && !mask_allows(*mask, draft->tokens[index]))
        return false;
    struct sequence_masks *masks = sequence->request.steering == STEER_MASKS
                                       ? draft->look_ahead(sequence, index)
                                       : &sequence->request.masks;
    if (!masks)
        return false;
    int32_t position = sequence_length(sequence) + index + 1;
    bool changes = (masks->changed && masks != &sequence->request.masks) || position == masks->early_length;
    *mask = sequence_masks_at(masks, position);
    *planned = !*mask ? PLAN_NO_MASK : changes ? PLAN_NEW_MASK : PLAN_SAME_MASK;
    if (*planned == PLAN_NEW_MASK)
        plan_add_mask(plan, *mask, masks->words);
    return true;
}

void proposals_plan(struct scheduler *scheduler, struct sequence *sequence, struct plan_run *run,
                    int32_t most)
{
    struct plan *plan = &scheduler->plan;
    struct block_tables *tables = &sequence->placement.tables;
    int32_t length = sequence_length(sequence);
    const uint32_t *mask = sequence_masks_at(&sequence->request.masks, length);
    most = (int32_t)MIN(most, furthest_end(scheduler, sequence) - length);
    for (enum plan_mask planned;
         run->proposals < most && plan_mask_after(plan, sequence, run->proposals, &mask, &planned);) {
        int32_t token = sequence->draft.tokens[run->proposals++];
        ARRAY_PUSH(&plan->proposals, (struct plan_proposal){token, planned});
        ARRAY_PUSH(&scheduler_step(scheduler, scheduler->planned)->draws,
                   (struct step_draw){sequence, token});
    }
    if (run->proposals == 0)
        return;

    CHECK(cache_cover(&scheduler->cache, tables, length + run->proposals));
    if (cache_has_states(&scheduler->cache)) {
        struct plan_state *slots = &plan->states.items[plan->states.count - 1];
        slots->snapshot = state_cache_take_fallback(&scheduler->cache.states, &tables->state);
        slots->snapshot_rows = run->row_count;
    }
    run->row_count += run->proposals;
    run->draws += run->proposals;
    sequence->progress.verifies_from = length;
    scheduler->speculation.counts.runs++;
    scheduler->speculation.counts.tokens += (uint64_t)run->proposals;
}

void proposals_check(struct scheduler *scheduler, struct step_draw *draw, int32_t token)
{
    struct sequence *sequence = draw->sequence;
    struct sequence_progress *progress = &sequence->progress;
    int32_t position = sequence_token_count(sequence);
    bool was_last = draw->proposal == NO_PROPOSAL;
    if (!was_last && token == draw->proposal) {
        scheduler->speculation.counts.accepted[position - progress->verifies_from]++;
        return;
    }
    if (!was_last)
        progress->planned =
            MIN(progress->planned, cache_has_states(&scheduler->cache) ? progress->verifies_from : position);
    state_cache_settle(&scheduler->cache.states, &sequence->placement.tables.state, was_last);
    progress->verifies_from = 0;
    for (; draw->proposal != NO_PROPOSAL; draw++) {
        draw[1].sequence = NULL;
        progress->tokens_in_flight--;
    }
}

void proposal_counts_add(struct proposal_counts *total, const struct proposal_counts *more)
{
    total->runs += more->runs;
    total->tokens += more->tokens;
    for (size_t i = 0; i < COUNT_OF(total->accepted); i++)
        total->accepted[i] += more->accepted[i];
}

uint64_t proposal_counts_accepted(const struct proposal_counts *counts)
{
    uint64_t accepted = 0;
    for (size_t i = 0; i < COUNT_OF(counts->accepted); i++)
        accepted += counts->accepted[i];
    return accepted;
}
