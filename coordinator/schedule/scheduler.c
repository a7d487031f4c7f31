#include "coordinator/schedule/scheduler.h"

#include <stdlib.h>
#include <string.h>

#include "coordinator/schedule/state.h"

struct scheduler *scheduler_create(struct scheduler_limits limits)
{
    struct scheduler *scheduler = memory_new(1, sizeof *scheduler);
    scheduler->limits = limits;
    scheduler->limits.draws = MAX(limits.draws, limits.slots);
    scheduler->speculation.cost = step_cost_create(limits.speculation.device);
    scheduler->speculation.drafter_cost = limits.speculation.drafter.cost;
    scheduler->cache = cache_create(&limits.groups, limits.pages, limits.state_slots, limits.slots,
                                    limits.context, limits.prefix_caching);
    scheduler->offloader.limits = limits.offload;
    scheduler->store = row_store_create(limits.store);
    scheduler->adapters = adapter_slots_create(limits.adapter_slots);
    scheduler->steps = memory_new(2 * (size_t)limits.steps_in_flight, sizeof *scheduler->steps);
    TAILQ_INIT(&scheduler->running);
    for (int32_t slot = limits.slots - 1; slot >= 0; slot--)
        ARRAY_PUSH(&scheduler->free_slots, slot);
    return scheduler;
}

void scheduler_destroy(struct scheduler *scheduler)
{
    CHECK(scheduler->sequence_count == 0);
    for (int32_t i = 0; i < 2 * scheduler->limits.steps_in_flight; i++)
        free(scheduler->steps[i].draws.items);
    free(scheduler->deferred.draws.items);
    cache_destroy(&scheduler->cache);
    offloader_free(&scheduler->offloader);
    row_store_destroy(scheduler->store);
    adapter_slots_destroy(scheduler->adapters);
    plan_free(&scheduler->plan);
    waiting_free(&scheduler->waiting);
    free(scheduler->readers.items);
    free(scheduler->speculation.offers.items);
    free(scheduler->steps);
    free(scheduler->free_slots.items);
    free(scheduler->retired.items);
    free(scheduler);
}

static int32_t size_class_of(struct scheduler *scheduler, const struct sequence *sequence)
{
    if (sequence_has_run(sequence))
        return LANE_OF_RESUMERS;
    return waiting_size_class(sequence->request.prompt_length - scheduler_cached_tokens(scheduler, sequence));
}

void scheduler_add(struct scheduler *scheduler, struct sequence *sequence)
{
    CHECK(sequence->request.prompt_length > 0 && sequence_length(sequence) < sequence->request.max_length);
    CHECK(cache_pages_to_come(&scheduler->cache, &sequence->placement.tables,
                              sequence->request.max_length - 1) <= scheduler->limits.pages);
    CHECK(sequence->request.spans.count == 0 || scheduler->limits.store.cells > 0);
    sequence->placement.slot = -1;
    if (sequence->placement.arrival == 0)
        sequence->placement.arrival = ++scheduler->arrivals;
    waiting_add(&scheduler->waiting, sequence, size_class_of(scheduler, sequence));
    scheduler->sequence_count++;
}

static void forget_draws(struct step *step, const struct sequence *sequence)
{
    for (size_t i = 0; i < step->draws.count; i++)
        if (step->draws.items[i].sequence == sequence)
            step->draws.items[i].sequence = NULL;
}

void scheduler_remove(struct scheduler *scheduler, struct sequence *sequence)
{
    if (sequence->placement.slot >= 0)
        seats_evict(scheduler, sequence);
    else
        waiting_remove(&scheduler->waiting, sequence);
    if (sequence_awaits_samples(sequence) || scheduler_is_in_flight(scheduler, sequence)) {
        for (uint64_t number = scheduler->completed; number < scheduler->planned; number++)
            forget_draws(scheduler_step(scheduler, number), sequence);
        forget_draws(&scheduler->deferred, sequence);
    }
    offload_forget(scheduler, sequence);
    /* A failed admission leaves memory allocated in the tables. */
    cache_release(&scheduler->cache, &sequence->placement.tables);
    sequence->progress.tokens_in_flight = sequence->progress.scores_in_flight = 0;
    sequence->progress.verifies_from = 0;
    sequence->placement.arrival = 0;
    sequence->placement.plans_until = 0;
    if (--scheduler->sequence_count > 0)
        return;
    CHECK(page_pool_available(scheduler->cache.pool) == scheduler->limits.pages);
    scheduler->speculation.waits_until = 0; /* a lone request's steps do not depend on the one before */
}

void scheduler_continue(struct sequence *sequence, int32_t token)
{
    CHECK(sequence->progress.is_parked && sequence_length(sequence) + 1 < sequence->request.max_length);
    ARRAY_PUSH(&sequence->progress.output, token);
    sequence->progress.is_parked = false;
}

bool scheduler_is_in_flight(const struct scheduler *scheduler, const struct sequence *sequence)
{
    return sequence->placement.plans_until > scheduler->completed;
}

int32_t scheduler_cached_tokens(struct scheduler *scheduler, const struct sequence *sequence)
{
    struct cache_estimate *last = &scheduler->estimate;
    int32_t blocks = sequence_sharable_blocks(sequence);
    uint64_t fork_group = sequence->progress.output.count == 0 ? sequence->request.fork_group : 0;
    if (!fork_group || fork_group != last->fork_group || blocks != last->sharable_blocks)
        *last = (struct cache_estimate){
            fork_group, blocks, prefix_cache_count(&scheduler->cache, sequence, blocks) * KV_PAGE_TOKENS};
    return last->tokens;
}

void scheduler_forget_prefixes(struct scheduler *scheduler, uint64_t outside_salt)
{
    scheduler->cache.salt = random_at(scheduler->cache.salt, 1);
    scheduler->offloader.limits.salt = outside_salt;
    scheduler->estimate.fork_group = 0;
}

bool scheduler_holds_adapter(const struct scheduler *scheduler, uint64_t adapter)
{
    return adapter_slots_hold(scheduler->adapters, adapter);
}

bool scheduler_next_load(struct scheduler *scheduler, struct adapter_load *load)
{
    return adapter_slots_reserve(scheduler->adapters, &scheduler->waiting, load);
}

void scheduler_end_load(struct scheduler *scheduler, int32_t slot, bool succeeded)
{
    adapter_slots_end_load(scheduler->adapters, slot, succeeded);
}

/* The strongest steering among the plans in flight. With several pipeline stages it is always STEER_NOTHING,
 * since each sequence then waits for its own result and delays no other. */
static enum steering steering_in_flight(const struct scheduler *scheduler)
{
    enum steering most = STEER_NOTHING;
    for (uint64_t number = scheduler->completed; scheduler->limits.stages == 1 && number < scheduler->planned;
         number++)
        most = MAX(most, scheduler_step(scheduler, number)->steering);
    return most;
}

static struct step *begin_plan(struct scheduler *scheduler)
{
    plan_clear(&scheduler->plan);
    struct step *step = scheduler_step(scheduler, scheduler->planned);
    step->draws.count = 0;
    step->steering = STEER_NOTHING;
    step->defers_draws = step->drafts = false;
    step->timed_rows = 0;
    return step;
}

static void swap_steps(struct step *one, struct step *other)
{
    struct step kept = *one;
    *one = *other;
    *other = kept;
}

/* The second plan of a step, once all earlier steps are back and the masks are known. */
static const struct plan *plan_deferred_draws(struct scheduler *scheduler)
{
    if (scheduler->steps_begun - scheduler->steps_done > 1)
        return NULL;
    struct plan *plan = &scheduler->plan;
    struct step *step = begin_plan(scheduler);
    swap_steps(step, &scheduler->deferred);
    plan->number = scheduler->planned++;
    for (size_t i = 0; i < step->draws.count; i++) {
        struct sequence *sequence = step->draws.items[i].sequence;
        enum plan_mask mask = PLAN_NO_MASK;
        if (sequence) {
            mask = rows_plan_mask(plan, sequence, sequence_token_count(sequence));
            sequence->placement.plans_until = scheduler->planned;
        }
        ARRAY_PUSH(&plan->late_masks, mask);
    }
    return plan;
}

void scheduler_set_time(struct scheduler *scheduler, double now)
{
    scheduler->now = now;
}

const struct plan *scheduler_plan(struct scheduler *scheduler)
{
    if (scheduler->deferred.draws.count > 0)
        return plan_deferred_draws(scheduler);
    if (scheduler->completed < scheduler->planned && scheduler_step(scheduler, scheduler->completed)->drafts)
        return NULL;
    enum steering steering = steering_in_flight(scheduler);
    int32_t most_in_flight = depths_want_results(scheduler) ? 1 : scheduler->limits.steps_in_flight;
    if (steering == STEER_TOKENS || scheduler->steps_done < scheduler->steps_awaited ||
        scheduler->steps_begun - scheduler->steps_done >= (uint64_t)most_in_flight)
        return NULL;
    struct plan *plan = &scheduler->plan;
    struct step *step = begin_plan(scheduler);
    if (scheduler_has_drafter(scheduler) && drafting_plan(scheduler)) {
        plan->number = scheduler->planned++;
        return plan;
    }
    plan->defers_draws = steering == STEER_MASKS;
    bool reads_long_prompt = rows_plan(scheduler);
    scheduler->estimate.fork_group = 0;
    if (plan->runs.count == 0)
        return NULL;

    plan->defers_draws &= step->draws.count > 0;
    if (plan->defers_draws) {
        swap_steps(step, &scheduler->deferred);
        step->defers_draws = true;
    }
    depths_begin_step(scheduler, step);
    scheduler->steps_begun++;
    if (reads_long_prompt && scheduler->limits.has_slow_steps)
        scheduler->steps_awaited = scheduler->steps_begun;
    for (; scheduler->retired.count > 0; scheduler->retired.count--)
        ARRAY_PUSH(&plan->retired, scheduler->retired.items[scheduler->retired.count - 1]);
    plan->number = scheduler->planned++;
    return plan;
}

int32_t scheduler_expected_samples(const struct scheduler *scheduler, uint64_t number)
{
    return number == scheduler->completed && number < scheduler->planned
               ? (int32_t)scheduler_step(scheduler, number)->draws.count
               : -1;
}

static struct step *oldest_step(const struct scheduler *scheduler)
{
    CHECK(scheduler->completed < scheduler->planned);
    return scheduler_step(scheduler, scheduler->completed);
}

static void end_oldest_step(struct scheduler *scheduler)
{
    scheduler->steps_done += !oldest_step(scheduler)->defers_draws;
    scheduler->completed++;
}

void scheduler_preview(const struct scheduler *scheduler, const struct sample *samples,
                       void (*visit)(const struct sequence *sequence, const struct sample *sample))
{
    const struct step *step = oldest_step(scheduler);
    for (size_t i = 0; i < step->draws.count; i++)
        if (step->draws.items[i].sequence)
            visit(step->draws.items[i].sequence, &samples[i]);
}

void scheduler_complete(struct scheduler *scheduler, const struct sample *samples,
                        void (*on_token)(struct sequence *sequence, const struct sample *sample))
{
    struct step *step = oldest_step(scheduler);
    if (step->drafts) {
        drafting_complete(scheduler, step, samples);
        scheduler->completed++;
        return;
    }
    for (size_t i = 0; i < step->draws.count; i++) {
        struct sequence *sequence = step->draws.items[i].sequence;
        if (!sequence)
            continue;
        if (sequence->progress.scores_left > 0) {
            int32_t place = sequence->request.prompt_length - 1 - sequence->progress.scores_left--;
            sample_copy(&sequence->request.prompt_samples[place], &samples[i]);
            sequence->progress.scores_in_flight--;
            continue;
        }
        if (sequence->progress.verifies_from > 0)
            proposals_check(scheduler, &step->draws.items[i], samples[i].chosen.token);
        if (scheduler_has_drafter(scheduler))
            drafting_check(scheduler, sequence, samples[i].chosen.token);
        sequence->draft.count = 0;
        sequence->progress.is_parked = sequence->request.steering == STEER_TOKENS;
        if (!sequence->progress.is_parked)
            ARRAY_PUSH(&sequence->progress.output, samples[i].chosen.token);
        sequence->progress.tokens_in_flight--;
        prefix_cache_publish(&scheduler->cache, sequence);
        offload_save(scheduler, sequence);
        on_token(sequence, &samples[i]);
    }
    if (!step->defers_draws)
        depths_end_step(scheduler, step);
    end_oldest_step(scheduler);
}

void scheduler_complete_vectors(struct scheduler *scheduler, const float *vectors, int32_t width,
                                void (*on_done)(struct sequence *sequence))
{
    const struct step *step = oldest_step(scheduler);
    for (size_t i = 0; i < step->draws.count; i++) {
        struct sequence *sequence = step->draws.items[i].sequence;
        if (!sequence)
            continue;
        size_t vector = (size_t)(sequence->request.pooling->count - 1 - sequence->progress.scores_left);
        memcpy(sequence->request.pooling->vectors + vector * width, vectors + i * width,
               width * sizeof *vectors);
        if (sequence->progress.scores_left > 0) {
            sequence->progress.scores_left--;
            sequence->progress.scores_in_flight--;
        } else {
            sequence->progress.tokens_in_flight--;
            on_done(sequence);
        }
    }
    end_oldest_step(scheduler);
}

struct scheduler_counts scheduler_counts(const struct scheduler *scheduler)
{
    int32_t running = scheduler_running(scheduler);
    const struct cache *cache = &scheduler->cache;
    int32_t team = cache_groups_team(&cache->groups);
    int32_t unit = cache_groups_team_pages(&cache->groups);
    int32_t pages = cache->pages * team / unit;
    int32_t used = 0;
    for (int32_t member = 0; member < team; member++)
        used += cache->pages - page_pool_available_on(cache->pool, member);
    return (struct scheduler_counts){
        .running = running,
        .waiting = scheduler->sequence_count - running,
        .pages = pages,
        .pages_used = MIN(DIVIDE_UP(used, unit), pages),
        .has_windows = cache_frees_blocks(cache),
        .most_running = link_most_running(scheduler->limits.slots, scheduler->limits.state_slots),
        .state_slots = cache->states.slots,
        .state_snapshots = cache_has_states(cache) ? page_pool_cached(cache->states.pool) : 0,
        .preemptions = scheduler->preemptions,
        .steps = scheduler->steps_done,
        .tiles_encoded = row_store_tiles_encoded(scheduler->store),
        .proposals = scheduler->speculation.counts,
        .offload = scheduler->offloader.counts,
    };
}
