/* The scheduler and the page pool under seeded random load, against a model of the shards. */
#include "tests/unit/scheduler_world.h"

static void arrive_at_random(struct world *world, uint64_t seed)
{
    struct dice *dice = &world->dice;
    int32_t length = pick(dice, 1, world->arrived % 3 ? CONTEXT / 4 : CONTEXT - 1);
    int32_t shared = pick(dice, 0, CONTEXT);
    int32_t theme = pick(dice, 0, 2);
    world->priority = seed % 4 < 2 ? 0 : pick(dice, -1, 1);
    struct request *request =
        world->shards.limits.state_slots > 0 && world->arrived % 3 == 2
            ? arrive_as_next_turn(world)
            : arrive(world, length, shared, (uint64_t)theme, pick(dice, length + 1, CONTEXT), 0);
    request->sequence.request.sampling.key = 1;
    if (seed % 2 && pick(dice, 0, 2))
        attach_at_random(request, dice);
    if (seed % 3 == 0 && pick(dice, 0, 1))
        start_steering(request);
    request->drafts = seed % 7 < 3 && pick(dice, 0, 2);
}

/* How often the loads did what only some models do. */
struct tally {
    int64_t kept_proposals;
    int64_t state_copies;
    int64_t snapshots;
    int64_t state_moves;
};

static struct tally run_random_loads(struct scheduler_limits (*pick_some_limits)(struct dice *))
{
    uint64_t preemptions = 0;
    int64_t cached_tokens = 0;
    int64_t deferrals = 0;
    int64_t overtakings = 0;
    struct tally tally = {0};
    for (uint64_t seed = 0; seed < 300; seed++) {
        struct world world = {.dice.seed = random_at(0, seed)};
        struct scheduler_limits limits = pick_some_limits(&world.dice);
        limits.store = (struct store_shape){1 + (int32_t)(seed / 2 % MAX_CELLS), CELL_ROWS, 1 + seed % 5 / 3};
        if (seed % 7 < 4) { /* a tile then takes up to three cells */
            limits.store.cells += 2;
            limits.store.cell_rows /= 3;
        }
        shard_model_open(&world.shards, limits);
        while (world.arrived < REQUESTS) {
            int32_t action = pick(&world.dice, 0, 39);
            if (action == 0) {
                arrive_at_random(&world, seed);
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
        overtakings += world.overtakings;
        tally.kept_proposals += world.kept_proposals;
        tally.state_copies += world.shards.state_copies;
        tally.snapshots += world.shards.snapshots;
        tally.state_moves += world.shards.state_moves;
        deferrals += world.shards.deferrals;
        assert_true(limits.prefix_caching || world.cached_tokens == 0);
        shard_model_close(&world.shards);
    }
    assert_true(preemptions > 1000 && cached_tokens > 10000 && deferrals > 1000 && overtakings > 100);
    return tally;
}

UNIT_TEST(random_loads_give_each_sequence_its_own_tokens)
{
    assert_true(run_random_loads(pick_limits).kept_proposals > 1000);
}

UNIT_TEST(so_do_they_in_mixed_cache_groups)
{
    assert_true(run_random_loads(pick_limits_with_windows).kept_proposals > 1000);
}

UNIT_TEST(and_where_teams_divide_the_cache)
{
    assert_true(run_random_loads(pick_limits_with_teams).kept_proposals > 1000);
}

UNIT_TEST(and_with_recurrent_states)
{
    struct tally tally = run_random_loads(pick_limits_with_states);
    assert_true(tally.state_copies > 500 && tally.snapshots > 1000 && tally.state_moves > 1000);
    assert_true(tally.kept_proposals > 1000);
}

/* One table for full layers, if `full`, and two for a window of 17. */
static void open_with_window(struct world *world, int32_t full, int32_t pages)
{
    struct scheduler_limits limits = roomy_limits(CONTEXT, 1, 1, true);
    limits.groups = (struct cache_groups){2, .items = {{CACHE_FULL, .tables = full}, {CACHE_WINDOW, 17, 2}}};
    limits.pages = pages;
    shard_model_open(&world->shards, limits);
}

/* Runs a prompt of one theme alone. */
static int64_t tokens_cached_for(struct world *world, int32_t length, int32_t shared)
{
    int64_t before = world->cached_tokens;
    arrive(world, length, shared, 0, length + 1, 0);
    drain(world);
    return world->cached_tokens - before;
}

UNIT_TEST(a_prompt_longer_than_the_pool_is_read_in_chunks_and_hits_by_its_last_window)
{
    struct world world = {0};
    open_with_window(&world, 0, 3 * 2);
    assert_int_equal(tokens_cached_for(&world, 90, 90), 0);
    assert_int_equal(world.shards.sent, 3); /* of 48, 32 and 10 rows */
    assert_int_equal(tokens_cached_for(&world, 90, 90), 80);
    shard_model_close(&world.shards);
}

UNIT_TEST(a_hit_is_the_longest_prefix_that_every_group_can_serve)
{
    struct world world = {0};
    open_with_window(&world, 1, 6 + 3 * 2);
    assert_int_equal(tokens_cached_for(&world, 90, 90), 0);
    /* The full group has the first two blocks, and the window's have made room for later ones. */
    assert_int_equal(tokens_cached_for(&world, 33, 33), 0);
    /* Now the window has those two, and has lost the later ones to them. */
    assert_int_equal(tokens_cached_for(&world, 65, 65), 32);
    shard_model_close(&world.shards);

    open_with_window(&world, 1, MAX_PAGES);
    assert_int_equal(tokens_cached_for(&world, 90, 90), 0);
    assert_int_equal(tokens_cached_for(&world, 90, 48), 48);
    shard_model_close(&world.shards);
}

static void open_with_states(struct world *world, int32_t state_slots)
{
    struct scheduler_limits limits = roomy_limits(CONTEXT, 1, 2, true);
    limits.state_slots = state_slots;
    shard_model_open(&world->shards, limits);
}

/* Runs a prompt alone, and returns its cached tokens. */
static int32_t run_alone(struct world *world, const struct request *request)
{
    drain(world);
    return request->sequence.progress.cached_tokens;
}

UNIT_TEST(a_next_turn_finds_a_state_before_the_prompts_end_and_one_at_the_replys)
{
    struct world world = {0};
    open_with_states(&world, MAX_STATE_SLOTS);
    const struct request *turn = arrive(&world, 50, 0, 0, 86, 0);
    assert_int_equal(run_alone(&world, turn), 0);
    assert_true(world.shards.sent == 36 && world.shards.state_copies == 0 && world.shards.snapshots == 1);
    assert_int_equal(scheduler_counts(world.shards.scheduler).state_snapshots, 2);
    assert_int_equal(run_alone(&world, arrive_with(&world, 50, 50, turn->prompt, 51, 0)), 32);
    assert_int_equal(run_alone(&world, arrive_with(&world, 70, 46, turn->prompt, 71, 0)), 32);
    assert_int_equal(run_alone(&world, arrive_with(&world, 90, 86, turn->prompt, 91, 0)), 80);
    assert_int_equal(run_alone(&world, arrive_with(&world, 90, 86, turn->prompt, 91, 1)), 0);
    shard_model_close(&world.shards);
}

UNIT_TEST(a_shared_prefix_has_a_state_from_its_third_use_even_if_all_arrive_together)
{
    struct world world = {0};
    open_with_states(&world, MAX_STATE_SLOTS);
    for (int i = 0; i < 6; i++)
        arrive(&world, 90, 48, 0, 91, 0);
    drain(&world);
    assert_int_equal(world.cached_tokens, 4 * 48);
    /* The second use has left a state at its own end too. */
    assert_int_equal(run_alone(&world, arrive_with(&world, 90, 90, world.requests[1].prompt, 91, 0)), 80);
    shard_model_close(&world.shards);
}

UNIT_TEST(snapshots_give_way_to_running_sequences_and_outlast_a_batch_that_decodes)
{
    struct world world = {0};
    open_with_states(&world, 4);
    for (int i = 0; i < 3; i++)
        run_alone(&world, arrive(&world, 40, 40, i, 41, 0));
    assert_int_equal(run_alone(&world, arrive(&world, 40, 40, 0, 41, 0)), 32);
    for (int i = 0; i < 4; i++)
        arrive(&world, 2, 0, 0, 70, 0);
    assert_true(plan_once(&world));
    assert_int_equal(scheduler_counts(world.shards.scheduler).running, 3);
    leave(&world.requests[world.arrived - 1]);
    drain(&world);
    assert_int_equal(run_alone(&world, arrive(&world, 40, 40, 2, 41, 0)), 0);
    assert_int_equal(run_alone(&world, arrive(&world, 40, 40, 0, 41, 0)), 32);
    shard_model_close(&world.shards);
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
        assert_int_equal(text->sequence.progress.output.count, step);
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
        assert_int_equal(decoding->sequence.progress.output.count, 1 + step);
    }
    assert_int_equal(world.live, 1);
    drain(&world);
    shard_model_close(&world.shards);
}

UNIT_TEST(a_higher_priority_takes_the_next_step_from_a_prompt_that_is_half_read)
{
    struct world world = {0};
    struct scheduler_limits limits = roomy_limits(16, 1, 2, false);
    limits.has_slow_steps = true;
    shard_model_open(&world.shards, limits);
    struct request *patient = arrive(&world, 90, 0, 0, 91, 0);
    assert_true(plan_once(&world) && !plan_once(&world));
    world.priority = -1;
    struct request *urgent = arrive(&world, 16, 0, 0, 19, 0);
    assert_true(answer_once(&world) && plan_once(&world));
    assert_int_equal(rows_of(&world, urgent), 16);
    assert_true(plan_once(&world));
    assert_true(rows_of(&world, urgent) == 1 && rows_of(&world, patient) == 2);
    drain(&world);
    shard_model_close(&world.shards);
}

UNIT_TEST(short_prompts_share_with_long_ones_at_no_cost_in_steps)
{
    struct world world = {0};
    shard_model_open(&world.shards, roomy_limits(16, 1, 1, false));
    struct request *longest = arrive(&world, 93, 0, 0, 94, 0);
    struct request *as_long = arrive(&world, 90, 0, 0, 91, 0);
    struct request *middle = arrive(&world, 38, 0, 0, 39, 0);
    struct request *shortest = arrive(&world, 3, 0, 0, 4, 0);
    assert_true(plan_once(&world));
    assert_true(rows_of(&world, longest) == 8 && rows_of(&world, as_long) == 0);
    assert_true(rows_of(&world, middle) == 5 && rows_of(&world, shortest) == 3);
    drain(&world);
    assert_int_equal(world.shards.sent, (93 + 90 + 38 + 3) / 16);
    shard_model_close(&world.shards);
}

UNIT_TEST(after_a_recovery_no_short_prompt_takes_the_seat_of_a_stream_that_was_running)
{
    struct world world = {0};
    struct scheduler_limits limits = roomy_limits(16, 1, 1, false);
    limits.slots = 2;
    shard_model_open(&world.shards, limits);
    struct request *streams[] = {arrive(&world, 60, 0, 0, 90, 0), arrive(&world, 60, 0, 0, 90, 0)};
    while (streams[1]->sequence.progress.output.count == 0)
        assert_true(plan_once(&world) && answer_once(&world));
    for (size_t i = 0; i < COUNT_OF(streams); i++)
        scheduler_remove(world.shards.scheduler, &streams[i]->sequence);
    for (size_t i = 0; i < COUNT_OF(streams); i++)
        scheduler_add(world.shards.scheduler, &streams[i]->sequence);
    struct request *newcomer = arrive(&world, 3, 0, 0, 90, 0);
    while (streams[1]->sequence.progress.output.count == 1)
        assert_true(plan_once(&world) && answer_once(&world));
    assert_false(newcomer->sequence.progress.was_admitted);
    drain(&world);
    shard_model_close(&world.shards);
}

UNIT_TEST(a_prompt_is_short_by_what_the_cache_lacks_and_waits_for_pages_that_are_coming)
{
    struct world world = {0};
    shard_model_open(&world.shards, roomy_limits(16, 1, 1, true));
    arrive(&world, 80, 80, 1, 81, 0);
    drain(&world);
    arrive(&world, 95, 32, 2, 96, 0);
    arrive(&world, 35, 32, 2, 36, 0);
    struct request *known = arrive(&world, 83, 80, 1, 84, 0);
    assert_true(plan_once(&world) && answer_once(&world) && !known->live);
    drain(&world);
    assert_int_equal(world.shards.rows, 80 + 95 + 3 + 3);
    shard_model_close(&world.shards);
}

static void ignore_token(struct sequence *sequence, const struct sample *sample)
{
    (void)sequence, (void)sample;
}

/* These lengths are past the model of the shards, so only the plans are looked at. */
UNIT_TEST(a_huge_prompt_and_its_choices_keep_steps_and_plans_small)
{
    enum {
        LENGTH = 100000,
        CHOICES = 64
    };
    static const int32_t prompt[LENGTH];
    static const struct sample samples[CHOICES + 1];
    struct scheduler *scheduler = scheduler_create((struct scheduler_limits){.slots = CHOICES + 1,
                                                                             .rows = 512,
                                                                             .pages = LENGTH / 8,
                                                                             .groups = cache_groups_plain(),
                                                                             .stages = 1,
                                                                             .steps_in_flight = 1});
    struct sequence *sequences = memory_new(CHOICES + 1, sizeof *sequences);
    for (int i = 0; i <= CHOICES; i++) {
        sequences[i] = (struct sequence){.request.prompt = prompt,
                                         .request.prompt_length = i ? LENGTH : 1,
                                         .request.max_length = LENGTH + 100,
                                         .request.fork_group = i > 0};
        scheduler_add(scheduler, &sequences[i]);
    }
    for (size_t steps = 1; !sequences[CHOICES].progress.was_admitted; steps++) {
        int32_t before = sequences[1].progress.planned;
        const struct plan *plan = scheduler_plan(scheduler);
        assert_in_range(plan->tokens.count, 0, 3 * LENGTH);
        assert_in_range(sequences[1].progress.planned - before, 1, before < 60000 ? 511 : 64);
        scheduler_complete(scheduler, samples, ignore_token);
        assert_int_equal(sequences[0].progress.output.count, steps);
    }
    for (int i = 0; i <= CHOICES; i++) {
        scheduler_remove(scheduler, &sequences[i]);
        free(sequences[i].progress.output.items);
    }
    free(sequences);
    scheduler_destroy(scheduler);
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
        while (request->sequence.progress.output.count == length - 2)
            assert_true(answer_once(&world));
    }
    drain(&world);
    assert_int_equal(scheduler_counts(world.shards.scheduler).steps, 18);
    shard_model_close(&world.shards);
}

UNIT_TEST(the_least_recently_used_page_is_evicted_first)
{
    struct page_pool *pool = page_pool_create(3, 1, 0);
    struct block_name names[3] = {{.prefix = 1}, {.prefix = 2}, {.prefix = 3}};
    for (int i = 0; i < 3; i++)
        page_pool_release(pool, page_pool_publish(pool, page_pool_take(pool, 1, 0), &names[i]));
    int32_t used_again = page_pool_find(pool, &names[0]);
    page_pool_share(pool, used_again);
    page_pool_release(pool, used_again);
    page_pool_take(pool, 1, 0);
    for (int i = 0; i < 3; i++)
        assert_int_equal(page_pool_find(pool, &names[i]) == NO_BLOCK, i == 1);
    page_pool_destroy(pool);
}

UNIT_TEST(a_block_that_is_computed_again_takes_over_its_name_and_the_names_after_it)
{
    struct page_pool *pool = page_pool_create(4, 1, 0);
    struct block_name name = {.prefix = page_pool_root(0)};
    int32_t old = page_pool_publish(pool, page_pool_take(pool, 2, 0), &name);
    uint64_t prefix = page_pool_prefix(pool, old);
    int32_t again = page_pool_take(pool, 2, 0);
    assert_int_equal(page_pool_publish(pool, again, &name), old); /* which is still held */
    page_pool_release(pool, old);
    assert_int_equal(page_pool_publish(pool, again, &name), again);
    page_pool_take(pool, 2, 0);
    assert_int_equal(page_pool_find(pool, &name), again);
    assert_int_equal(page_pool_prefix(pool, again), prefix);
    page_pool_destroy(pool);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_loads_give_each_sequence_its_own_tokens),
        cmocka_unit_test(so_do_they_in_mixed_cache_groups),
        cmocka_unit_test(and_where_teams_divide_the_cache),
        cmocka_unit_test(and_with_recurrent_states),
        cmocka_unit_test(a_prompt_longer_than_the_pool_is_read_in_chunks_and_hits_by_its_last_window),
        cmocka_unit_test(a_hit_is_the_longest_prefix_that_every_group_can_serve),
        cmocka_unit_test(a_next_turn_finds_a_state_before_the_prompts_end_and_one_at_the_replys),
        cmocka_unit_test(a_shared_prefix_has_a_state_from_its_third_use_even_if_all_arrive_together),
        cmocka_unit_test(snapshots_give_way_to_running_sequences_and_outlast_a_batch_that_decodes),
        cmocka_unit_test(a_prefix_that_arrives_together_is_computed_once_per_salt),
        cmocka_unit_test(pages_are_shared_only_by_equal_tiles_and_a_tile_is_encoded_once),
        cmocka_unit_test(text_gets_a_step_for_each_tile_of_an_image),
        cmocka_unit_test(an_image_that_was_seen_before_does_not_wait_for_the_tower),
        cmocka_unit_test(decoding_shares_each_step_with_a_long_prompt),
        cmocka_unit_test(a_higher_priority_takes_the_next_step_from_a_prompt_that_is_half_read),
        cmocka_unit_test(short_prompts_share_with_long_ones_at_no_cost_in_steps),
        cmocka_unit_test(after_a_recovery_no_short_prompt_takes_the_seat_of_a_stream_that_was_running),
        cmocka_unit_test(a_prompt_is_short_by_what_the_cache_lacks_and_waits_for_pages_that_are_coming),
        cmocka_unit_test(a_huge_prompt_and_its_choices_keep_steps_and_plans_small),
        cmocka_unit_test(each_stage_gets_a_share_of_the_decoding),
        cmocka_unit_test(rows_are_with_the_shards_while_masks_are_made),
        cmocka_unit_test(the_least_recently_used_page_is_evicted_first),
        cmocka_unit_test(a_block_that_is_computed_again_takes_over_its_name_and_the_names_after_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
