/* The scheduler and the page pool under seeded random load, against a model of the shards. */
#include "tests/unit/shard_model.h"

#include <stdlib.h>

#include "coordinator/schedule/page_pool.h"

enum {
    REQUESTS = 60
};

struct request {
    struct sequence sequence;
    struct world *world;
    uint64_t hash; /* of its tokens so far */
    uint32_t mask;
    bool live;
};

struct world {
    struct dice dice;
    struct shard_model shards;
    struct request requests[REQUESTS];
    int arrived;
    int live;
    int64_t cached_tokens;
};

static struct scheduler_limits roomy_limits(int32_t rows, int32_t stages, int32_t steps_in_flight,
                                            bool prefix_caching)
{
    return (struct scheduler_limits){.slots = MAX_SLOTS,
                                     .rows = rows,
                                     .pages = MAX_PAGES,
                                     .stages = stages,
                                     .steps_in_flight = steps_in_flight,
                                     .prefix_caching = prefix_caching,
                                     .store = {MAX_CELLS, CELL_ROWS, 1}};
}

static void leave(struct request *request)
{
    scheduler_remove(request->world->shards.scheduler, &request->sequence);
    free(request->sequence.tokens.items);
    span_list_free(request->sequence.spans);
    request->world->cached_tokens += request->sequence.cached_tokens;
    request->world->live--;
    request->live = false;
}

/* Like a grammar's, the mask depends on all the tokens so far. */
static void steer(struct request *request)
{
    uint32_t mask = 1 + (uint32_t)(random_at(request->hash, 0) % 3) * 12;
    request->sequence.masks.changed |= mask != request->mask;
    request->mask = mask;
}

static void start_steering(struct request *request)
{
    request->sequence.steering = STEER_MASKS;
    request->sequence.masks = (struct sequence_masks){.usual = &request->mask, .words = 1};
    steer(request);
}

static void on_token(struct sequence *sequence, const struct sample *sample)
{
    struct request *request = (struct request *)sequence;
    assert_true(request->live);
    struct batch_draw draw = {.mask = sequence->masks.usual};
    assert_int_equal(sample->chosen.token, shard_model_draw(request->hash, &draw).chosen.token);
    request->hash = random_at(request->hash, (uint64_t)sample->chosen.token);
    if (sequence->steering == STEER_MASKS)
        steer(request);
    bool end_token = sequence->sampling.key && request->hash % 41 == 0;
    if ((int32_t)sequence->tokens.count == sequence->max_length || end_token)
        leave(request);
}

/* The first `shared` tokens are the same for every prompt of one theme. */
static struct request *arrive(struct world *world, int32_t length, int32_t shared, uint64_t theme,
                              int32_t max_length, uint64_t salt)
{
    struct request *request = &world->requests[world->arrived++];
    *request = (struct request){
        .sequence = {.max_length = max_length, .cache_salt = salt}, .world = world, .live = true};
    for (int32_t i = 0; i < length; i++) {
        int32_t token =
            i < shared ? next_token(random_at(theme, (uint64_t)i)) : pick(&world->dice, 0, VOCABULARY - 1);
        ARRAY_PUSH(&request->sequence.tokens, token);
        request->hash = random_at(request->hash, (uint64_t)token);
    }
    scheduler_add(world->shards.scheduler, &request->sequence);
    world->live++;
    return request;
}

/* Fills the prompt from `position` on with attachments, with a token after each. Those of one `content` are
 * the same. */
static void attach(struct request *request, int32_t position, enum attachment_kind kind, int32_t rows,
                   int32_t content)
{
    struct sequence *sequence = &request->sequence;
    int32_t inputs[CONTEXT];
    memcpy(inputs, sequence->tokens.items, sequence->tokens.count * sizeof *inputs);
    ARRAY(struct span) spans = {0};
    for (; position + rows <= (int32_t)sequence->tokens.count; position += rows + 1) {
        int32_t *own = inputs + position;
        for (int32_t row = 0; row < rows; row++)
            own[row] = VOCABULARY + (content * CONTEXT + (int32_t)spans.count) * CONTEXT + row;
        ARRAY_PUSH(&spans, (struct span){position, kind == ATTACHMENT_TILE
                                                       ? attachment_of_tile(own, rows * sizeof *own, rows)
                                                       : attachment_of_vectors((void *)own, rows, 1)});
    }
    sequence->spans = (struct span_list){spans.items, (int32_t)spans.count};
    request->hash = 0;
    for (size_t i = 0; i < sequence->tokens.count; i++)
        request->hash = random_at(request->hash, (uint64_t)inputs[i]);
}

static void attach_at_random(struct request *request, struct dice *dice)
{
    bool tiles = pick(dice, 0, 1);
    int32_t position = pick(dice, 0, 1) * 7;
    attach(request, position, tiles ? ATTACHMENT_TILE : ATTACHMENT_VECTORS, tiles ? CELL_ROWS : 20,
           pick(dice, 0, 1));
}

static bool plan_once(struct world *world)
{
    return shard_model_step(&world->shards);
}

static bool answer_once(struct world *world)
{
    const struct sample *samples = shard_model_result(&world->shards);
    if (samples)
        scheduler_complete(world->shards.scheduler, samples, on_token);
    return samples;
}

static void drain(struct world *world)
{
    while (world->live > 0)
        assert_true(plan_once(world) || answer_once(world));
    assert_int_equal(scheduler_counts(world->shards.scheduler).pages_used, 0);
}

UNIT_TEST(random_loads_give_each_sequence_its_own_tokens)
{
    uint64_t preemptions = 0;
    int64_t cached_tokens = 0;
    int64_t deferrals = 0;
    for (uint64_t seed = 0; seed < 300; seed++) {
        struct world world = {.dice.seed = random_at(0, seed)};
        struct scheduler_limits limits = pick_limits(&world.dice);
        limits.store = (struct store_shape){1 + (int32_t)(seed / 2 % MAX_CELLS), CELL_ROWS, 1 + seed % 5 / 3};
        shard_model_open(&world.shards, limits);
        while (world.arrived < REQUESTS) {
            int32_t action = pick(&world.dice, 0, 39);
            if (action == 0) {
                int32_t length = pick(&world.dice, 1, world.arrived % 3 ? CONTEXT / 4 : CONTEXT - 1);
                int32_t shared = pick(&world.dice, 0, CONTEXT);
                int32_t theme = pick(&world.dice, 0, 2);
                struct request *request = arrive(&world, length, shared, (uint64_t)theme,
                                                 pick(&world.dice, length + 1, CONTEXT), 0);
                request->sequence.sampling.key = 1;
                if (seed % 2 && pick(&world.dice, 0, 2))
                    attach_at_random(request, &world.dice);
                if (seed % 3 == 0 && pick(&world.dice, 0, 1))
                    start_steering(request);
            } else if (action == 1 && world.arrived > 0) {
                struct request *request = &world.requests[pick(&world.dice, 0, world.arrived - 1)];
                if (request->live)
                    leave(request);
            } else {
                (action % 2 ? plan_once : answer_once)(&world);
            }
            struct scheduler_counts counts = scheduler_counts(world.shards.scheduler);
            assert_int_equal(counts.running + counts.waiting, world.live);
        }
        drain(&world);
        preemptions += scheduler_counts(world.shards.scheduler).preemptions;
        cached_tokens += world.cached_tokens;
        deferrals += world.shards.deferrals;
        assert_true(limits.prefix_caching || world.cached_tokens == 0);
        shard_model_close(&world.shards);
    }
    assert_true(preemptions > 1000 && cached_tokens > 10000 && deferrals > 1000);
}

UNIT_TEST(a_prefix_that_arrives_together_is_computed_once_per_salt)
{
    struct world world = {0};
    shard_model_open(&world.shards, roomy_limits(40, 1, 2, true));
    for (int i = 0; i < 6; i++)
        arrive(&world, 70, 64, 0, 71, i % 2);
    drain(&world);
    assert_int_equal(world.shards.rows, 2 * 64 + 6 * 6);
    assert_int_equal(world.cached_tokens, 4 * 64);
    shard_model_close(&world.shards);
}

UNIT_TEST(pages_are_shared_only_by_equal_tiles_and_a_tile_is_encoded_once)
{
    struct world world = {0};
    shard_model_open(&world.shards, roomy_limits(70, 1, 2, true));
    for (int i = 0; i < 3; i++)
        attach(arrive(&world, 34, 34, 0, 35, 0), 2, ATTACHMENT_TILE, CELL_ROWS, i / 2);
    drain(&world);
    assert_int_equal(world.cached_tokens, 2 * KV_PAGE_TOKENS);
    attach(arrive(&world, 36, 0, 0, 37, 0), 4, ATTACHMENT_TILE, CELL_ROWS, 0);
    drain(&world);
    assert_int_equal(scheduler_counts(world.shards.scheduler).tiles_encoded, 2 * 3);
    shard_model_close(&world.shards);
}

UNIT_TEST(text_gets_a_step_for_each_tile_of_an_image)
{
    struct world world = {0};
    shard_model_open(&world.shards, roomy_limits(CONTEXT, 1, 1, true));
    for (int i = 0; i < 2; i++)
        attach(arrive(&world, 80, 0, 0, 81, 0), 0, ATTACHMENT_TILE, CELL_ROWS, i);
    struct request *text = arrive(&world, 2, 0, 0, 50, 0);
    for (size_t step = 1; step <= 16; step++) {
        assert_true(plan_once(&world) && answer_once(&world));
        assert_int_equal(text->sequence.tokens.count, 2 + step);
    }
    assert_int_equal(world.live, 1);
    drain(&world);
    shard_model_close(&world.shards);
}

UNIT_TEST(an_image_that_was_seen_before_does_not_wait_for_the_tower)
{
    struct world world = {0};
    shard_model_open(&world.shards, roomy_limits(CONTEXT, 1, 1, false));
    attach(arrive(&world, 20, 0, 0, 21, 0), 0, ATTACHMENT_TILE, CELL_ROWS, 0);
    drain(&world);
    attach(arrive(&world, 80, 0, 0, 81, 0), 0, ATTACHMENT_TILE, CELL_ROWS, 1);
    struct request *again = arrive(&world, 20, 0, 0, 21, 0);
    attach(again, 0, ATTACHMENT_TILE, CELL_ROWS, 0);
    assert_true(plan_once(&world) && answer_once(&world) && !again->live);
    drain(&world);
    shard_model_close(&world.shards);
}

UNIT_TEST(decoding_shares_each_step_with_a_long_prompt)
{
    struct world world = {0};
    shard_model_open(&world.shards, roomy_limits(10, 1, 1, false));
    struct request *decoding = arrive(&world, 2, 0, 0, 50, 0);
    assert_true(plan_once(&world) && answer_once(&world));
    arrive(&world, 90, 0, 0, 91, 0);
    for (size_t step = 1; step <= 10; step++) {
        assert_true(plan_once(&world) && answer_once(&world));
        assert_int_equal(decoding->sequence.tokens.count, 3 + step);
    }
    assert_int_equal(world.live, 1);
    drain(&world);
    shard_model_close(&world.shards);
}

UNIT_TEST(each_stage_gets_a_share_of_the_decoding)
{
    struct world world = {0};
    shard_model_open(&world.shards, roomy_limits(40, 3, 3, false));
    for (int i = 0; i < 6; i++)
        arrive(&world, 2, 0, 0, 20, 0);
    assert_true(plan_once(&world) && !plan_once(&world) && answer_once(&world));
    for (int step = 0; step < 12; step++) {
        assert_true((step < 3 || answer_once(&world)) && plan_once(&world));
        assert_int_equal(world.shards.received.runs.count, 2);
    }
    drain(&world);
    shard_model_close(&world.shards);
}

UNIT_TEST(rows_are_with_the_shards_while_masks_are_made)
{
    struct world world = {0};
    shard_model_open(&world.shards, roomy_limits(40, 1, 2, false));
    struct request *request = arrive(&world, 2, 0, 0, 20, 0);
    start_steering(request);
    for (size_t length = 2; length < 19; length++) {
        while (plan_once(&world))
            continue;
        assert_int_equal(world.shards.rows, length + 1);
        while (request->sequence.tokens.count == length)
            assert_true(answer_once(&world));
    }
    drain(&world);
    assert_int_equal(scheduler_counts(world.shards.scheduler).steps, 18);
    shard_model_close(&world.shards);
}

UNIT_TEST(the_least_recently_used_page_is_evicted_first)
{
    struct page_pool *pool = page_pool_create(3);
    struct page_key tokens[3] = {{.tokens = {1}}, {.tokens = {2}}, {.tokens = {3}}};
    for (int i = 0; i < 3; i++) {
        uint64_t prefix = page_pool_root(0);
        int32_t page = page_pool_take(pool);
        page_pool_publish(pool, page, &prefix, tokens[i]);
        page_pool_release(pool, page);
    }
    int32_t used_again = page_pool_find(pool, &(uint64_t){page_pool_root(0)}, tokens[0]);
    page_pool_share(pool, used_again);
    page_pool_release(pool, used_again);
    page_pool_take(pool);
    for (int i = 0; i < 3; i++)
        assert_int_equal(page_pool_find(pool, &(uint64_t){page_pool_root(0)}, tokens[i]) == NO_PAGE, i == 1);
    page_pool_destroy(pool);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_loads_give_each_sequence_its_own_tokens),
        cmocka_unit_test(a_prefix_that_arrives_together_is_computed_once_per_salt),
        cmocka_unit_test(pages_are_shared_only_by_equal_tiles_and_a_tile_is_encoded_once),
        cmocka_unit_test(text_gets_a_step_for_each_tile_of_an_image),
        cmocka_unit_test(an_image_that_was_seen_before_does_not_wait_for_the_tower),
        cmocka_unit_test(decoding_shares_each_step_with_a_long_prompt),
        cmocka_unit_test(each_stage_gets_a_share_of_the_decoding),
        cmocka_unit_test(rows_are_with_the_shards_while_masks_are_made),
        cmocka_unit_test(the_least_recently_used_page_is_evicted_first),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
