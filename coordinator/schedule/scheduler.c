#include "coordinator/schedule/scheduler.h"

#include <stdlib.h>
#include <string.h>

#include "common/numbers.h"
#include "coordinator/schedule/adapter_slots.h"
#include "coordinator/schedule/page_pool.h"
#include "coordinator/schedule/prefix_cache.h"
#include "coordinator/schedule/row_store.h"

TAILQ_HEAD(queue, sequence);

/* What a plan's result will hold. */
struct step {
    ARRAY(struct sequence *) draws; /* NULL where the sequence has been removed since */
    enum steering steering;         /* the most that any of them has */
    bool defers_draws;
};

struct scheduler {
    struct scheduler_limits limits;
    struct page_pool *pool;
    struct prefix_cache cache;
    struct adapter_slots *adapters;
    struct row_store *store;
    struct queue running; /* both in the order of `precedes` */
    struct queue waiting;
    int32_t sequence_count;
    ARRAY(int32_t) free_slots;
    ARRAY(int32_t) retired; /* since the last plan */
    struct plan plan;
    int32_t rows_left;    /* in the plan being made */
    int32_t draws_left;   /* likewise; the shards have logits for as many as there are slots */
    int32_t decodes_left; /* likewise */
    struct step *steps;   /* [2 * steps_in_flight] by plan number */
    struct step deferred; /* the draws that the next plan makes, if it is the second of a step */
    uint64_t planned;     /* plans */
    uint64_t completed;
    uint64_t steps_begun;
    uint64_t steps_done;
    uint64_t preemptions;
    uint64_t arrivals;
    double now;
};

struct scheduler *scheduler_create(struct scheduler_limits limits)
{
    struct scheduler *scheduler = memory_new(1, sizeof *scheduler);
    scheduler->limits = limits;
    scheduler->pool = page_pool_create(limits.pages);
    scheduler->cache = (struct prefix_cache){scheduler->pool, limits.pages > 0, limits.prefix_caching};
    scheduler->store = row_store_create(limits.store);
    scheduler->adapters = adapter_slots_create(limits.adapter_slots);
    scheduler->steps = memory_new(2 * (size_t)limits.steps_in_flight, sizeof *scheduler->steps);
    TAILQ_INIT(&scheduler->running);
    TAILQ_INIT(&scheduler->waiting);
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
    page_pool_destroy(scheduler->pool);
    row_store_destroy(scheduler->store);
    adapter_slots_destroy(scheduler->adapters);
    plan_free(&scheduler->plan);
    free(scheduler->steps);
    free(scheduler->free_slots.items);
    free(scheduler->retired.items);
    free(scheduler);
}

static struct step *step_of(const struct scheduler *scheduler, uint64_t number)
{
    return &scheduler->steps[number % (2 * (uint64_t)scheduler->limits.steps_in_flight)];
}

static bool runs_whole(const struct scheduler *scheduler)
{
    return scheduler->limits.pages == 0;
}

static int32_t pages_for(const struct scheduler *scheduler, int32_t tokens)
{
    return runs_whole(scheduler) ? 0 : DIVIDE_UP(tokens, KV_PAGE_TOKENS);
}

/* Its tokens, counting those that only the shards know so far. */
static int32_t length_of(const struct sequence *sequence)
{
    return (int32_t)sequence->tokens.count + sequence->pending;
}

/* The first of its vectors that no plan has yet asked for. */
static int32_t next_vector_of(const struct sequence *sequence)
{
    return sequence->pooling->count - 1 - (sequence->unscored - sequence->scores_pending);
}

/* The first row whose logits or hidden state are still wanted. */
static int32_t first_draw_of(const struct sequence *sequence)
{
    if (sequence->pooling)
        return sequence_pooling_start(sequence->pooling, next_vector_of(sequence));
    return length_of(sequence) - 1 - (sequence->unscored - sequence->scores_pending);
}

static int32_t sharable_pages(const struct sequence *sequence)
{
    return first_draw_of(sequence) / KV_PAGE_TOKENS;
}

static bool awaits_samples(const struct sequence *sequence)
{
    return sequence->pending > 0 || sequence->scores_pending > 0;
}

static bool precedes(const struct sequence *one, const struct sequence *other)
{
    return one->priority != other->priority ? one->priority < other->priority : one->arrival < other->arrival;
}

static void enqueue(struct queue *list, struct sequence *sequence)
{
    struct sequence *before = TAILQ_LAST(list, queue);
    if (before && precedes(sequence, TAILQ_FIRST(list)))
        before = NULL;
    while (before && precedes(sequence, before))
        before = TAILQ_PREV(before, queue, queue);
    if (before)
        TAILQ_INSERT_AFTER(list, before, sequence, queue);
    else
        TAILQ_INSERT_HEAD(list, sequence, queue);
}

/* Takes a running sequence's slot and pages away. Its last pages go first, so that they are evicted first. */
static void evict(struct scheduler *scheduler, struct sequence *sequence)
{
    while (sequence->pages.count > 0)
        page_pool_release(scheduler->pool, sequence->pages.items[--sequence->pages.count]);
    ARRAY_PUSH(&scheduler->free_slots, sequence->slot);
    ARRAY_PUSH(&scheduler->retired, sequence->slot);
    adapter_slots_leave(scheduler->adapters, sequence);
    TAILQ_REMOVE(&scheduler->running, sequence, queue);
    sequence->slot = -1;
    sequence->planned = 0;
}

static void preempt(struct scheduler *scheduler, struct sequence *sequence)
{
    evict(scheduler, sequence);
    enqueue(&scheduler->waiting, sequence);
    scheduler->preemptions++;
}

void scheduler_add(struct scheduler *scheduler, struct sequence *sequence)
{
    CHECK(sequence->tokens.count > 0 && length_of(sequence) < sequence->max_length);
    CHECK(pages_for(scheduler, sequence->max_length - 1) <= scheduler->limits.pages);
    CHECK(sequence->spans.count == 0 || scheduler->limits.store.cells > 0);
    sequence->slot = -1;
    if (sequence->arrival == 0)
        sequence->arrival = ++scheduler->arrivals;
    enqueue(&scheduler->waiting, sequence);
    scheduler->sequence_count++;
}

static void forget_draws(struct step *step, const struct sequence *sequence)
{
    for (size_t i = 0; i < step->draws.count; i++)
        if (step->draws.items[i] == sequence)
            step->draws.items[i] = NULL;
}

void scheduler_remove(struct scheduler *scheduler, struct sequence *sequence)
{
    if (sequence->slot >= 0)
        evict(scheduler, sequence);
    else
        TAILQ_REMOVE(&scheduler->waiting, sequence, queue);
    if (awaits_samples(sequence)) {
        for (uint64_t number = scheduler->completed; number < scheduler->planned; number++)
            forget_draws(step_of(scheduler, number), sequence);
        forget_draws(&scheduler->deferred, sequence);
    }
    free(sequence->pages.items);
    memset(&sequence->pages, 0, sizeof sequence->pages);
    sequence->pending = sequence->scores_pending = 0;
    sequence->arrival = 0;
    sequence->plans_until = 0;
    if (--scheduler->sequence_count == 0)
        CHECK(page_pool_available(scheduler->pool) == scheduler->limits.pages);
}

void scheduler_continue(struct sequence *sequence, int32_t token)
{
    CHECK(sequence->is_parked && length_of(sequence) + 1 < sequence->max_length);
    ARRAY_PUSH(&sequence->tokens, token);
    sequence->is_parked = false;
}

bool scheduler_is_in_flight(const struct scheduler *scheduler, const struct sequence *sequence)
{
    return sequence->plans_until > scheduler->completed;
}

int32_t scheduler_cached_tokens(const struct scheduler *scheduler, const struct sequence *sequence)
{
    return prefix_cache_count(&scheduler->cache, sequence, sharable_pages(sequence)) * KV_PAGE_TOKENS;
}

bool scheduler_holds_adapter(const struct scheduler *scheduler, uint64_t adapter)
{
    return adapter_slots_hold(scheduler->adapters, adapter);
}

bool scheduler_next_load(struct scheduler *scheduler, struct adapter_load *load)
{
    return adapter_slots_reserve(scheduler->adapters, TAILQ_FIRST(&scheduler->waiting), load);
}

void scheduler_end_load(struct scheduler *scheduler, int32_t slot, bool succeeded)
{
    adapter_slots_end_load(scheduler->adapters, slot, succeeded);
}

/* Preempts from the last sequence back until `sequence` has pages up to `end`. False if it had to go
 * itself. */
static bool grow(struct scheduler *scheduler, struct sequence *sequence, int32_t end)
{
    while ((int32_t)sequence->pages.count < pages_for(scheduler, end)) {
        if (page_pool_available(scheduler->pool) > 0) {
            ARRAY_PUSH(&sequence->pages, page_pool_take(scheduler->pool));
            continue;
        }
        struct sequence *last = TAILQ_LAST(&scheduler->running, queue);
        preempt(scheduler, last);
        if (last == sequence)
            return false;
    }
    return true;
}

/* For the draw of the token at `position`. */
static enum plan_mask plan_mask(struct plan *plan, struct sequence *sequence, int32_t position)
{
    struct sequence_masks *masks = &sequence->masks;
    const uint32_t *mask = position < masks->early_length ? masks->early : masks->usual;
    if (!mask)
        return PLAN_NO_MASK;
    if (mask == sequence->mask_sent && !masks->changed)
        return PLAN_SAME_MASK;
    ARRAY_RESERVE(&plan->masks, plan->masks.count + (size_t)masks->words);
    memcpy(plan->masks.items + plan->masks.count, mask, masks->words * sizeof *mask);
    plan->masks.count += (size_t)masks->words;
    sequence->mask_sent = mask;
    masks->changed = false;
    return PLAN_NEW_MASK;
}

/* The sequence has pages for its rows up to `end`. */
static void plan_run(struct scheduler *scheduler, struct sequence *sequence, int32_t end)
{
    struct plan *plan = &scheduler->plan;
    struct step *step = step_of(scheduler, scheduler->planned);
    bool draws_token = end == length_of(sequence);
    struct plan_run run = {
        .slot = sequence->slot,
        .first_position = sequence->planned,
        .row_count = end - sequence->planned,
        .new_pages = (int32_t)sequence->pages.count - sequence->pages_sent,
        .draws = sequence->pooling ? 0 : MAX(end - first_draw_of(sequence), 0),
        .last_token = sequence->pending > 0 ? PLAN_LAST_SAMPLED : sequence->tokens.items[end - 1],
        .mask = draws_token && !plan->defers_draws ? plan_mask(plan, sequence, end) : PLAN_NO_MASK,
    };
    int32_t results = run.draws;
    if (sequence->pooling)
        results = sequence_pooling_plan(sequence->pooling, next_vector_of(sequence),
                                        (struct range){run.first_position, run.row_count}, draws_token, plan);
    if (sequence->pooling && runs_whole(scheduler))
        ARRAY_PUSH(&plan->second_types, sequence->pooling->second_type_from);
    ARRAY_PUSH(&plan->runs, run);
    for (int32_t i = 0; i < run.new_pages; i++)
        ARRAY_PUSH(&plan->pages, sequence->pages.items[sequence->pages_sent++]);
    for (int32_t i = 0; i < results; i++)
        ARRAY_PUSH(&step->draws, sequence);
    if (draws_token)
        step->steering = MAX(step->steering, sequence->steering);

    scheduler->rows_left -= run.row_count;
    scheduler->draws_left -= run.draws;
    sequence->pending += draws_token;
    sequence->scores_pending += results - draws_token;
    /* A first run may follow pages that this very step copies or computes. */
    sequence->settled = sequence->plans_until > 0 ? sequence->planned : 0;
    sequence->planned = end;
    sequence->plans_until = scheduler->planned + 1;
    prefix_cache_publish(&scheduler->cache, sequence);
}

/* Where the sequence's run has to end, for want of supplied rows. */
static int32_t supply_rows(struct scheduler *scheduler, const struct sequence *sequence, int32_t end)
{
    if (sequence->spans.count == 0)
        return end;
    return sequence->planned + row_store_supply(scheduler->store, &scheduler->plan, sequence->spans,
                                                (struct range){sequence->planned, end - sequence->planned},
                                                scheduler->limits.rows - scheduler->rows_left);
}

/* Adds the sequence's next rows to the plan, if it has any. False if it was preempted instead. */
static bool advance(struct scheduler *scheduler, struct sequence *sequence)
{
    int32_t length = length_of(sequence);
    bool decodes = sequence->plans_until > 0 && sequence->planned == length - 1;
    if (length == sequence->max_length || sequence->is_parked ||
        (scheduler->limits.stages > 1 && sequence->pending > 0) || (decodes && scheduler->decodes_left == 0))
        return true;
    int32_t end = runs_whole(scheduler) ? length : MIN(sequence->planned + scheduler->rows_left, length);
    if (!sequence->pooling)
        end = MIN(end, first_draw_of(sequence) + scheduler->draws_left);
    if (!grow(scheduler, sequence, end))
        return false;
    end = supply_rows(scheduler, sequence, end);
    if (end == sequence->planned)
        return true;
    plan_run(scheduler, sequence, end);
    scheduler->decodes_left -= decodes;
    return true;
}

/* How many leading tokens of `sequence`, up to `most`, have keys and values in `relative` before this step.
 */
static int32_t settled_in_common(const struct sequence *relative, const struct sequence *sequence,
                                 int32_t most)
{
    most = MIN(most, MIN(relative->settled, (int32_t)relative->tokens.count));
    int32_t common = 0;
    while (common < most && relative->tokens.items[common] == sequence->tokens.items[common])
        common++;
    return common;
}

/* A page that is not full cannot be shared, so it is copied from the running relative that has most of it. */
static void copy_last_page(struct scheduler *scheduler, struct sequence *sequence)
{
    int32_t most = MIN(first_draw_of(sequence), sequence->planned + KV_PAGE_TOKENS);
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
    ARRAY_PUSH(&plan->admissions, (struct plan_admission){.sampling = sequence->sampling,
                                                          .slot = sequence->slot,
                                                          .token_count = (int32_t)sequence->tokens.count,
                                                          .prompt_length = sequence->prompt_length,
                                                          .prompt_logprobs = sequence->prompt_logprobs,
                                                          .bias_count = sequence->bias_count,
                                                          .adapter = sequence->adapter_slot});
    for (size_t i = 0; i < sequence->tokens.count; i++)
        ARRAY_PUSH(&plan->tokens, sequence->tokens.items[i]);
    for (int32_t i = 0; i < sequence->bias_count; i++)
        ARRAY_PUSH(&plan->biases, sequence->biases[i]);
}

/* A parked sequence waits for its siblings, so it must not keep them out. One whose page this step may copy
 * stays. */
static bool unseat_parked(struct scheduler *scheduler, const struct sequence *newcomer)
{
    struct sequence *last = scheduler->plan.copies.count == 0 ? TAILQ_LAST(&scheduler->running, queue) : NULL;
    for (; last && !precedes(last, newcomer); last = TAILQ_PREV(last, queue, queue)) {
        if (last->is_parked) {
            preempt(scheduler, last);
            return true;
        }
    }
    return false;
}

static bool admit(struct scheduler *scheduler, struct sequence *sequence)
{
    /* A preempted sequence returns with all its tokens, so it waits for the last of them. */
    if (awaits_samples(sequence))
        return false;
    if (runs_whole(scheduler) && length_of(sequence) > scheduler->rows_left && scheduler->plan.runs.count > 0)
        return false;
    int32_t pages = pages_for(scheduler, length_of(sequence));
    while (scheduler->free_slots.count == 0 ||
           !prefix_cache_claim(&scheduler->cache, sequence, sharable_pages(sequence), pages))
        if (!unseat_parked(scheduler, sequence))
            return false;
    sequence->slot = scheduler->free_slots.items[--scheduler->free_slots.count];
    adapter_slots_enter(scheduler->adapters, sequence);
    sequence->pages_sent = 0;
    sequence->plans_until = 0;
    sequence->mask_sent = NULL;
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

    TAILQ_REMOVE(&scheduler->waiting, sequence, queue);
    enqueue(&scheduler->running, sequence);
    return advance(scheduler, sequence);
}

/* Others pass a sequence that needs the tower while it is taken. It could not start in this step, or would
 * compute again what a sibling is about to. */
static bool awaits_store(const struct scheduler *scheduler, const struct sequence *sequence)
{
    if (sequence->spans.count == 0 || row_store_has_room(scheduler->store))
        return false;
    int32_t cached = scheduler_cached_tokens(scheduler, sequence);
    return !row_store_can_spare(scheduler->store, span_list_within(sequence->spans, cached, INT32_MAX));
}

static bool may_be_passed(const struct scheduler *scheduler, const struct sequence *sequence)
{
    return sequence->is_parked || awaits_store(scheduler, sequence) ||
           !adapter_slots_admit(scheduler->adapters, sequence);
}

static bool has_room(const struct scheduler *scheduler)
{
    return scheduler->rows_left > 0 && scheduler->draws_left > 0;
}

/* One walk through the queue, so a plan's cost is linear in its length. */
static void admit_waiting(struct scheduler *scheduler)
{
    const struct sequence *passed = NULL;
    while (has_room(scheduler)) {
        struct sequence *sequence = passed ? TAILQ_NEXT(passed, queue) : TAILQ_FIRST(&scheduler->waiting);
        if (sequence && may_be_passed(scheduler, sequence))
            passed = sequence;
        else if (!sequence || !admit(scheduler, sequence))
            return;
    }
}

/* With several stages, a sequence waits for its own result and holds nobody up. */
static enum steering steering_in_flight(const struct scheduler *scheduler)
{
    enum steering most = STEER_NOTHING;
    for (uint64_t number = scheduler->completed; scheduler->limits.stages == 1 && number < scheduler->planned;
         number++)
        most = MAX(most, step_of(scheduler, number)->steering);
    return most;
}

static struct step *begin_plan(struct scheduler *scheduler)
{
    plan_clear(&scheduler->plan);
    struct step *step = step_of(scheduler, scheduler->planned);
    step->draws.count = 0;
    step->steering = STEER_NOTHING;
    step->defers_draws = false;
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
        struct sequence *sequence = step->draws.items[i];
        enum plan_mask mask = PLAN_NO_MASK;
        if (sequence) {
            mask = plan_mask(plan, sequence, (int32_t)sequence->tokens.count);
            sequence->plans_until = scheduler->planned;
        }
        ARRAY_PUSH(&plan->late_masks, mask);
    }
    return plan;
}

static void plan_rows(struct scheduler *scheduler)
{
    scheduler->rows_left = scheduler->limits.rows;
    scheduler->draws_left = scheduler->limits.slots;
    row_store_begin_plan(scheduler->store);
    int32_t running = scheduler->limits.slots - (int32_t)scheduler->free_slots.count;
    scheduler->decodes_left = DIVIDE_UP(running, scheduler->limits.stages);

    uint64_t preemptions = scheduler->preemptions;
    struct sequence *sequence = TAILQ_FIRST(&scheduler->running);
    while (sequence && has_room(scheduler) && advance(scheduler, sequence))
        sequence = TAILQ_NEXT(sequence, queue);
    /* After a preemption pages are short, and admitting would lead to the next. */
    if (scheduler->preemptions == preemptions || scheduler->plan.runs.count == 0)
        admit_waiting(scheduler);
}

void scheduler_set_time(struct scheduler *scheduler, double now)
{
    scheduler->now = now;
}

const struct plan *scheduler_plan(struct scheduler *scheduler)
{
    if (scheduler->deferred.draws.count > 0)
        return plan_deferred_draws(scheduler);
    enum steering steering = steering_in_flight(scheduler);
    if (steering == STEER_TOKENS ||
        scheduler->steps_begun - scheduler->steps_done == (uint64_t)scheduler->limits.steps_in_flight)
        return NULL;
    struct plan *plan = &scheduler->plan;
    struct step *step = begin_plan(scheduler);
    plan->defers_draws = steering == STEER_MASKS;
    plan_rows(scheduler);
    if (plan->runs.count == 0)
        return NULL;

    plan->defers_draws &= step->draws.count > 0;
    if (plan->defers_draws) {
        swap_steps(step, &scheduler->deferred);
        step->defers_draws = true;
    }
    scheduler->steps_begun++;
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

static const struct step *oldest_step(const struct scheduler *scheduler)
{
    CHECK(scheduler->completed < scheduler->planned);
    return step_of(scheduler, scheduler->completed);
}

static void end_oldest_step(struct scheduler *scheduler)
{
    scheduler->steps_done += !oldest_step(scheduler)->defers_draws;
    scheduler->completed++;
}

void scheduler_complete(struct scheduler *scheduler, const struct sample *samples,
                        void (*on_token)(struct sequence *sequence, const struct sample *sample))
{
    const struct step *step = oldest_step(scheduler);
    for (size_t i = 0; i < step->draws.count; i++) {
        struct sequence *sequence = step->draws.items[i];
        if (!sequence)
            continue;
        if (sequence->unscored > 0) {
            sequence->prompt_samples[sequence->prompt_length - 1 - sequence->unscored--] = samples[i];
            sequence->scores_pending--;
            continue;
        }
        sequence->is_parked = sequence->steering == STEER_TOKENS;
        if (!sequence->is_parked)
            ARRAY_PUSH(&sequence->tokens, samples[i].chosen.token);
        sequence->pending--;
        prefix_cache_publish(&scheduler->cache, sequence);
        on_token(sequence, &samples[i]);
    }
    end_oldest_step(scheduler);
}

void scheduler_complete_vectors(struct scheduler *scheduler, const float *vectors, int32_t width,
                                void (*on_done)(struct sequence *sequence))
{
    const struct step *step = oldest_step(scheduler);
    for (size_t i = 0; i < step->draws.count; i++) {
        struct sequence *sequence = step->draws.items[i];
        if (!sequence)
            continue;
        size_t vector = (size_t)(sequence->pooling->count - 1 - sequence->unscored);
        memcpy(sequence->pooling->vectors + vector * width, vectors + i * width, width * sizeof *vectors);
        if (sequence->unscored > 0) {
            sequence->unscored--;
            sequence->scores_pending--;
        } else {
            sequence->pending--;
            on_done(sequence);
        }
    }
    end_oldest_step(scheduler);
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
        .steps = scheduler->steps_done,
        .tiles_encoded = row_store_tiles_encoded(scheduler->store),
    };
}
