/* Forward-only tasks under seeded random load: whatever the chunks, cache hits and lost shards, each vector
 * is made of exactly its own positions.
 *
 * These sequences never grow past the pages that they were admitted with, so a lost shard is what preempts
 * one. */
#include "tests/unit/shard_model.h"

#include <stdlib.h>

#include "shard/serve/pooling.h"

enum {
    REQUESTS = 40
};

struct request {
    struct sequence sequence;
    struct world *world;
    float wanted[CONTEXT];
    bool live;
};

struct world {
    struct dice dice;
    struct model_config config;
    struct shard_model shards;
    struct pooling_input input;
    float totals[MAX_SLOTS];
    int32_t counts[MAX_SLOTS]; /* of the rows in `totals` */
    float results[MAX_PLANS][CONTEXT];
    struct request requests[REQUESTS];
    int live;
};

struct tally {
    int64_t finished, cached_tokens, shared_steps;
};
static struct tally seen;

/* Small enough that floats add them exactly. */
static float state_of(uint64_t hash)
{
    return (float)(hash % 1000);
}

static uint64_t hash_of(const int32_t *tokens, int32_t count)
{
    uint64_t hash = 0;
    for (int32_t i = 0; i < count; i++)
        hash = random_at(hash, (uint64_t)tokens[i]);
    return hash;
}

static float encoder_state(const int32_t *tokens, int32_t count, int32_t position, int32_t type)
{
    return state_of(random_at(hash_of(tokens, count), 2 * (uint64_t)position + (uint64_t)type));
}

static void open_shards(struct world *world, struct scheduler_limits limits)
{
    shard_model_open(&world->shards, limits);
    slots_destroy(world->shards.slots[0]);
    struct link_ready most = {.kv_pages = limits.pages,
                              .groups = world->shards.limits.groups,
                              .state_slots = limits.state_slots,
                              .max_context = CONTEXT,
                              .max_rows = CONTEXT};
    world->shards.slots[0] = slots_create(limits.slots, &most, VOCABULARY, 0);
}

static void leave(struct request *request)
{
    struct sequence *sequence = &request->sequence;
    scheduler_remove(request->world->shards.scheduler, sequence);
    seen.cached_tokens += sequence->progress.cached_tokens;
    sequence_pooling_destroy(sequence->request.pooling);
    free((void *)sequence->request.prompt);
    request->live = false;
    request->world->live--;
}

static void on_done(struct sequence *sequence)
{
    struct request *request = sequence->owner;
    assert_memory_equal(sequence->request.pooling->vectors, request->wanted,
                        sequence->request.pooling->count * sizeof(float));
    seen.finished++;
    leave(request);
}

static void work_out(struct request *request, const int32_t *tokens, int32_t length,
                     const struct pooling_request *asked)
{
    const struct model_config *config = &request->world->config;
    float states[CONTEXT];
    for (int32_t i = 0; i < length; i++)
        states[i] = config->encoder ? encoder_state(tokens, length, i,
                                                    asked->second_type_from && i >= asked->second_type_from)
                                    : state_of(hash_of(tokens, i + 1));
    if (task_takes_positions(&config->task)) {
        for (int32_t i = 0; i < asked->position_count; i++)
            request->wanted[i] = states[asked->positions[i]];
        return;
    }
    int32_t first = config->task.poolings[0] == POOLING_LAST ? length - 1 : MIN(asked->skipped, length - 1);
    for (int32_t i = first; i < length; i++)
        request->wanted[0] += states[i];
}

/* Prompts start alike, so that the cache has something to find. */
static void arrive(struct world *world, struct request *request)
{
    struct dice *dice = &world->dice;
    int32_t length = pick(dice, 1, pick(dice, 0, 1) ? CONTEXT : 12);
    int32_t *tokens = memory_new((size_t)length, sizeof *tokens);
    int32_t positions[CONTEXT];
    for (int32_t i = pick(dice, 0, length); i < length; i++)
        tokens[i] = pick(dice, 0, VOCABULARY - 1);
    struct pooling_request asked = {.positions = positions};
    asked.skipped = pick(dice, 0, length);
    asked.second_type_from = pick(dice, 0, length - 1);
    for (int32_t i = pick(dice, 0, length - 1); i < length; i += pick(dice, 1, 9))
        positions[asked.position_count++] = i;

    *request = (struct request){.world = world, .live = true};
    work_out(request, tokens, length, &asked);
    struct sequence_pooling *pooling = sequence_pooling_create(&world->config, &asked, tokens, &length);
    request->sequence = (struct sequence){.owner = request,
                                          .request.prompt = tokens,
                                          .request.prompt_length = length,
                                          .request.max_length = length + 1,
                                          .progress.scores_left = pooling->count - 1,
                                          .request.pooling = pooling,
                                          .request.priority = pick(dice, 0, 2)};
    scheduler_add(world->shards.scheduler, &request->sequence);
    world->live++;
}

static void run_rows(struct world *world, const struct batch *batch, float *states)
{
    for (const struct batch_run *run = batch->runs; run < batch->runs + batch->run_count; run++) {
        if (!world->config.encoder)
            shard_model_forward(&world->shards, batch, run);
        for (int32_t row = run->first_row; row < run->first_row + run->row_count; row++)
            states[row] = world->config.encoder
                              ? encoder_state(batch->tokens + run->first_row, run->row_count,
                                              batch->positions[row], batch->token_types[row])
                              : state_of(world->shards.kv[batch->kv_rows[row]].hash);
    }
}

static void step(struct world *world)
{
    struct shard_model *shards = &world->shards;
    const struct plan *plan = scheduler_plan(shards->scheduler);
    if (!plan)
        return;
    struct batch batch = *slots_apply(shards->slots[0], plan);
    pooling_input_apply(&world->input, plan, &batch);
    assert_true(batch.row_count <= shards->limits.rows || (world->config.encoder && batch.run_count == 1));
    assert_int_equal(batch.draw_count, 0);
    seen.shared_steps += batch.run_count > 1;
    shard_model_copy(shards, plan);
    float states[CONTEXT];
    run_rows(world, &batch, states);
    for (const struct batch_pool *pool = batch.pools; pool < batch.pools + batch.pool_count; pool++) {
        assert_true(pool->earlier == 0 || pool->earlier == world->counts[pool->slot]);
        float total = pool->earlier ? world->totals[pool->slot] : 0;
        for (int32_t i = 0; i < pool->row_count; i++)
            total += states[pool->first_row + i];
        *(pool->vector < 0 ? &world->totals[pool->slot]
                           : &world->results[shards->sent % MAX_PLANS][pool->vector]) = total;
        world->counts[pool->slot] = pool->earlier + pool->row_count;
    }
    shards->sent++;
}

static void lose_shards(struct world *world)
{
    for (struct request *request = world->requests; request < world->requests + REQUESTS; request++)
        if (request->live)
            scheduler_remove(world->shards.scheduler, &request->sequence);
    shard_model_close(&world->shards);
    open_shards(world, world->shards.limits);
    for (struct request *request = world->requests; request < world->requests + REQUESTS; request++)
        if (request->live)
            scheduler_add(world->shards.scheduler, &request->sequence);
}

static void live_through(uint64_t seed, bool encoder, struct task_config task)
{
    struct world *world = memory_new(1, sizeof *world);
    struct dice *dice = &world->dice;
    struct shard_model *shards = &world->shards;
    dice->seed = seed;
    world->config = (struct model_config){
        .max_context = CONTEXT, .task = task, .encoder = encoder, .embedding.token_types = 2};
    world->input = pooling_input_create(&world->config, CONTEXT);
    struct scheduler_limits limits =
        !encoder && seed % 2 ? pick_limits_with_windows(dice) : pick_limits(dice);
    limits.pages = encoder ? 0 : limits.pages;
    limits.state_slots = !encoder && seed % 3 == 0 ? pick(dice, 1, MAX_STATE_SLOTS) : 0;
    open_shards(world, limits);
    for (int arrived = 0, turns = 0; arrived < REQUESTS || world->live > 0; turns++) {
        assert_true(turns < 1000000);
        int32_t roll = pick(dice, 0, 199);
        struct request *some = &world->requests[pick(dice, 0, REQUESTS - 1)];
        if (roll < 40 && arrived < REQUESTS)
            arrive(world, &world->requests[arrived++]);
        else if (roll == 40 && arrived < REQUESTS)
            lose_shards(world);
        else if (roll == 41 && some->live)
            leave(some);
        else if (roll % 2)
            step(world);
        else if (shards->answered < shards->sent)
            scheduler_complete_vectors(shards->scheduler, world->results[shards->answered++ % MAX_PLANS], 1,
                                       on_done);
    }
    shard_model_close(&world->shards);
    pooling_input_free(&world->input);
    free(world);
}

static void try_each_task(bool encoder)
{
    static const struct task_config tasks[] = {
        {.kind = TASK_EMBED, .outputs = 1, .pooling_count = 1, .poolings = {POOLING_MEAN}},
        {.kind = TASK_EMBED, .outputs = 1, .pooling_count = 1, .poolings = {POOLING_LAST}},
        {.kind = TASK_CLASSIFY_TOKENS, .outputs = 1},
    };
    for (size_t i = 0; i < COUNT_OF(tasks); i++) {
        seen = (struct tally){0};
        for (uint64_t seed = 0; seed < 100; seed++)
            live_through(seed, encoder, tasks[i]);
        assert_true(seen.finished > 3000 && seen.shared_steps > 0);
        assert_int_equal(seen.cached_tokens > 0, !encoder);
    }
}

UNIT_TEST(a_decoders_vectors_survive_chunks_cache_hits_and_replay)
{
    try_each_task(false);
}

UNIT_TEST(an_encoders_sequences_run_whole_and_share_steps)
{
    try_each_task(true);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_decoders_vectors_survive_chunks_cache_hits_and_replay),
        cmocka_unit_test(an_encoders_sequences_run_whole_and_share_steps),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
