/* A model of the shards, for tests of what plans their work.
 *
 * Its "keys and values" for a position are a hash of all the tokens up to it, and its logprobs are a function
 * of that hash. Each row checks every position that it sees in each of its page tables, so a page that was
 * lost, shared wrongly or overwritten shows at once. A recurrent state is the same hash, and each row
 * compares the two. Plans pass through the wire format and the shards' own slot table. */
#pragma once

#include "tests/unit/unit.h"

#include "checkpoint/adapter_config.h"
#include "coordinator/schedule/scheduler.h"
#include "kernels/adjustments.h"
#include "shard/serve/slots.h"
#include "tests/unit/cache_audit.h"

enum {
    VOCABULARY = 5,
    CONTEXT = 96,
    MAX_SLOTS = 8,
    MAX_DRAWS = 3 * MAX_SLOTS,
    MAX_PAGES = 40, /* for each page table */
    MAX_TABLES = 7,
    MAX_STATE_SLOTS = 4 * MAX_SLOTS,
    MAX_IN_FLIGHT = 3,
    MAX_PLANS = 2 * MAX_IN_FLIGHT,
    MAX_CELLS = 6,
    CELL_ROWS = 9,
};

struct shard_model {
    struct scheduler_limits limits;
    struct scheduler *scheduler;
    struct slots *slots[AUDIT_MAX_TEAM];
    struct batch batch; /* of a whole team, with the pages numbered as in a plan */
    int32_t pages[MAX_SLOTS * MAX_TABLES * CONTEXT / KV_PAGE_TOKENS];
    int32_t kv_rows[MAX_SLOTS * MAX_TABLES * CONTEXT];
    struct plan received;
    struct {
        uint64_t hash;
        int32_t token;
        int32_t table;
    } kv[AUDIT_MAX_TEAM * MAX_TABLES * MAX_PAGES * KV_PAGE_TOKENS];
    uint64_t states[MAX_STATE_SLOTS];
    uint64_t row_hashes[CONTEXT];
    int32_t stored[MAX_CELLS * CELL_ROWS]; /* a supplied row is four bytes, which count as a token */
    uint64_t logits[MAX_DRAWS];            /* by draw */
    int32_t last_sampled[MAX_SLOTS];
    uint64_t counted[MAX_SLOTS]; /* the hash of the tokens that penalties know of */
    struct sample results[MAX_PLANS][MAX_DRAWS];
    struct token_logprob lists[MAX_PLANS * MAX_DRAWS][VOCABULARY]; /* of those */
    uint64_t sent;
    uint64_t answered;
    int64_t rows;
    int64_t admissions;
    int64_t copies;
    int64_t deferrals;
    int64_t state_copies;
    int64_t snapshots;   /* written beside a target */
    int64_t state_moves; /* runs that left their source as it was */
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
    limits.draws = pick(dice, limits.slots, MAX_DRAWS);
    limits.speculation.depth = pick(dice, 0, SAMPLING_MAX_PROPOSALS);
    limits.speculation.device = (enum step_cost_kind)pick(dice, STEP_COST_CPU, STEP_COST_GPU_EXPERTS);
    return limits;
}

/* One or two windows, with or without full layers. The pool is often the smallest that holds one sequence. */
static inline struct scheduler_limits pick_limits_with_windows(struct dice *dice)
{
    struct scheduler_limits limits = pick_limits(dice);
    limits.groups = (struct cache_groups){pick(dice, 2, 3), .items = {{.kind = CACHE_FULL}}};
    limits.groups.items[0].tables = pick(dice, 0, 2);
    for (int32_t group = 1; group < limits.groups.count; group++) {
        limits.groups.items[group] = (struct cache_group){CACHE_WINDOW, .window = pick(dice, 2, 25 * group)};
        limits.groups.items[group].tables = pick(dice, 1, 4 - group);
    }
    int32_t least = (int32_t)cache_groups_most_pages(&limits.groups, CONTEXT, KV_PAGE_TOKENS);
    int32_t most[] = {least, 2 * least, MAX_PAGES * cache_groups_tables(&limits.groups)};
    limits.pages = pick(dice, least, most[pick(dice, 0, 2)]);
    return limits;
}

/* The pool is often the smallest that holds one sequence. */
static inline struct scheduler_limits pick_limits_with_teams(struct dice *dice)
{
    struct scheduler_limits limits = pick(dice, 0, 1) ? pick_limits(dice) : pick_limits_with_windows(dice);
    if (limits.groups.count == 0)
        limits.groups = cache_groups_plain();
    limits.groups.team_shards = pick(dice, 2, AUDIT_MAX_TEAM);
    int32_t least = (int32_t)cache_groups_most_pages(&limits.groups, CONTEXT, KV_PAGE_TOKENS);
    limits.pages = pick(dice, least, least * pick(dice, 1, 4));
    return limits;
}

/* State slots are often too few for all sequences, or for any snapshot. */
static inline struct scheduler_limits pick_limits_with_states(struct dice *dice)
{
    struct scheduler_limits limits = pick(dice, 0, 3) ? pick_limits(dice) : pick_limits_with_windows(dice);
    limits.state_slots = pick(dice, 1, pick(dice, 0, 1) ? MAX_SLOTS : MAX_STATE_SLOTS);
    return limits;
}

/* Limits that name no cache groups get the plain ones. */
static inline void shard_model_open(struct shard_model *model, struct scheduler_limits limits)
{
    limits.context = CONTEXT;
    limits.draws = MAX(limits.draws, limits.slots);
    if (limits.groups.count == 0)
        limits.groups = cache_groups_plain();
    struct link_ready ready = {.kv_pages = limits.pages,
                               .groups = limits.groups,
                               .state_slots = limits.state_slots,
                               .max_context = CONTEXT,
                               .max_rows = limits.rows,
                               .max_draws = limits.draws,
                               .store = limits.store};
    *model = (struct shard_model){.limits = limits, .scheduler = scheduler_create(limits)};
    for (; ready.team_place < cache_groups_team(&limits.groups); ready.team_place++)
        model->slots[ready.team_place] = slots_create(limits.slots, &ready, VOCABULARY, ADAPTER_MAX_SLOTS);
}

static inline void shard_model_close(struct shard_model *model)
{
    scheduler_destroy(model->scheduler);
    for (int32_t member = 0; member < cache_groups_team(&model->limits.groups); member++)
        slots_destroy(model->slots[member]);
    plan_free(&model->received);
}

/* The likeliest token. The others follow it in order of id. */
static inline int32_t next_token(uint64_t hash)
{
    return (int32_t)(hash % VOCABULARY);
}

/* It takes the likeliest token that the mask allows and that has no bias. `top` may be NULL. */
static inline struct sample shard_model_draw(uint64_t hash, const struct batch_draw *draw,
                                             struct token_logprob *top)
{
    struct sample sample = {.chosen.token = SAMPLE_NOT_A_NUMBER, .top = top};
    float logprob = 0;
    for (int32_t place = 0; place < VOCABULARY; place++) {
        logprob -= (float)(random_at(hash, (uint64_t)place) % 1000 + 1) / 1000;
        struct token_logprob entry = {(next_token(hash) + place) % VOCABULARY, logprob};
        bool allowed = (!draw->mask || mask_allows(draw->mask, entry.token)) &&
                       (draw->bias_count == 0 || draw->biases[0].token != entry.token);
        if (draw->is_given ? entry.token == draw->given_token : allowed && sample.chosen.token < 0)
            sample.chosen = entry;
        if (top && place < draw->sampling.logprobs)
            sample.top[sample.top_count++] = entry;
    }
    return sample;
}

static inline void shard_model_copy(struct shard_model *model, const struct plan *plan)
{
    for (size_t i = 0; i < plan->state_copies.count; i++, model->state_copies++)
        model->states[plan->state_copies.items[i].target] = model->states[plan->state_copies.items[i].source];
    const struct page_copy *copies = plan->copies.items;
    for (size_t i = 0; i < plan->copies.count; i++, model->copies++) {
        for (size_t other = 0; other < plan->copies.count; other++)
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

static inline int32_t shard_model_token(const struct shard_model *model, int32_t token)
{
    token = token < VOCABULARY ? token : model->stored[token - VOCABULARY];
    assert_true(token >= 0 || model->limits.stages == 1);
    return token < 0 ? model->last_sampled[BATCH_LAST_SAMPLED(token)] : token;
}

/* A window's first hash is taken on trust, but the rows' hashes follow from it, and tests know those. */
static inline void shard_model_layer(struct shard_model *model, const struct batch *batch,
                                     const struct batch_run *run, int32_t table, int32_t first, bool stores)
{
    uint64_t hash = 0;
    for (int32_t position = first; position < run->first_position + run->row_count; position++) {
        int32_t entry = batch_first_page(batch, run) + position / KV_PAGE_TOKENS;
        assert_in_range(entry, 0, batch->page_count - 1);
        int32_t place = batch->pages[entry] * KV_PAGE_TOKENS + position % KV_PAGE_TOKENS;
        int32_t row = run->first_row + position - run->first_position;
        if (stores && position >= run->first_position) {
            assert_int_equal(batch->kv_rows[row], place);
            model->kv[place].table = table;
            model->kv[place].token = shard_model_token(model, batch->tokens[row]);
            model->kv[place].hash = random_at(hash, (uint64_t)model->kv[place].token);
            if (table == 0)
                model->row_hashes[row] = model->kv[place].hash;
        }
        hash = position > 0 && position == first ? model->kv[place].hash
                                                 : random_at(hash, (uint64_t)model->kv[place].token);
        assert_true(model->kv[place].table == table && model->kv[place].hash == hash);
        assert_true(position < run->first_position || model->row_hashes[row] == hash);
    }
}

static inline void shard_model_attend(struct shard_model *model, const struct batch *batch,
                                      const struct batch_run *run, bool stores)
{
    const struct cache_groups *groups = &model->limits.groups;
    int32_t table = 0;
    for (const struct cache_group *group = groups->items; group < groups->items + groups->count; group++) {
        for (int32_t i = 0; i < group->tables; i++, table++) {
            struct batch own = batch_of_table(batch, table);
            shard_model_layer(model, &own, run, table, first_seen_by(group, run->first_position), stores);
        }
    }
}

/* Call it once the run's rows have their hashes. */
static inline void shard_model_recur(struct shard_model *model, const struct batch *batch,
                                     const struct batch_run *run)
{
    struct batch_state slots = batch->states[run - batch->runs];
    uint64_t hash = slots.source < 0 ? 0 : model->states[slots.source];
    for (int32_t i = 0; i < run->row_count; i++) {
        hash = random_at(hash, (uint64_t)shard_model_token(model, batch->tokens[run->first_row + i]));
        assert_true(hash == model->row_hashes[run->first_row + i]);
        if (slots.snapshot >= 0 && i + 1 == slots.snapshot_rows)
            model->states[slots.snapshot] = hash;
    }
    model->states[slots.target] = hash;
    model->snapshots += slots.snapshot >= 0;
    model->state_moves += slots.source >= 0 && slots.source != slots.target;
}

static inline void shard_model_forward(struct shard_model *model, const struct batch *batch,
                                       const struct batch_run *run)
{
    shard_model_attend(model, batch, run, true);
    if (model->limits.state_slots > 0)
        shard_model_recur(model, batch, run);
}

/* `sample` and `draw` point into their step's arrays. */
static inline void shard_model_sample(struct shard_model *model, uint64_t hash, const struct batch_draw *draw,
                                      struct sample *sample)
{
    *sample = shard_model_draw(hash, draw, model->lists[sample - model->results[0]]);
    if (draw->is_given || !draw_is_accepted(draw, sample))
        return;
    model->last_sampled[draw->slot] = sample->chosen.token;
    uint64_t *counted = &model->counted[draw->slot];
    for (int32_t i = 0; draw->history && i < draw->position; i++)
        *counted = random_at(i == 0 ? 0 : *counted, (uint64_t)draw->history[i]);
    assert_true(*counted == hash || !sampling_penalizes(draw->sampling));
    *counted = random_at(*counted, (uint64_t)sample->chosen.token);
}

/* The team's number for what its members call `own`, in units of which a page has `per_page`. One member
 * holds it, or else all do, and the model then follows one of them. */
static inline int32_t shard_model_join(const struct shard_model *model, const int32_t *own, int32_t per_page)
{
    int32_t team = cache_groups_team(&model->limits.groups);
    int32_t holder = model->limits.rows % team;
    int32_t holders = 0;
    for (int32_t member = 0; member < team; member++) {
        holders += own[member] >= 0;
        holder = own[holder] < 0 ? member : holder;
    }
    assert_true(holders == 1 || holders == team);
    return (own[holder] / per_page * team + holder) * per_page + own[holder] % per_page;
}

static inline const struct batch *shard_model_apply(struct shard_model *model)
{
    int32_t team = cache_groups_team(&model->limits.groups);
    const struct batch *batches[AUDIT_MAX_TEAM] = {slots_apply(model->slots[0], &model->received)};
    if (team == 1)
        return batches[0];
    for (int32_t member = 1; member < team; member++)
        batches[member] = slots_apply(model->slots[member], &model->received);
    model->batch = *batches[0];
    int32_t own[AUDIT_MAX_TEAM] = {0};
    for (int32_t i = 0; i < model->batch.page_count; i++) {
        for (int32_t member = 0; member < team; member++)
            own[member] = batches[member]->pages[i];
        model->pages[i] = shard_model_join(model, own, 1);
    }
    for (int32_t i = 0; i < model->batch.row_count * cache_groups_tables(&model->limits.groups); i++) {
        for (int32_t member = 0; member < team; member++)
            own[member] = batches[member]->kv_rows[i];
        model->kv_rows[i] = shard_model_join(model, own, KV_PAGE_TOKENS);
    }
    model->batch.pages = model->pages;
    model->batch.kv_rows = model->kv_rows;
    return &model->batch;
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
    const struct batch *batch = shard_model_apply(model);
    assert_in_range(batch->row_count, plan->late_masks.count == 0, model->limits.rows);
    audit_cache(model->scheduler, plan, batch);
    model->deferrals += plan->defers_draws;
    model->admissions += (int64_t)plan->admissions.count;
    model->rows += batch->row_count;
    shard_model_store(model, plan);
    shard_model_copy(model, &model->received);
    for (int32_t i = 0; i < batch->run_count; i++)
        shard_model_forward(model, batch, &batch->runs[i]);
    /* A real layer stores all rows before any attends, so a later run must not have spoiled an earlier one.
     */
    for (int32_t i = 0; i < batch->run_count; i++)
        shard_model_attend(model, batch, &batch->runs[i], false);
    for (int32_t i = 0; i < batch->draw_count; i++) {
        if (batch->row_count > 0)
            model->logits[i] = model->kv[batch->kv_rows[batch->draw_rows[i]]].hash;
        if (batch->draws[i].slot != BATCH_DEFERRED)
            shard_model_sample(model, model->logits[i], &batch->draws[i],
                               &model->results[model->sent % MAX_PLANS][i]);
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
