/* Drafts from a model on the shards.
 *
 * The drafter keeps its cache in the pages of the first table, beside its target's. It computes a sequence's
 * rows only once a draft is wanted, so a drafter that does not pay costs no time. Each block notes whether
 * those rows are done, and so the prefix cache serves the drafter too. A drafter with a window has a cache
 * group of its own instead, and each sequence computes the rows of its last window.
 *
 * A plan of drafts is made only when no other is in flight, and nothing is planned until it is back. */
#include <math.h>

#include "coordinator/schedule/state.h"

/* The chance of a drafted token, before the sequence has shown its own. */
#define USUAL_CHANCE 0.7F
/* The share of an error in the drafter's cost that one plan corrects. */
#define LEARNING_RATE 0.15

enum {
    /* After so many tokens without a draft, poor odds are forgotten. Each further time takes four times as
     * many.
     */
    FIRST_RETRY_TOKENS = 32,
    MOST_RETRIES = 4,
    /* A backlog of rows must pay for itself within so many steps. */
    PAYBACK_STEPS = 100,
    /* With more rows than this for each draft, a plan's time says little about the cost of drafting. */
    MOST_TIMED_ROWS = 4,
};

/* One past the drafter's row that takes the sequence's last token. */
static int32_t end_of(const struct scheduler *scheduler, const struct sequence *sequence)
{
    return sequence_token_count(sequence) - scheduler->limits.speculation.drafter.lead;
}

static int32_t block_at(const struct sequence *sequence, int32_t entry)
{
    return sequence->placement.tables.groups[0].blocks.items[entry];
}

/* Passes over the blocks that were computed for another sequence. Returns the rows that are left, of which
 * there is at least the one to draw from. */
static int32_t find_backlog(const struct scheduler *scheduler, struct sequence *sequence)
{
    int32_t *computed = &sequence->drafting.computed;
    int32_t last = end_of(scheduler, sequence) - 1;
    int32_t window = scheduler->limits.speculation.drafter.window;
    if (window)
        *computed = MAX(*computed, last + 1 - window);
    while (!window && *computed < last &&
           page_pool_is_drafted(scheduler->cache.pool, block_at(sequence, *computed / KV_PAGE_TOKENS)))
        *computed = ROUND_UP(*computed + 1, KV_PAGE_TOKENS);
    return last + 1 - MIN(*computed, last);
}

static void write_chances(const struct sequence *sequence, int32_t count, float *chances)
{
    float later =
        odds_chance(sequence->drafting.odds[1], odds_chance(sequence->drafting.odds[0], USUAL_CHANCE));
    for (int32_t i = 0; i < count; i++)
        chances[i] = i == 0 ? odds_chance(sequence->drafting.odds[0], USUAL_CHANCE) : chances[i - 1] * later;
}

struct drafter_offer drafting_offer(const struct scheduler *scheduler, struct sequence *sequence)
{
    const struct speculation_limits *limits = &scheduler->limits.speculation;
    int32_t end = end_of(scheduler, sequence);
    int32_t room = MIN(sequence->placement.tables.sent * KV_PAGE_TOKENS, limits->drafter.context) - end + 1;
    struct drafter_offer offer = {0};
    if (sequence->request.steering == STEER_TOKENS || end < 1 || room < 1)
        return offer;
    int32_t steps_left = (sequence->request.max_length - sequence_token_count(sequence) + 1) / 2;
    offer.count = MIN(room, limits->depth);
    offer.first_rows = 1 + (find_backlog(scheduler, sequence) - 1) / MAX(MIN(steps_left, PAYBACK_STEPS), 1);
    write_chances(sequence, offer.count, offer.chances);
    return offer;
}

/* A backlog that the plan has no room for is worked off as far as it goes, and gets no draft. */
static void plan_draft(struct scheduler *scheduler, struct sequence *sequence, struct step *step)
{
    struct plan *plan = &scheduler->plan;
    struct sequence_drafting *drafting = &sequence->drafting;
    int32_t backlog = find_backlog(scheduler, sequence);
    int32_t rows = MIN(backlog, scheduler->limits.rows - (int32_t)plan->tokens.count);
    if (rows == 0)
        return;
    struct plan_draft draft = {sequence->placement.slot, end_of(scheduler, sequence) - backlog, rows,
                               rows == backlog ? sequence->placement.depth : 0};
    ARRAY_PUSH(&plan->drafts, draft);
    ARRAY_RESERVE(&plan->tokens, plan->tokens.count + (size_t)rows);
    sequence_copy_tokens(
        sequence, (struct range){draft.first_position + scheduler->limits.speculation.drafter.lead, rows},
        plan->tokens.items + plan->tokens.count);
    plan->tokens.count += (size_t)rows;
    for (int32_t i = 0; i < draft.depth; i++)
        ARRAY_PUSH(&step->draws, (struct step_draw){sequence, i});

    sequence->placement.plans_until = scheduler->planned + 1;
    drafting->computed = draft.first_position + rows;
    for (; drafting->noted_blocks < drafting->computed / KV_PAGE_TOKENS; drafting->noted_blocks++)
        page_pool_note_drafted(scheduler->cache.pool, block_at(sequence, drafting->noted_blocks));
}

static double cost_as_steps(const struct step_cost *cost, const struct plan *plan)
{
    if (plan->tokens.count > MOST_TIMED_ROWS * plan->drafts.count)
        return 0;
    double sum = step_cost_of(cost, (int32_t)plan->tokens.count);
    size_t rows = plan->drafts.count;
    for (int32_t pass = 1; pass < plan->drafts.items[0].depth; pass++) {
        while (plan->drafts.items[rows - 1].depth <= pass)
            rows--;
        sum += step_cost_of(cost, (int32_t)rows);
    }
    return sum;
}

bool drafting_plan(struct scheduler *scheduler)
{
    struct speculation *speculation = &scheduler->speculation;
    if (scheduler->completed < scheduler->planned || speculation->drafted_for > scheduler->steps_begun)
        return false;
    speculation->drafted_for = scheduler->steps_begun + 1;
    depths_choose_drafts(scheduler);
    struct step *step = scheduler_step(scheduler, scheduler->planned);
    for (int32_t depth = scheduler->limits.speculation.depth; depth > 0; depth--)
        for (struct sequence *sequence = TAILQ_FIRST(&scheduler->running); sequence;
             sequence = TAILQ_NEXT(sequence, placement.queue))
            if (sequence->placement.depth == depth)
                plan_draft(scheduler, sequence, step);
    if (scheduler->plan.drafts.count == 0)
        return false;
    step->drafts = true;
    step->planned_at = scheduler->now;
    step->timed_passes = cost_as_steps(&speculation->cost, &scheduler->plan);
    return true;
}

/* Compares the plan's time with that of the step before it. */
static void learn_cost(struct speculation *speculation, const struct step *step, double seconds)
{
    const struct step_cost *cost = &speculation->cost;
    if (step->timed_passes == 0 || cost->last_rows == 0)
        return;
    double seen = seconds / step->timed_passes / (cost->last_seconds / step_cost_of(cost, cost->last_rows));
    speculation->drafter_cost *= pow(MAX(MIN(seen / speculation->drafter_cost, 2), 0.5), LEARNING_RATE);
}

/* A draft ends before a sample that is no token. */
void drafting_complete(struct scheduler *scheduler, const struct step *step, const struct sample *samples)
{
    if (scheduler->limits.speculation.follows_clock)
        learn_cost(&scheduler->speculation, step, scheduler->now - step->planned_at);
    for (size_t i = 0; i < step->draws.count; i++) {
        struct sequence *sequence = step->draws.items[i].sequence;
        int32_t index = step->draws.items[i].proposal;
        if (!sequence)
            continue;
        struct sequence_drafting *drafting = &sequence->drafting;
        if (index == 0) {
            drafting->position = sequence_token_count(sequence);
            drafting->count = 0;
        }
        if (index > drafting->count)
            continue;
        if (samples[i].chosen.token == SAMPLE_NOT_A_NUMBER) {
            odds_note(&drafting->odds[index > 0], false);
            continue;
        }
        drafting->tokens[index] = sequence->draft.tokens[index] = samples[i].chosen.token;
        sequence->draft.count = ++drafting->count;
        write_chances(sequence, drafting->count, sequence->draft.chances);
    }
}

void drafting_cover(struct scheduler *scheduler, struct sequence *sequence, const struct plan_run *run)
{
    struct block_tables *tables = &sequence->placement.tables;
    if (sequence->request.steering == STEER_TOKENS)
        return;
    /* The shards' tables of a window hold no more than a step's rows. */
    int32_t end = run->first_position +
                  MIN(run->row_count + scheduler->limits.speculation.depth, scheduler->limits.rows);
    cache_cover(&scheduler->cache, tables, MIN(end, sequence->request.max_length - 1));
}

/* A drafted token shows whether it was right even if no step has verified it. */
void drafting_check(const struct scheduler *scheduler, struct sequence *sequence, int32_t token)
{
    struct sequence_drafting *drafting = &sequence->drafting;
    int32_t position = sequence_token_count(sequence);
    int32_t index = position - drafting->position;
    float chance = odds_chance(drafting->odds[0], USUAL_CHANCE);
    if (index >= drafting->count) {
        if (chance < USUAL_CHANCE && index == FIRST_RETRY_TOKENS << 2 * drafting->retries) {
            drafting->odds[0] = drafting->odds[1] = (struct odds){0};
            drafting->retries = MIN(drafting->retries + 1, MOST_RETRIES);
        }
        return;
    }
    bool is_right = token == drafting->tokens[index];
    odds_note(&drafting->odds[index > 0], is_right);
    if (is_right && chance > USUAL_CHANCE && drafting->odds[0].tries > FIRST_RETRY_TOKENS / 2.0)
        drafting->retries = 0;
    if (!is_right)
        drafting->count = 0;
    /* Its later passes have computed this token's row, unless they stood in for the target's features. */
    if (index + 1 < drafting->count && scheduler->limits.speculation.drafter.lead == 0)
        drafting->computed = position + 1;
}
