/* How many drafted tokens a step verifies for each sequence.
 *
 * A proposal is one more row, and gives one more token with a chance that the draft's owner has estimated. A
 * step takes the likeliest proposals of all its sequences, as many as give the most tokens for its time. So
 * depths fall to none when drafts are poor, or when the batch is so large that rows are dear.
 *
 * A model's drafts cost its passes too. So the same choice is made once before them, with that cost.
 *
 * A draft follows a sequence's last token, so a step with proposals cannot be planned ahead. With one stage,
 * the whole step then waits: a round trip costs less than a step for the drafting sequences alone. Whether
 * step N waits is decided from the result of step N - 2, which is back before N could be planned in any case.
 * So without `follows_clock`, a lone request's steps are a function of its tokens. */
#include <stdlib.h>

#include "coordinator/schedule/state.h"

/* What waiting for a result costs, as a share of a step. Proposals must promise to gain more. */
#define WAITING_COST 0.03
/* Estimates below this are too rough to act on. */
#define LEAST_CHANCE 0.08
/* A draft that has just gone wrong often finds its place again within this many steps. */
#define STEPS_ON_ALERT 4

/* Each step takes this share off what the drafter has seemed to cost above the first guess. Otherwise one
 * slow spell could rule it out for good. */
#define DRAFTER_COST_DECAY 0.002

/* What a list of offers is for. */
enum purpose {
    TO_VERIFY,   /* in the plan being made */
    TO_DRAFT,    /* for the next step, so the drafter makes offers too */
    TO_FORECAST, /* the same for a later step, of all decoding sequences */
};

/* A step without proposals. */
struct plain_step {
    int32_t rows;
    int32_t tokens;
};

bool depths_want_results(const struct scheduler *scheduler)
{
    const struct speculation *speculation = &scheduler->speculation;
    return scheduler->steps_begun >= speculation->waits_from &&
           scheduler->steps_begun < speculation->waits_until;
}

static int likeliest_first(const void *left, const void *right)
{
    const struct offer *one = left;
    const struct offer *other = right;
    if (one->chance != other->chance)
        return one->chance > other->chance ? -1 : 1;
    return one->index != other->index ? one->index - other->index
                                      : one->sequence->placement.slot - other->sequence->placement.slot;
}

/* Half of the chance at which one more row would just pay for itself. Later rows may cost less than that one.
 */
static double least_chance(const struct scheduler *scheduler)
{
    const struct step_cost *cost = &scheduler->speculation.cost;
    int32_t rows = MAX(scheduler_running(scheduler) / scheduler->limits.stages, 1);
    return MAX((step_cost_of(cost, rows + 1) / step_cost_of(cost, rows) - 1) * rows / 2, LEAST_CHANCE);
}

/* The drafter's offer takes the place of a draft that starts with a lower chance. */
static void add_offers(struct scheduler *scheduler, struct sequence *sequence, enum purpose purpose,
                       double least)
{
    const struct sequence_draft *draft = &sequence->draft;
    struct drafter_offer model = {0};
    if (purpose != TO_VERIFY && scheduler_has_drafter(scheduler))
        model = drafting_offer(scheduler, sequence);
    bool takes_model = model.count > 0 && (draft->count == 0 || model.chances[0] > draft->chances[0]);
    const float *chances = takes_model ? model.chances : draft->chances;
    int32_t count = MIN(MIN(takes_model ? model.count : draft->count, scheduler->limits.speculation.depth),
                        sequence->request.max_length - 1 - sequence_token_count(sequence));
    for (int32_t i = 0; i < count && chances[i] >= least; i++)
        ARRAY_PUSH(&scheduler->speculation.offers, (struct offer){sequence, chances[i], i,
                                                                  !takes_model ? 0
                                                                  : i == 0     ? model.first_rows
                                                                               : 1});
}

static struct plain_step list_offers(struct scheduler *scheduler, enum purpose purpose)
{
    struct speculation *speculation = &scheduler->speculation;
    struct plain_step plain = {0};
    int32_t most = DIVIDE_UP(scheduler_running(scheduler), scheduler->limits.stages);
    double least = least_chance(scheduler);
    speculation->offers.count = 0;
    for (struct sequence *sequence = TAILQ_FIRST(&scheduler->running); sequence && plain.tokens < most;
         sequence = TAILQ_NEXT(sequence, placement.queue)) {
        if (!sequence_decodes(sequence) || !(purpose == TO_FORECAST || rows_are_wanted(scheduler, sequence)))
            continue;
        plain.tokens++;
        plain.rows += MAX(sequence_length(sequence) - sequence->progress.planned, 1);
        add_offers(scheduler, sequence, purpose, least);
    }
    return plain;
}

/* How much longer a pass of `*rows` rows gets with `more`, which are added to it. */
static double lengthen_pass(const struct speculation *speculation, int32_t *rows, int32_t more)
{
    double before = *rows > 0 ? step_cost_of(&speculation->cost, *rows) : 0;
    *rows += more;
    return speculation->drafter_cost * (step_cost_of(&speculation->cost, *rows) - before);
}

/* Sorts the offers, and returns how many leading ones a step should verify. While prompts wait, those keep
 * half of the step. */
static size_t count_worthwhile(struct scheduler *scheduler, struct plain_step plain)
{
    struct speculation *speculation = &scheduler->speculation;
    int32_t room = MIN(scheduler->limits.rows - plain.rows, scheduler->limits.draws - plain.tokens);
    if (scheduler->sequence_count > plain.tokens)
        room = MIN(room, (scheduler->limits.rows - plain.rows) / 2);
    if (speculation->offers.count == 0 || room <= 0)
        return 0;
    qsort(speculation->offers.items, speculation->offers.count, sizeof(struct offer), likeliest_first);

    double tokens = plain.tokens;
    double best_rate = (1 + WAITING_COST) * tokens / step_cost_of(&speculation->cost, plain.rows);
    size_t best = 0;
    int32_t pass_rows[SAMPLING_MAX_PROPOSALS] = {0};
    double drafting = 0;
    for (size_t count = 1; count <= MIN(speculation->offers.count, (size_t)room); count++) {
        const struct offer *offer = &speculation->offers.items[count - 1];
        tokens += offer->chance;
        if (offer->drafter_rows > 0)
            drafting += lengthen_pass(speculation, &pass_rows[offer->index], offer->drafter_rows);
        double rate = tokens / (drafting + step_cost_of(&speculation->cost, plain.rows + (int32_t)count));
        best = rate > best_rate ? count : best;
        best_rate = MAX(rate, best_rate);
    }
    return best;
}

static void choose(struct scheduler *scheduler, enum purpose purpose)
{
    struct speculation *speculation = &scheduler->speculation;
    if (scheduler->limits.speculation.depth == 0)
        return;
    for (struct sequence *sequence = TAILQ_FIRST(&scheduler->running); sequence;
         sequence = TAILQ_NEXT(sequence, placement.queue))
        sequence->placement.depth = 0;
    if (scheduler->limits.stages == 1 && !depths_want_results(scheduler))
        return;
    size_t count = count_worthwhile(scheduler, list_offers(scheduler, purpose));
    for (const struct offer *offer = speculation->offers.items; count > 0; count--, offer++)
        offer->sequence->placement.depth += purpose == TO_VERIFY || offer->drafter_rows > 0;
}

void depths_choose(struct scheduler *scheduler)
{
    choose(scheduler, TO_VERIFY);
}

void depths_choose_drafts(struct scheduler *scheduler)
{
    choose(scheduler, TO_DRAFT);
}

void depths_begin_step(struct scheduler *scheduler, struct step *step)
{
    const struct plan *plan = &scheduler->plan;
    if (plan->proposals.count > 0 && scheduler->limits.stages == 1)
        scheduler->speculation.waits_until = scheduler->steps_begun + 1 + STEPS_ON_ALERT;
    if (!scheduler->limits.speculation.follows_clock)
        return;
    size_t rows = 0;
    for (size_t i = 0; i < plan->runs.count; i++)
        rows += (size_t)plan->runs.items[i].row_count;
    bool only_decodes = rows == plan->runs.count + plan->repeated.count + plan->proposals.count;
    step->timed_rows = only_decodes && !plan->defers_draws ? (int32_t)rows : 0;
    step->planned_at = scheduler->now;
}

void depths_end_step(struct scheduler *scheduler, const struct step *step)
{
    struct speculation *speculation = &scheduler->speculation;
    step_cost_observe(&speculation->cost, step->timed_rows,
                      scheduler->now - MAX(step->planned_at, speculation->last_result_at));
    speculation->last_result_at = scheduler->now;
    speculation->drafter_cost -=
        DRAFTER_COST_DECAY * MAX(speculation->drafter_cost - scheduler->limits.speculation.drafter.cost, 0);

    uint64_t decided = scheduler->steps_done + 2;
    if (scheduler->limits.speculation.depth == 0 || scheduler->limits.stages > 1 ||
        decided < speculation->waits_until ||
        count_worthwhile(scheduler, list_offers(scheduler, TO_FORECAST)) == 0)
        return;
    if (decided > speculation->waits_until)
        speculation->waits_from = decided;
    speculation->waits_until = decided + 1;
}
