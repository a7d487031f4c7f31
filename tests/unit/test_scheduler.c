/* The scheduler and the page pool under seeded random load, against a model of the shards.
 *
 * The model's "keys and values" for a position are a hash of all the tokens up to it, and its next token is a
 * function of that hash. Each row checks every earlier position through its page table, so a page that was
 * lost, shared wrongly or overwritten shows at once. Plans pass through the wire format and the shards' own
 * slot table. */
#include "tests/unit/unit.h"

#include <stdlib.h>

#include "coordinator/schedule/page_pool.h"
#include "coordinator/schedule/scheduler.h"
#include "shard/slots.h"

enum {
    VOCABULARY = 5,
    CONTEXT = 96,
    REQUESTS = 60,
    MAX_SLOTS = 8,
    MAX_PAGES = 40,
    MAX_IN_FLIGHT = 3,
};

struct request {
    struct sequence sequence;
    struct world *world;
    uint64_t hash; /* of its tokens so far */
    bool live;
};

struct world {
    uint64_t seed;
    uint64_t drawn;
    struct scheduler_limits limits;
    struct scheduler *scheduler;
    struct request requests[REQUESTS];
    int arrived;
    int live;
    int64_t rows;
    int64_t cached_tokens;

    struct slots *slots;
    struct plan received;
    uint64_t kv[MAX_PAGES * KV_PAGE_TOKENS];
    int32_t kv_tokens[MAX_PAGES * KV_PAGE_TOKENS];
    int32_t last_sampled[MAX_SLOTS];
    struct sample results[MAX_IN_FLIGHT][MAX_SLOTS];
    uint64_t sent;
    uint64_t answered;
};

static int32_t pick(struct world *world, int32_t lowest, int32_t highest)
{
    return lowest + (int32_t)(random_at(world->seed, world->drawn++) % (uint64_t)(highest - lowest + 1));
}

static int32_t next_token(uint64_t hash)
{
    return (int32_t)(hash % VOCABULARY);
}

static void run_on_shards(struct world *world, const struct plan *plan)
{
    struct buffer frame = {0};
    plan_write(plan, &frame);
    assert_true(plan_read(&world->received, (struct link_reader){frame.data + sizeof(struct link_header),
                                                                 frame.length - sizeof(struct link_header)}));
    buffer_free(&frame);
    const struct batch *batch = slots_apply(world->slots, &world->received);
    assert_in_range(batch->row_count, 1, world->limits.rows);
    world->rows += batch->row_count;

    for (const struct batch_run *run = batch->runs; run < batch->runs + batch->run_count; run++) {
        uint64_t hash = 0;
        for (int32_t position = 0; position < run->first_position + run->row_count; position++) {
            int32_t place = batch->pages[run->first_page + position / KV_PAGE_TOKENS] * KV_PAGE_TOKENS +
                            position % KV_PAGE_TOKENS;
            if (position >= run->first_position) {
                int32_t row = run->first_row + position - run->first_position;
                int32_t token = batch->tokens[row];
                assert_int_equal(batch->kv_rows[row], place);
                assert_true(token >= 0 || world->limits.stages == 1);
                world->kv_tokens[place] = token < 0 ? world->last_sampled[BATCH_LAST_SAMPLED(token)] : token;
                world->kv[place] = random_at(hash, (uint64_t)world->kv_tokens[place]);
            }
            hash = random_at(hash, (uint64_t)world->kv_tokens[place]);
            assert_int_equal(world->kv[place], hash);
        }
    }
    for (int32_t i = 0; i < batch->draw_count; i++)
        world->results[plan->number % MAX_IN_FLIGHT][i].chosen.token =
            world->last_sampled[batch->draws[i].slot] =
                next_token(world->kv[batch->kv_rows[batch->draw_rows[i]]]);
    world->sent++;
}

static void leave(struct request *request)
{
    scheduler_remove(request->world->scheduler, &request->sequence);
    free(request->sequence.tokens.items);
    request->world->cached_tokens += request->sequence.cached_tokens;
    request->world->live--;
    request->live = false;
}

static void on_token(struct sequence *sequence, const struct sample *sample)
{
    struct request *request = (struct request *)sequence;
    assert_true(request->live);
    assert_int_equal(sample->chosen.token, next_token(request->hash));
    request->hash = random_at(request->hash, (uint64_t)sample->chosen.token);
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
            i < shared ? next_token(random_at(theme, (uint64_t)i)) : pick(world, 0, VOCABULARY - 1);
        ARRAY_PUSH(&request->sequence.tokens, token);
        request->hash = random_at(request->hash, (uint64_t)token);
    }
    scheduler_add(world->scheduler, &request->sequence);
    world->live++;
    return request;
}

static bool plan_once(struct world *world)
{
    const struct plan *plan = scheduler_plan(world->scheduler);
    if (plan)
        run_on_shards(world, plan);
    return plan;
}

static bool answer_once(struct world *world)
{
    if (world->answered == world->sent)
        return false;
    assert_true(scheduler_expected_samples(world->scheduler, world->answered) >= 0);
    scheduler_complete(world->scheduler, world->results[world->answered++ % MAX_IN_FLIGHT], on_token);
    return true;
}

static void drain(struct world *world)
{
    while (world->live > 0)
        assert_true(plan_once(world) || answer_once(world));
    assert_int_equal(scheduler_counts(world->scheduler).pages_used, 0);
}

static void open_world(struct world *world, struct scheduler_limits limits)
{
    world->limits = limits;
    world->scheduler = scheduler_create(limits);
    world->slots = slots_create(
        limits.slots,
        &(struct link_ready){.kv_pages = limits.pages, .max_context = CONTEXT, .max_rows = limits.rows},
        VOCABULARY);
}

static void close_world(struct world *world)
{
    scheduler_destroy(world->scheduler);
    slots_destroy(world->slots);
    plan_free(&world->received);
}

UNIT_TEST(random_loads_give_each_sequence_its_own_tokens)
{
    uint64_t preemptions = 0;
    int64_t cached_tokens = 0;
    for (uint64_t seed = 0; seed < 300; seed++) {
        struct world world = {.seed = random_at(0, seed)};
        struct scheduler_limits limits = {.prefix_caching = seed % 4 != 0};
        limits.slots = pick(&world, 1, MAX_SLOTS);
        limits.rows = pick(&world, 1, 70);
        limits.pages = pick(&world, CONTEXT / KV_PAGE_TOKENS, seed % 2 ? 12 : MAX_PAGES);
        limits.steps_in_flight = pick(&world, 1, MAX_IN_FLIGHT);
        limits.stages = pick(&world, 1, limits.steps_in_flight);
        open_world(&world, limits);
        while (world.arrived < REQUESTS) {
            int32_t action = pick(&world, 0, 39);
            if (action == 0) {
                int32_t length = pick(&world, 1, world.arrived % 3 ? CONTEXT / 4 : CONTEXT - 1);
                int32_t shared = pick(&world, 0, CONTEXT);
                int32_t theme = pick(&world, 0, 2);
                arrive(&world, length, shared, (uint64_t)theme, pick(&world, length + 1, CONTEXT), 0)
                    ->sequence.sampling.key = 1;
            } else if (action == 1 && world.arrived > 0) {
                struct request *request = &world.requests[pick(&world, 0, world.arrived - 1)];
                if (request->live)
                    leave(request);
            } else {
                (action % 2 ? plan_once : answer_once)(&world);
            }
            struct scheduler_counts counts = scheduler_counts(world.scheduler);
            assert_int_equal(counts.running + counts.waiting, world.live);
        }
        drain(&world);
        preemptions += scheduler_counts(world.scheduler).preemptions;
        cached_tokens += world.cached_tokens;
        assert_true(limits.prefix_caching || world.cached_tokens == 0);
        close_world(&world);
    }
    assert_true(preemptions > 1000 && cached_tokens > 10000);
}

UNIT_TEST(a_prefix_that_arrives_together_is_computed_once_per_salt)
{
    struct world world = {0};
    open_world(&world, (struct scheduler_limits){MAX_SLOTS, 40, MAX_PAGES, 1, 2, true});
    for (int i = 0; i < 6; i++)
        arrive(&world, 70, 64, 0, 71, i % 2);
    drain(&world);
    assert_int_equal(world.rows, 2 * 64 + 6 * 6);
    assert_int_equal(world.cached_tokens, 4 * 64);
    close_world(&world);
}

UNIT_TEST(decoding_shares_each_step_with_a_long_prompt)
{
    struct world world = {0};
    open_world(&world, (struct scheduler_limits){MAX_SLOTS, 10, MAX_PAGES, 1, 1, false});
    struct request *decoding = arrive(&world, 2, 0, 0, 50, 0);
    assert_true(plan_once(&world) && answer_once(&world));
    arrive(&world, 90, 0, 0, 91, 0);
    for (size_t step = 1; step <= 10; step++) {
        assert_true(plan_once(&world) && answer_once(&world));
        assert_int_equal(decoding->sequence.tokens.count, 3 + step);
    }
    assert_int_equal(world.live, 1);
    drain(&world);
    close_world(&world);
}

UNIT_TEST(each_stage_gets_a_share_of_the_decoding)
{
    struct world world = {0};
    open_world(&world, (struct scheduler_limits){MAX_SLOTS, 40, MAX_PAGES, 3, 3, false});
    for (int i = 0; i < 6; i++)
        arrive(&world, 2, 0, 0, 20, 0);
    assert_true(plan_once(&world) && !plan_once(&world) && answer_once(&world));
    for (int step = 0; step < 12; step++) {
        assert_true((step < 3 || answer_once(&world)) && plan_once(&world));
        assert_int_equal(world.received.runs.count, 2);
    }
    drain(&world);
    close_world(&world);
}

UNIT_TEST(the_least_recently_used_page_is_evicted_first)
{
    struct page_pool *pool = page_pool_create(3);
    int32_t tokens[3][KV_PAGE_TOKENS] = {{1}, {2}, {3}};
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
        cmocka_unit_test(decoding_shares_each_step_with_a_long_prompt),
        cmocka_unit_test(each_stage_gets_a_share_of_the_decoding),
        cmocka_unit_test(the_least_recently_used_page_is_evicted_first),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
