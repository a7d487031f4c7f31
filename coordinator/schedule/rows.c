/* Whose rows make up a step.
 *
 * 1. Running sequences give up the pages behind their windows, and then get their next pages, in order. Only
 *    this preempts for pages, and no row is planned yet.
 * 2. Each decoding sequence gets its one row, and more for the proposals that depths.c has granted it.
 * 3. Prompts share the rest, by priority and then by arrival, whether they run or still wait. One that the
 *    step cannot finish leaves up to half of its rows to later prompts of its priority that are at most half
 *    as long. So a short prompt does not wait for a long one, the long one never starves, and prompts of one
 *    length are read one after the other, which finishes them soonest. No new request passes a sequence that
 *    waits to resume, since it might take that one's seat.
 *
 * Everyone in a step waits for all of it. So prompts get fewer rows while a sequence of a higher priority
 * runs, and a row deep in a long prompt counts as several while others decode. */
#include "coordinator/schedule/state.h"
#include "coordinator/schedule/stretches.h"

enum {
    /* While a sequence of a higher priority runs, prompts get a step's rows divided by this. */
    OUTRANKED_DIVISOR = 8,
    /* A row attends to all positions before it, so later rows cost more. A row's weight grows by one for
     * every POSITIONS_PER_WEIGHT positions, up to MOST_WEIGHT, which keeps chunks large enough to be
     * efficient. */
    POSITIONS_PER_WEIGHT = 8192,
    MOST_WEIGHT = 8,
    /* Enough for any step, since each long prompt is at most half as long as the one before. */
    MOST_LONG_PROMPTS = 32,
};

struct room {
    int32_t rows;
    int32_t draws; /* the rows of the shards' logits buffer */
};

/* A prompt that the step cannot finish. It is planned after the short prompts, and takes the rows that they
 * leave. */
struct long_prompt {
    struct sequence *sequence;
    struct room kept; /* reserved for this prompt, so that short prompts cannot take it */
};

/* The working state while one plan is made. */
struct planning {
    struct scheduler *scheduler;
    struct room left;
    int32_t row_count;
    int32_t decodes_left;
    int32_t rows_withheld; /* kept from prompts because a sequence of higher priority runs */
    bool has_decodes;
    bool has_cut_a_prompt;

    /* The walk through the prompts. */
    size_t next_reader;
    bool admits;
    bool has_passed_a_resumer;
    int64_t promised_pages;       /* the pages that the running prompts met so far will still need */
    int32_t promised_seats;       /* for the waiting sequences met so far whose snapshots this plan leaves */
    uint64_t promised_fork_group; /* that of the last of those sequences */
    struct long_prompt long_prompts[MOST_LONG_PROMPTS];
    int32_t long_count;
};

enum plan_mask rows_plan_mask(struct plan *plan, struct sequence *sequence, int32_t position)
{
    struct sequence_masks *masks = &sequence->request.masks;
    const uint32_t *mask = sequence_masks_at(masks, position);
    if (!mask)
        return PLAN_NO_MASK;
    if (mask == sequence->placement.mask_sent && !masks->changed)
        return PLAN_SAME_MASK;
    plan_add_mask(plan, mask, masks->words);
    sequence->placement.mask_sent = mask;
    masks->changed = false;
    return PLAN_NEW_MASK;
}

static int32_t unread_tokens(const struct sequence *sequence)
{
    return sequence_length(sequence) - sequence->progress.planned;
}

static void plan_state(struct scheduler *scheduler, struct sequence *sequence, const struct plan_run *run)
{
    struct plan_state slots = prefix_cache_plan_state(&scheduler->cache, sequence,
                                                      (struct range){run->first_position, run->row_count},
                                                      seats_reserved(scheduler));
    ARRAY_PUSH(&scheduler->plan.states, slots);
    if (slots.snapshot >= 0)
        offload_save_state(scheduler, sequence, slots.snapshot);
}

/* Proposals leave a row and a draw for each running sequence that has none yet. */
static int32_t room_for_proposals(const struct planning *planning, const struct plan_run *run)
{
    return MIN(planning->left.rows, planning->left.draws - run->draws) - (planning->decodes_left - 1);
}

/* The sequence has pages for its rows up to `end`. */
static void plan_run(struct planning *planning, struct sequence *sequence, int32_t end)
{
    struct scheduler *scheduler = planning->scheduler;
    struct plan *plan = &scheduler->plan;
    struct step *step = scheduler_step(scheduler, scheduler->planned);
    bool draws_token = end == sequence_length(sequence);
    struct plan_run run = {
        .slot = sequence->placement.slot,
        .first_position = sequence->progress.planned,
        .row_count = end - sequence->progress.planned,
        .draws = sequence->request.pooling ? 0 : MAX(end - sequence_first_draw(sequence), 0),
        .last_token =
            sequence->progress.tokens_in_flight > 0 ? PLAN_LAST_SAMPLED : sequence_token(sequence, end - 1),
        .mask = draws_token && !plan->defers_draws ? rows_plan_mask(plan, sequence, end) : PLAN_NO_MASK,
    };
    int32_t results = run.draws; /* not counting the one result for each proposal */
    if (cache_has_states(&scheduler->cache))
        plan_state(scheduler, sequence, &run);
    if (run.first_position >= sequence->placement.admitted_tokens)
        for (int32_t position = run.first_position; position < end - 1; position++)
            ARRAY_PUSH(&plan->repeated, sequence_token(sequence, position));
    if (draws_token && sequence->placement.depth > 0)
        proposals_plan(scheduler, sequence, &run,
                       MIN(sequence->placement.depth, room_for_proposals(planning, &run)));
    if (scheduler_has_drafter(scheduler) && sequence_decodes(sequence))
        drafting_cover(scheduler, sequence, &run);
    if (sequence->request.pooling)
        results = sequence_pooling_plan(sequence->request.pooling, sequence_next_vector(sequence),
                                        (struct range){run.first_position, run.row_count}, draws_token, plan);
    if (sequence->request.pooling && scheduler_runs_whole(scheduler))
        ARRAY_PUSH(&plan->second_types, sequence->request.pooling->second_type_from);
    if (sequence->request.spans.count > 0)
        stretches_plan(plan, sequence->request.spans, (struct range){run.first_position, run.row_count},
                       planning->row_count);
    bool copies = sequence->placement.tables.awaits_copy;
    cache_plan_run(&scheduler->cache, &sequence->placement.tables, &run, plan);
    ARRAY_PUSH(&plan->runs, run);
    for (int32_t i = 0; i < results; i++)
        ARRAY_PUSH(&step->draws, (struct step_draw){sequence, NO_PROPOSAL});
    if (draws_token)
        step->steering = MAX(step->steering, sequence->request.steering);

    planning->row_count += run.row_count;
    planning->left.rows -= run.proposals;
    planning->left.draws -= run.draws;
    sequence->progress.tokens_in_flight += draws_token + run.proposals;
    sequence->progress.scores_in_flight += results - draws_token;
    /* A first run, or one with a copy, may follow pages that this very step copies or computes. */
    sequence->progress.computed_before_last_run =
        sequence->placement.plans_until > 0 && !copies ? sequence->progress.planned : 0;
    sequence->progress.planned = end + run.proposals;
    sequence->placement.plans_until = scheduler->planned + 1;
    prefix_cache_publish(&scheduler->cache, sequence);
    offload_save(scheduler, sequence);
}

bool rows_are_wanted(const struct scheduler *scheduler, const struct sequence *sequence)
{
    bool runs_ahead = scheduler->limits.stages == 1;
    return sequence_length(sequence) < sequence->request.max_length && !sequence->progress.is_parked &&
           sequence->placement.plans_until <= scheduler->planned &&
           (runs_ahead || sequence->progress.tokens_in_flight == 0);
}

static bool has_room(const struct planning *planning)
{
    return planning->left.rows > 0 && planning->left.draws > 0;
}

/* How many rows of the step's budget one row of this sequence costs. */
static int32_t weight_of(const struct planning *planning, const struct sequence *sequence)
{
    return planning->has_decodes && !sequence_decodes(sequence)
               ? MIN(1 + sequence->progress.planned / POSITIONS_PER_WEIGHT, MOST_WEIGHT)
               : 1;
}

/* Where the sequence's run would end if it took all the room that is left. */
static int32_t reach_of(const struct planning *planning, const struct sequence *sequence)
{
    int32_t end = sequence_length(sequence);
    if (!scheduler_runs_whole(planning->scheduler))
        end = MIN(end,
                  sequence->progress.planned + DIVIDE_UP(planning->left.rows, weight_of(planning, sequence)));
    if (cache_frees_blocks(&planning->scheduler->cache))
        end = (int32_t)MIN(end, cache_reach(&planning->scheduler->cache, &sequence->placement.tables));
    if (cache_has_states(&planning->scheduler->cache))
        end = MIN(end, held_state_reach(&sequence->placement.tables.state));
    return sequence->request.pooling ? end : MIN(end, sequence_first_draw(sequence) + planning->left.draws);
}

/* Gives a running sequence all the rows that it can use, as far as room, pages and supplied rows go. */
static void advance(struct planning *planning, struct sequence *sequence)
{
    struct scheduler *scheduler = planning->scheduler;
    int32_t rows = reach_of(planning, sequence) - sequence->progress.planned;
    if (sequence->request.spans.count > 0)
        rows = row_store_supply(scheduler->store, &scheduler->plan, sequence->request.spans,
                                (struct range){sequence->progress.planned, rows}, planning->row_count);
    planning->has_cut_a_prompt |= rows < unread_tokens(sequence);
    if (rows == 0)
        return;
    planning->left.rows -= MIN(rows * weight_of(planning, sequence), planning->left.rows);
    CHECK(cache_cover(&scheduler->cache, &sequence->placement.tables, sequence->progress.planned + rows));
    plan_run(planning, sequence, sequence->progress.planned + rows);
}

static void trim_tables(struct scheduler *scheduler)
{
    for (struct sequence *sequence = TAILQ_FIRST(&scheduler->running); sequence;
         sequence = TAILQ_NEXT(sequence, placement.queue)) {
        /* Rows of proposals that turn out wrong are computed again. */
        int32_t next_row = sequence->progress.verifies_from > 0 ? sequence->progress.verifies_from
                                                                : sequence->progress.planned;
        cache_trim(&scheduler->cache, &sequence->placement.tables, next_row);
    }
}

/* Gives each running sequence the pages for its next run, and lists those that are in prefill in
 * `readers`. */
static void secure_pages(struct scheduler *scheduler)
{
    scheduler->readers.count = 0;
    for (struct sequence *sequence = TAILQ_FIRST(&scheduler->running); sequence;
         sequence = TAILQ_NEXT(sequence, placement.queue)) {
        if (!rows_are_wanted(scheduler, sequence))
            continue;
        if (!seats_grow(scheduler, sequence))
            return;
        if (!sequence_decodes(sequence))
            ARRAY_PUSH(&scheduler->readers, sequence);
    }
}

/* Plans the decoding sequences. Those of lower priority than `prompt`, the first prompt in line, leave it
 * half of the step. `prompt` may be NULL. */
static void plan_decodes(struct planning *planning, const struct sequence *prompt)
{
    struct scheduler *scheduler = planning->scheduler;
    int32_t half = DIVIDE_UP(scheduler->limits.rows, 2);
    for (struct sequence *sequence = TAILQ_FIRST(&scheduler->running);
         sequence && has_room(planning) && planning->decodes_left > 0;
         sequence = TAILQ_NEXT(sequence, placement.queue)) {
        if (prompt && prompt->request.priority < sequence->request.priority && planning->left.rows <= half)
            return;
        if (rows_are_wanted(scheduler, sequence) && sequence_decodes(sequence)) {
            advance(planning, sequence);
            planning->decodes_left--;
            planning->has_decodes = true;
        }
    }
}

/* The walk through the prompts */

static bool is_lane_open(const void *adapters, const struct lane *lane)
{
    return lane->size_class == LANE_OF_RESUMERS ||
           adapter_slots_admit(adapters, TAILQ_FIRST(&lane->sequences));
}

static bool needs_store(const struct sequence *sequence, int32_t from)
{
    return sequence->request.spans.count > 0 &&
           span_list_within(sequence->request.spans, from, INT32_MAX).count > 0;
}

/* Whether the sequence needs a tile or a cell of the row store that this step can no longer give. Other
 * sequences then go ahead of it: it could not start in this step, or would compute again what a sibling is
 * about to compute. */
static bool awaits_store(struct scheduler *scheduler, const struct sequence *sequence)
{
    if (sequence->request.spans.count == 0 || row_store_has_room(scheduler->store))
        return false;
    int32_t cached = scheduler_cached_tokens(scheduler, sequence);
    return !row_store_can_spare(scheduler->store,
                                span_list_within(sequence->request.spans, cached, INT32_MAX));
}

/* Whether the sequence does better to start in the next step, from a snapshot that this one leaves. Other
 * sequences then go ahead of it, but a seat is kept for it. The choices of a prompt need one look-up. */
static bool awaits_snapshot(struct planning *planning, const struct sequence *sequence)
{
    const struct cache *cache = &planning->scheduler->cache;
    uint64_t fork_group = sequence->progress.output.count == 0 ? sequence->request.fork_group : 0;
    bool follows_sibling = fork_group && fork_group == planning->promised_fork_group;
    if (cache->states.pending.count == 0 ||
        !(follows_sibling || prefix_cache_is_pending(cache, sequence, sequence_sharable_blocks(sequence))))
        return false;
    planning->promised_fork_group = fork_group;
    planning->promised_seats++;
    return true;
}

static void begin_walk(struct planning *planning, bool admits)
{
    planning->next_reader = 0;
    planning->promised_pages = 0;
    planning->promised_seats = 0;
    planning->admits = admits;
    planning->has_passed_a_resumer = false;
    waiting_begin_walk(&planning->scheduler->waiting, is_lane_open, planning->scheduler->adapters);
}

/* The first waiting sequence that the walk has not passed and that could start in this step, or NULL. */
static struct sequence *next_waiter(struct planning *planning)
{
    struct scheduler *scheduler = planning->scheduler;
    while (planning->admits &&
           (planning->promised_seats == 0 || planning->promised_seats < seats_free(scheduler))) {
        struct sequence *waiter = waiting_peek(&scheduler->waiting);
        if (!waiter)
            return NULL;
        if (!waiter->progress.is_parked && adapter_slots_admit(scheduler->adapters, waiter) &&
            !awaits_store(scheduler, waiter) && !awaits_snapshot(planning, waiter)) {
            enum offload_turn turn = offload_ask(scheduler, waiter);
            if (turn != OFFLOAD_ASKING)
                return turn == OFFLOAD_READY ? waiter : NULL;
        }
        waiting_pass(waiter);
    }
    return NULL;
}

/* The first prompt, running or waiting, that the walk has not passed; NULL at its end. */
static struct sequence *next_prompt(struct planning *planning)
{
    struct scheduler *scheduler = planning->scheduler;
    struct sequence *waiter = next_waiter(planning);
    struct sequence *reader = planning->next_reader < scheduler->readers.count
                                  ? scheduler->readers.items[planning->next_reader]
                                  : NULL;
    return reader && !(waiter && sequence_precedes(waiter, reader)) ? reader : waiter;
}

/* The position from which the sequence must still be computed. */
static int32_t start_of(struct planning *planning, const struct sequence *sequence)
{
    return sequence->placement.slot >= 0 ? sequence->progress.planned
                                         : scheduler_cached_tokens(planning->scheduler, sequence);
}

static bool is_short(const struct planning *planning, const struct sequence *sequence, int32_t start)
{
    return sequence_length(sequence) - start <=
           unread_tokens(planning->long_prompts[planning->long_count - 1].sequence) / 2;
}

/* Whether the sequence would compete with a long prompt for the row store, or would compute the same block
 * that a long prompt is about to. */
static bool is_in_the_way(const struct planning *planning, const struct sequence *sequence, int32_t start)
{
    for (int32_t i = 0; i < planning->long_count; i++) {
        const struct sequence *long_one = planning->long_prompts[i].sequence;
        if ((needs_store(sequence, start) && needs_store(long_one, long_one->progress.planned)) ||
            (sequence->placement.slot < 0 && start / KV_PAGE_TOKENS == long_one->placement.tables.published &&
             prefix_cache_will_serve(&planning->scheduler->cache, long_one, sequence)))
            return true;
    }
    return false;
}

/* Whether the sequence may go ahead of the long prompts. If it may not and is still waiting, the walk skips
 * it. */
static bool may_overtake(struct planning *planning, const struct sequence *sequence)
{
    if (planning->long_count == 0)
        return true;
    bool waits = sequence->placement.slot < 0;
    int32_t start = start_of(planning, sequence);
    bool has_a_claim = is_short(planning, sequence, start) &&
                       (sequence_has_run(sequence) || !planning->has_passed_a_resumer);
    if (has_a_claim && !is_in_the_way(planning, sequence, start))
        return true;
    if (waits) {
        planning->has_passed_a_resumer |= sequence_has_run(sequence);
        (has_a_claim ? waiting_pass : waiting_pass_lane)(sequence);
    }
    return false;
}

/* A sequence that finds no room blocks all that wait behind it. Otherwise it could starve. */
static bool admit(struct planning *planning, struct sequence *sequence)
{
    struct scheduler *scheduler = planning->scheduler;
    bool overfills = scheduler_runs_whole(scheduler) && sequence_length(sequence) > planning->left.rows &&
                     planning->row_count > 0;
    planning->admits = !overfills && seats_admit(scheduler, sequence, planning->promised_pages);
    return planning->admits;
}

static void withhold_if_outranked(struct planning *planning, const struct sequence *sequence)
{
    const struct scheduler *scheduler = planning->scheduler;
    if (scheduler_runs_whole(scheduler) ||
        TAILQ_FIRST(&scheduler->running)->request.priority == sequence->request.priority)
        return;
    int32_t excess = MAX(planning->left.rows - DIVIDE_UP(scheduler->limits.rows, OUTRANKED_DIVISOR), 0);
    planning->left.rows -= excess;
    planning->rows_withheld += excess;
}

static void put_off(struct planning *planning, struct sequence *sequence)
{
    struct room kept = {DIVIDE_UP(planning->left.rows, 2), DIVIDE_UP(planning->left.draws, 2)};
    planning->long_prompts[planning->long_count++] = (struct long_prompt){sequence, kept};
    planning->left.rows -= kept.rows;
    planning->left.draws -= kept.draws;
}

static void plan_long_prompts(struct planning *planning)
{
    while (planning->long_count > 0) {
        struct long_prompt prompt = planning->long_prompts[--planning->long_count];
        planning->left.rows += prompt.kept.rows;
        planning->left.draws += prompt.kept.draws;
        advance(planning, prompt.sequence);
    }
}

/* Plans prompts in order. With `shares`, a long prompt is put off so that short ones can go first, and the
 * walk then ends at the first prompt of a lower priority. */
static void walk_prompts(struct planning *planning, bool shares)
{
    struct scheduler *scheduler = planning->scheduler;
    for (struct sequence *sequence; has_room(planning) && (sequence = next_prompt(planning));) {
        if (planning->long_count > 0 &&
            sequence->request.priority != planning->long_prompts[0].sequence->request.priority)
            return;
        bool runs = sequence->placement.slot >= 0;
        planning->next_reader += runs;
        bool goes = (!runs || rows_are_wanted(scheduler, sequence)) && may_overtake(planning, sequence);
        if (!runs && !(goes && admit(planning, sequence)))
            continue;
        planning->promised_pages +=
            cache_pages_to_come(&scheduler->cache, &sequence->placement.tables, sequence_length(sequence));
        if (!goes)
            continue;
        withhold_if_outranked(planning, sequence);
        if (shares && planning->long_count < MOST_LONG_PROMPTS &&
            reach_of(planning, sequence) < sequence_length(sequence))
            put_off(planning, sequence);
        else
            advance(planning, sequence);
    }
}

bool rows_plan(struct scheduler *scheduler)
{
    uint64_t preemptions = scheduler->preemptions;
    row_store_begin_plan(scheduler->store);
    if (cache_frees_blocks(&scheduler->cache))
        trim_tables(scheduler);
    secure_pages(scheduler);
    depths_choose(scheduler);
    struct planning planning = {.scheduler = scheduler,
                                .left = {scheduler->limits.rows, scheduler->limits.draws},
                                .decodes_left =
                                    DIVIDE_UP(scheduler_running(scheduler), scheduler->limits.stages)};

    /* After a preemption pages are short, and admitting a sequence would cause the next preemption. */
    bool admits = scheduler->preemptions == preemptions;
    begin_walk(&planning, admits);
    plan_decodes(&planning, next_prompt(&planning));
    planning.admits = admits |= planning.row_count == 0 && scheduler->readers.count == 0;

    walk_prompts(&planning, true);
    if (planning.long_count > 0) {
        plan_long_prompts(&planning);
        /* The long prompts leave rows unused if they had to wait for the vision tower, or end before a second
         * snapshot. */
        if (has_room(&planning)) {
            begin_walk(&planning, admits);
            walk_prompts(&planning, false);
        }
    }
    planning.left.rows += planning.rows_withheld;
    plan_decodes(&planning, NULL);

    cache_end_plan(&scheduler->cache, &scheduler->plan);
    return planning.has_cut_a_prompt;
}
