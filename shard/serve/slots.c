#include "shard/serve/slots.h"

#include <stdlib.h>

#include "shard/serve/page_tables.h"

struct slot {
    struct plan_admission admission; /* its `token_count` is 0 while the slot is free */
    int32_t *tokens;                 /* [max context] */
    struct token_bias *biases;       /* [SAMPLING_MAX_BIASES] */
    int32_t *listed;                 /* [SAMPLING_MAX_LISTED] */
    uint32_t *mask;
};

struct slots {
    int32_t count;
    int32_t vocabulary_size;
    int32_t adapter_slots;
    struct link_ready limits;
    struct slot *slots;
    struct page_tables *tables;
    bool *used_states; /* for `plan_check_states` */

    struct batch batch; /* over the arrays below */
    int32_t *tokens;
    int32_t *positions;
    struct batch_run *runs;
    struct batch_state *states;
    int32_t *adapters;
    int32_t *draw_rows;
    int32_t *draw_adapters;
    struct batch_draw *draws;
    struct batch_draw *deferred_draws; /* what the batch has in place of `draws` while they wait for masks */
    bool has_deferred;
    uint32_t *proposal_masks; /* [draws, words] */
};

/* How much of a plan's lists its runs so far have consumed. */
struct taken {
    size_t mask_words;
    size_t repeated;
    size_t proposals;
};

struct slots *slots_create(int32_t count, const struct link_ready *limits, int32_t vocabulary_size,
                           int32_t adapter_slots)
{
    size_t rows = (size_t)limits->max_rows;
    size_t draws = (size_t)MAX(limits->max_draws, count);
    size_t words = (size_t)mask_words(vocabulary_size);
    struct slots *slots = memory_new(1, sizeof *slots);
    *slots = (struct slots){
        .count = count,
        .vocabulary_size = vocabulary_size,
        .adapter_slots = adapter_slots,
        .limits = *limits,
        .slots = memory_new((size_t)count, sizeof(struct slot)),
        .tables = page_tables_create(count, limits),
        .used_states = memory_new((size_t)limits->state_slots, sizeof(bool)),
        .tokens = memory_new(rows, sizeof(int32_t)),
        .positions = memory_new(rows, sizeof(int32_t)),
        .runs = memory_new((size_t)count, sizeof(struct batch_run)),
        .states = memory_new((size_t)count, sizeof(struct batch_state)),
        .draw_rows = memory_new(draws, sizeof(int32_t)),
        .adapters = memory_new(rows, sizeof(int32_t)),
        .draw_adapters = memory_new(draws, sizeof(int32_t)),
        .draws = memory_new(draws, sizeof(struct batch_draw)),
        .deferred_draws = memory_new(draws, sizeof(struct batch_draw)),
        .proposal_masks = memory_new(draws * words, sizeof(uint32_t)),
    };
    slots->limits.max_draws = (int32_t)draws;
    for (size_t i = 0; i < draws; i++)
        slots->deferred_draws[i].slot = BATCH_DEFERRED;
    /* One allocation for all slots, of which only the used parts become resident. */
    int32_t *tokens = memory_new((size_t)count * limits->max_context, sizeof *tokens);
    struct token_bias *biases = memory_new((size_t)count * SAMPLING_MAX_BIASES, sizeof *biases);
    int32_t *listed = memory_new((size_t)count * SAMPLING_MAX_LISTED, sizeof *listed);
    uint32_t *masks = memory_new(count * words, sizeof *masks);
    for (size_t i = 0; i < (size_t)count; i++)
        slots->slots[i] = (struct slot){.tokens = tokens + i * limits->max_context,
                                        .biases = biases + i * SAMPLING_MAX_BIASES,
                                        .listed = listed + i * SAMPLING_MAX_LISTED,
                                        .mask = masks + i * words};
    return slots;
}

void slots_destroy(struct slots *slots)
{
    page_tables_destroy(slots->tables);
    void *const blocks[] = {slots->slots[0].tokens,
                            slots->slots[0].biases,
                            slots->slots[0].mask,
                            slots->slots[0].listed,
                            slots->slots,
                            slots->tokens,
                            slots->positions,
                            slots->runs,
                            slots->states,
                            slots->used_states,
                            slots->draw_rows,
                            slots->adapters,
                            slots->draw_adapters,
                            slots->draws,
                            slots->deferred_draws,
                            slots->proposal_masks,
                            slots};
    for (size_t i = 0; i < COUNT_OF(blocks); i++)
        free(blocks[i]);
}

static struct slot *slot_at(const struct slots *slots, int32_t index, bool occupied)
{
    CHECK(index >= 0 && index < slots->count && (slots->slots[index].admission.token_count > 0) == occupied);
    return &slots->slots[index];
}

/* Copies the next `wanted` items from a list of `count` items. `*taken` counts the items that have been
 * consumed. */
static void take(void *target, int32_t wanted, const void *items, size_t count, size_t size, size_t *taken)
{
    CHECK(wanted >= 0 && (size_t)wanted <= count - *taken);
    if (wanted > 0)
        memcpy(target, (const char *)items + *taken * size, wanted * size);
    *taken += (size_t)wanted;
}

#define TAKE(target, list, taken, wanted) \
    take(target, wanted, (list).items, (list).count, sizeof *(list).items, &(taken))

static void check_tokens(const struct slots *slots, const int32_t *tokens, size_t count)
{
    for (size_t i = 0; i < count; i++)
        CHECK(tokens[i] >= 0 && tokens[i] < slots->vocabulary_size);
}

static void admit(struct slots *slots, const struct plan *plan)
{
    size_t tokens_taken = 0;
    size_t biases_taken = 0;
    size_t listed_taken = 0;
    for (size_t i = 0; i < plan->admissions.count; i++) {
        const struct plan_admission admission = plan->admissions.items[i];
        struct slot *slot = slot_at(slots, admission.slot, false);
        CHECK(admission.token_count > 0 && admission.token_count <= slots->limits.max_context);
        CHECK(admission.prompt_length <= admission.token_count &&
              admission.bias_count <= SAMPLING_MAX_BIASES);
        CHECK(admission.adapter >= 0 && admission.adapter <= slots->adapter_slots);
        CHECK(admission.listed_count == 0 || (admission.listed_count == admission.sampling.logprobs &&
                                              admission.listed_count <= SAMPLING_MAX_LISTED));
        slot->admission = admission;
        page_tables_clear(slots->tables, admission.slot);
        TAKE(slot->tokens, plan->tokens, tokens_taken, admission.token_count);
        TAKE(slot->biases, plan->biases, biases_taken, admission.bias_count);
        TAKE(slot->listed, plan->listed, listed_taken, admission.listed_count);
    }
}

static struct batch_draw draw_at(const struct slot *slot, const struct plan_run *run, int32_t position)
{
    const struct plan_admission *admission = &slot->admission;
    if (position < admission->token_count)
        return (struct batch_draw){.sampling = {.top_p = 1,
                                                .logprobs = admission->prompt_logprobs,
                                                .logprob_mode = admission->sampling.logprob_mode},
                                   .slot = run->slot,
                                   .position = position,
                                   .is_given = true,
                                   .given_token = slot->tokens[position]};
    bool starts_counting = position == admission->token_count && sampling_penalizes(admission->sampling);
    return (struct batch_draw){.sampling = admission->sampling,
                               .slot = run->slot,
                               .position = position,
                               .mask = run->mask == PLAN_NO_MASK ? NULL : slot->mask,
                               .biases = slot->biases,
                               .bias_count = admission->bias_count,
                               .prompt_length = admission->prompt_length,
                               .history = starts_counting ? slot->tokens : NULL,
                               .listed = admission->listed_count > 0 ? slot->listed : NULL};
}

static void add_run(struct slots *slots, const struct plan_run *run, const struct slot *slot)
{
    struct batch *batch = &slots->batch;
    int32_t end = run->first_position + run->row_count;
    CHECK(batch->run_count < slots->count && run->first_position >= 0 && run->row_count > 0);
    CHECK(run->row_count <= slots->limits.max_rows - batch->row_count);
    CHECK(run->proposals >= 0 && run->proposals < run->row_count && run->proposals <= SAMPLING_MAX_PROPOSALS);
    CHECK(end - run->proposals <= slot->admission.token_count ||
          run->first_position >= slot->admission.token_count);
    CHECK(run->last_token >= PLAN_LAST_SAMPLED && run->last_token < slots->vocabulary_size);
    int32_t newest = run->last_token == PLAN_LAST_SAMPLED ? BATCH_LAST_SAMPLED(run->slot) : run->last_token;

    slots->runs[batch->run_count++] =
        (struct batch_run){batch->row_count, run->row_count, .first_position = run->first_position};
    for (int32_t position = run->first_position; position < end; position++, batch->row_count++) {
        slots->tokens[batch->row_count] =
            position < slot->admission.token_count ? slot->tokens[position] : newest;
        slots->positions[batch->row_count] = position;
        slots->adapters[batch->row_count] = slot->admission.adapter;
    }
    CHECK(run->draws <= MIN(run->row_count, slots->limits.max_draws - batch->draw_count));
    for (int32_t back = run->draws; back > 0; back--) {
        slots->draw_rows[batch->draw_count] = batch->row_count - back;
        slots->draw_adapters[batch->draw_count] = slot->admission.adapter;
        slots->draws[batch->draw_count++] = draw_at(slot, run, end - back + 1);
    }
    if (slot->admission.adapter) {
        batch->adapters = slots->adapters;
        batch->draw_adapters = slots->draw_adapters;
    }
}

/* Gives the run that was added last the tokens that its slot lacks, and its proposals' draws their masks. */
static void add_later_rows(struct slots *slots, const struct plan *plan, const struct plan_run *run,
                           struct taken *taken)
{
    int32_t *tokens = slots->tokens + slots->batch.row_count - run->row_count;
    int32_t known = run->row_count - run->proposals;
    if (run->first_position >= slots->slots[run->slot].admission.token_count)
        TAKE(tokens, plan->repeated, taken->repeated, known - 1);

    struct plan_proposal proposals[SAMPLING_MAX_PROPOSALS];
    TAKE(proposals, plan->proposals, taken->proposals, run->proposals);
    CHECK(run->proposals == 0 || (run->draws > run->proposals && !plan->defers_draws));
    int32_t words = mask_words(slots->vocabulary_size);
    for (int32_t i = 0; i < run->proposals; i++) {
        int32_t index = slots->batch.draw_count - run->proposals + i;
        struct batch_draw *draw = &slots->draws[index];
        draw->depth = i + 1;
        draw->proposal = tokens[known + i] = proposals[i].token;
        check_tokens(slots, &draw->proposal, 1);
        draw->mask = proposals[i].mask == PLAN_SAME_MASK ? draw[-1].mask : NULL;
        if (proposals[i].mask == PLAN_NEW_MASK) {
            uint32_t *mask = slots->proposal_masks + (size_t)index * words;
            CHECK(plan_take_mask(plan, &taken->mask_words, mask, words));
            draw->mask = mask;
        }
    }
}

/* A supplied row's id is its place in the store, counted from the vocabulary's end. */
static void name_supplied_rows(struct slots *slots, const struct plan_supply *supply)
{
    struct range rows = supply->rows;
    CHECK(rows.first >= 0 && rows.count <= slots->batch.row_count - rows.first);
    CHECK(supply->first_stored >= 0 &&
          rows.count <= store_shape_rows(slots->limits.store) - supply->first_stored);
    for (int32_t i = 0; i < rows.count; i++)
        slots->tokens[rows.first + i] = slots->vocabulary_size + supply->first_stored + i;
}

static void add_states(struct slots *slots, const struct plan *plan)
{
    for (size_t i = 0; i < plan->states.count; i++) {
        struct plan_state state = plan->states.items[i];
        slots->states[i] = (struct batch_state){state.source, state.target, state.snapshot,
                                                state.snapshot < 0 ? 0 : state.snapshot_rows};
    }
    slots->batch.states = slots->limits.state_slots > 0 ? slots->states : NULL;
}

static const struct batch *resume_draws(struct slots *slots, const struct plan *plan)
{
    int32_t count = slots->batch.draw_count;
    CHECK(plan->late_masks.count == (size_t)count && plan->runs.count == 0);
    size_t words_taken = 0;
    for (int32_t i = 0; i < count; i++) {
        struct batch_draw *draw = &slots->draws[i];
        uint32_t *mask = slots->slots[draw->slot].mask;
        if (plan->late_masks.items[i] == PLAN_NEW_MASK)
            CHECK(plan_take_mask(plan, &words_taken, mask, mask_words(slots->vocabulary_size)));
        if (plan->late_masks.items[i] != PLAN_NO_MASK && !draw->is_given)
            draw->mask = mask;
    }
    slots->has_deferred = false;
    slots->batch = (struct batch){.draw_count = count, .draw_rows = slots->draw_rows, .draws = slots->draws};
    add_states(slots, plan);
    return &slots->batch;
}

const struct batch *slots_apply(struct slots *slots, const struct plan *plan)
{
    CHECK(plan_check_states(plan, slots->limits.state_slots, slots->used_states));
    if (slots->has_deferred)
        return resume_draws(slots, plan);
    for (size_t i = 0; i < plan->retired.count; i++)
        slot_at(slots, plan->retired.items[i], true)->admission.token_count = 0;
    check_tokens(slots, plan->tokens.items, plan->tokens.count);
    check_tokens(slots, plan->repeated.items, plan->repeated.count);
    admit(slots, plan);

    slots->batch = (struct batch){.tokens = slots->tokens,
                                  .positions = slots->positions,
                                  .runs = slots->runs,
                                  .draw_rows = slots->draw_rows,
                                  .draws = slots->draws};
    struct taken taken = {0};
    for (size_t i = 0; i < plan->runs.count; i++) {
        const struct plan_run *run = &plan->runs.items[i];
        struct slot *slot = slot_at(slots, run->slot, true);
        if (run->mask == PLAN_NEW_MASK)
            CHECK(plan_take_mask(plan, &taken.mask_words, slot->mask, mask_words(slots->vocabulary_size)));
        add_run(slots, run, slot);
        add_later_rows(slots, plan, run, &taken);
    }
    add_states(slots, plan);
    page_tables_apply(slots->tables, plan, slots->runs, &slots->batch);
    for (size_t i = 0; i < plan->supplies.count; i++)
        name_supplied_rows(slots, &plan->supplies.items[i]);
    slots->has_deferred = plan->defers_draws;
    if (plan->defers_draws)
        slots->batch.draws = slots->deferred_draws;
    return &slots->batch;
}

struct slot_view slots_view(const struct slots *slots, int32_t slot)
{
    return (struct slot_view){slot_at(slots, slot, true)->admission.sampling,
                              page_tables_of_drafter(slots->tables, slot)};
}
