/* A model of the shards, for tests of what plans their work.
 *
 * Its "keys and values" for a position are a hash of all the tokens up to it, and its logprobs are a function
 * of that hash. Each row checks every earlier position through its page table, so a page that was lost,
 * shared wrongly or overwritten shows at once. Plans pass through the wire format and the shards' own slot
 * table. */
#pragma once

#include "tests/unit/unit.h"

#include "checkpoint/adapter_config.h"
#include "coordinator/schedule/scheduler.h"
#include "shard/serve/slots.h"

enum {
    VOCABULARY = 5,
    CONTEXT = 96,
    MAX_SLOTS = 8,
    MAX_PAGES = 40,
    MAX_IN_FLIGHT = 3,
    MAX_PLANS = 2 * MAX_IN_FLIGHT,
    MAX_CELLS = 6,
    CELL_ROWS = 9,
};

struct shard_model {
    struct scheduler_limits limits;
    struct scheduler *scheduler;
    struct slots *slots;
    struct plan received;
    struct {
        uint64_t hash;
        int32_t token;
    } kv[MAX_PAGES * KV_PAGE_TOKENS];
    int32_t stored[MAX_CELLS * CELL_ROWS]; /* a supplied row is four bytes, which count as a token */
    uint64_t logits[MAX_SLOTS];            /* by draw */
    int32_t last_sampled[MAX_SLOTS];
    uint64_t counted[MAX_SLOTS]; /* the hash of the tokens that penalties know of */
    struct sample results[MAX_PLANS][MAX_SLOTS];
    uint64_t sent;
    uint64_t answered;
    int64_t rows;
    int64_t admissions;
    int64_t copies;
    int64_t deferrals;
};

struct dice {
    uint64_t seed;
    uint64_t thrown;
};

static inline int32_t pick(struct dice *dice, int32_t lowest, int32_t highest)
{
    return lowest + (int32_t)(random_at(dice->seed, dice->thrown++) % (uint64_t)(highest - lowest + 1));
}

static inline struct scheduler_limits pick_limits(struct dice *dice)
{
    struct scheduler_limits limits = {.prefix_caching = pick(dice, 0, 3) != 0};
    limits.slots = pick(dice, 1, MAX_SLOTS);
    limits.rows = pick(dice, 1, 70);
    limits.pages = pick(dice, CONTEXT / KV_PAGE_TOKENS, pick(dice, 0, 1) ? 12 : MAX_PAGES);
    limits.steps_in_flight = pick(dice, 1, MAX_IN_FLIGHT);
    limits.stages = pick(dice, 1, limits.steps_in_flight);
    limits.has_slow_steps = limits.stages == 1 && pick(dice, 0, 1);
    return limits;
}

static inline void shard_model_open(struct shard_model *model, struct scheduler_limits limits)
{
    struct link_ready ready = {
        .kv_pages = limits.pages, .max_context = CONTEXT, .max_rows = limits.rows, .store = limits.store};
    *model = (struct shard_model){.limits = limits,
                                  .scheduler = scheduler_create(limits),
                                  .slots = slots_create(limits.slots, &ready, VOCABULARY, ADAPTER_MAX_SLOTS)};
}

static inline void shard_model_close(struct shard_model *model)
{
    scheduler_destroy(model->scheduler);
    slots_destroy(model->slots);
    plan_free(&model->received);
}

/* The likeliest token. The others follow it in order of id. */
static inline int32_t next_token(uint64_t hash)
{
    return (int32_t)(hash % VOCABULARY);
}

/* It takes the likeliest token that the mask allows and that has no bias. */
static inline struct sample shard_model_draw(uint64_t hash, const struct batch_draw *draw)
{
    struct sample sample = {.chosen.token = SAMPLE_NOT_A_NUMBER};
    float logprob = 0;
    for (int32_t place = 0; place < VOCABULARY; place++) {
        logprob -= (float)(random_at(hash, (uint64_t)place) % 1000 + 1) / 1000;
        struct token_logprob entry = {(next_token(hash) + place) % VOCABULARY, logprob};
        bool allowed = (!draw->mask || mask_allows(draw->mask, entry.token)) &&
                       (draw->bias_count == 0 || draw->biases[0].token != entry.token);
        if (draw->is_given ? entry.token == draw->given_token : allowed && sample.chosen.token < 0)
            sample.chosen = entry;
        if (place < draw->sampling.logprobs)
            sample.top[sample.top_count++] = entry;
    }
    return sample;
}

static inline void shard_model_copy(struct shard_model *model)
{
    const struct page_copy *copies = model->received.copies.items;
    for (size_t i = 0; i < model->received.copies.count; i++, model->copies++) {
        for (size_t other = 0; other < model->received.copies.count; other++)
            assert_int_not_equal(copies[i].target, copies[other].source);
        memcpy(&model->kv[(size_t)copies[i].target * KV_PAGE_TOKENS],
               &model->kv[(size_t)copies[i].source * KV_PAGE_TOKENS], KV_PAGE_TOKENS * sizeof *model->kv);
    }
}

static inline void shard_model_store(struct shard_model *model, const struct plan *plan)
{
    int32_t tiles = 0;
    for (size_t i = 0; i < plan->deliveries.count; i++) {
        const struct plan_delivery *delivery = &plan->deliveries.items[i];
        assert_int_equal(delivery->size, delivery->header.rows.count * sizeof *model->stored);
        memcpy(model->stored + delivery->header.rows.first, delivery->data, delivery->size);
        tiles += delivery->header.kind == ATTACHMENT_TILE;
    }
    assert_in_range(tiles, 0, model->limits.store.tiles_per_step);
}

static inline void shard_model_forward(struct shard_model *model, const struct batch *batch,
                                       const struct batch_run *run)
{
    uint64_t hash = 0;
    for (int32_t position = 0; position < run->first_position + run->row_count; position++) {
        int32_t place = batch->pages[run->first_page + position / KV_PAGE_TOKENS] * KV_PAGE_TOKENS +
                        position % KV_PAGE_TOKENS;
        if (position >= run->first_position) {
            int32_t row = run->first_row + position - run->first_position;
            int32_t token = batch->tokens[row];
            token = token < VOCABULARY ? token : model->stored[token - VOCABULARY];
            assert_int_equal(batch->kv_rows[row], place);
            assert_true(token >= 0 || model->limits.stages == 1);
            model->kv[place].token = token < 0 ? model->last_sampled[BATCH_LAST_SAMPLED(token)] : token;
            model->kv[place].hash = random_at(hash, (uint64_t)model->kv[place].token);
        }
        hash = random_at(hash, (uint64_t)model->kv[place].token);
        assert_int_equal(model->kv[place].hash, hash);
    }
}

static inline struct sample shard_model_sample(struct shard_model *model, uint64_t hash,
                                               const struct batch_draw *draw)
{
    struct sample sample = shard_model_draw(hash, draw);
    if (draw->is_given)
        return sample;
    model->last_sampled[draw->slot] = sample.chosen.token;
    uint64_t *counted = &model->counted[draw->slot];
    for (int32_t i = 0; draw->history && i < draw->position; i++)
        *counted = random_at(i == 0 ? 0 : *counted, (uint64_t)draw->history[i]);
    assert_true(*counted == hash || !sampling_penalizes(draw->sampling));
    *counted = random_at(*counted, (uint64_t)sample.chosen.token);
    return sample;
}

/* Runs the scheduler's next plan, if it has one. */
static inline bool shard_model_step(struct shard_model *model)
{
    const struct plan *plan = scheduler_plan(model->scheduler);
    if (!plan)
        return false;
    struct buffer frame = {0};
    plan_write(plan, &frame);
    assert_true(plan_read(&model->received, (struct link_reader){frame.data + sizeof(struct link_header),
                                                                 frame.length - sizeof(struct link_header)}));
    buffer_free(&frame);
    const struct batch *batch = slots_apply(model->slots, &model->received);
    assert_in_range(batch->row_count, plan->late_masks.count == 0, model->limits.rows);
    model->deferrals += plan->defers_draws;
    model->admissions += (int64_t)plan->admissions.count;
    model->rows += batch->row_count;
    shard_model_store(model, plan);
    shard_model_copy(model);
    for (int32_t i = 0; i < batch->run_count; i++)
        shard_model_forward(model, batch, &batch->runs[i]);
    for (int32_t i = 0; i < batch->draw_count; i++) {
        if (batch->row_count > 0)
            model->logits[i] = model->kv[batch->kv_rows[batch->draw_rows[i]]].hash;
        if (batch->draws[i].slot != BATCH_DEFERRED)
            model->results[model->sent % MAX_PLANS][i] =
                shard_model_sample(model, model->logits[i], &batch->draws[i]);
    }
    model->sent++;
    return true;
}

/* The oldest result that has not been taken, or NULL. */
static inline const struct sample *shard_model_result(struct shard_model *model)
{
    if (model->answered == model->sent)
        return NULL;
    assert_true(scheduler_expected_samples(model->scheduler, model->answered) >= 0);
    return model->results[model->answered++ % MAX_PLANS];
}
