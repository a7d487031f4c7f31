/* Generations of every kind under seeded random load, against a model of the shards. Whatever the limits, the
 * company and the restarts, each must tell what it tells alone. */
#include "tests/unit/shard_model.h"

#include <stdlib.h>

#include "coordinator/engine/generation.h"

enum {
    CALLS = 24,
    END_TOKEN = 4,
};

struct call {
    struct world *world;
    int32_t prompt[CONTEXT];
    int32_t output[CONTEXT]; /* as it is told */
    int32_t output_length;
    int32_t prediction[CONTEXT];
    struct generation_request request;
    struct generation *generation; /* NULL once it has ended */
    uint64_t digest;               /* of all that it was told */
    int32_t finished_as;           /* counting from 1 */
};

struct world {
    struct shard_model shards;
    struct generation_shared shared;
    struct call calls[CALLS];
    int32_t live;
    int32_t finished;
};

static const struct scheduler_limits ample = {
    .slots = MAX_SLOTS, .rows = CONTEXT, .pages = MAX_PAGES, .stages = 1, .steps_in_flight = 2};
static const struct stop_set no_stops;

static void digest_sample(struct call *call, const struct sample *sample)
{
    call->digest = random_at(call->digest, (uint64_t)sample->chosen.token);
    call->digest = random_at(call->digest, (uint64_t)(sample->chosen.logprob * -1e4F) + sample->top_count);
}

static void on_event(void *context, const struct generation_event *event)
{
    struct call *call = context;
    assert_null(event->failure);
    if (event->searched > 0)
        return;
    for (int32_t i = 0; event->prompt_samples && i < call->request.prompt_length - 1; i++) {
        assert_int_equal(event->prompt_samples[i].chosen.token, call->prompt[i + 1]);
        digest_sample(call, &event->prompt_samples[i]);
    }
    if (event->sample)
        digest_sample(call, event->sample);
    if (event->sample && call->output_length < CONTEXT)
        call->output[call->output_length++] = event->sample->chosen.token;
    call->digest = random_at(call->digest, event->finish);
    if (event->finish != FINISH_NONE && !event->more_beams) {
        call->generation = NULL;
        call->finished_as = ++call->world->finished;
        call->world->live--;
    }
}

static void open_world(struct world *world, struct scheduler_limits limits)
{
    static const struct generation_config config = {.end_tokens = {END_TOKEN}, .end_token_count = 1};
    *world = (struct world){.shared = {.config = &config,
                                       .vocabulary_size = VOCABULARY,
                                       .prepare = generation_prepare_sampling,
                                       .release = generation_destroy,
                                       .speculation = {SAMPLING_MAX_PROPOSALS, .least_match = 1}}};
    shard_model_open(&world->shards, limits);
}

static void close_world(struct world *world)
{
    assert_int_equal(scheduler_counts(world->shards.scheduler).pages_used, 0);
    shard_model_close(&world->shards);
    generation_shared_free(&world->shared);
}

/* Prompts of one theme begin alike. */
static struct call plain_call(uint64_t theme, int32_t length, int32_t max_tokens)
{
    struct call call = {.request = {.prompt_length = length,
                                    .max_tokens = max_tokens,
                                    .stops = &no_stops,
                                    .ignore_end_tokens = true}};
    for (int32_t i = 0; i < length; i++)
        call.prompt[i] = next_token(random_at(theme, (uint64_t)i));
    return call;
}

static struct call random_call(struct dice *dice)
{
    static const struct token_bias bias = {1, -100};
    static const int32_t allowed[] = {0, 2, END_TOKEN};
    uint64_t theme = (uint64_t)pick(dice, 0, 2);
    int32_t length = pick(dice, 1, pick(dice, 0, 2) ? CONTEXT / 2 : CONTEXT - 1);
    struct call call = plain_call(theme, length, pick(dice, 1, CONTEXT - length));
    struct generation_request *request = &call.request;
    request->ignore_end_tokens = pick(dice, 0, 1);
    request->min_tokens = pick(dice, 0, 1) * pick(dice, 0, request->max_tokens);
    request->priority = pick(dice, -1, 1);
    request->fork_group = pick(dice, 0, 1) * (theme + 1);
    request->sampling.logprobs = pick(dice, 0, 2);
    if (pick(dice, 0, 2) == 0) {
        int32_t width = pick(dice, 2, VOCABULARY - 1);
        request->beams = (struct beam_options){width, pick(dice, 1, width), pick(dice, 0, 2), false};
        return call;
    }
    request->sampling.frequency_penalty = (float)pick(dice, 0, 1);
    request->biases = &bias;
    request->bias_count = pick(dice, 0, 1);
    request->allowed_tokens = allowed;
    request->allowed_token_count = pick(dice, 0, 1) * (int32_t)COUNT_OF(allowed);
    request->scores_prompt = pick(dice, 0, 1);
    request->prompt_logprobs = pick(dice, 0, 2);
    if (pick(dice, 0, 5) == 0)
        request->max_tokens = request->min_tokens = 0;
    return call;
}

static struct call *start(struct world *world, int32_t index, struct call pattern)
{
    struct call *call = &world->calls[index];
    *call = pattern;
    call->world = world;
    call->request.prompt = call->prompt;
    call->request.prediction = call->prediction;
    struct error error;
    assert_true(generation_request_check(&call->request, world->shared.config, &error));
    call->generation = generation_create(&world->shared, &call->request, on_event, call);
    generation_enter(call->generation, world->shards.scheduler);
    world->live++;
    return call;
}

static bool answer_once(struct world *world)
{
    const struct sample *samples = shard_model_result(&world->shards);
    if (samples)
        generation_complete_step(world->shards.scheduler, samples);
    return samples;
}

static void drain(struct world *world)
{
    for (int step = 0; world->live > 0; step++)
        assert_true(step < 100000 && (shard_model_step(&world->shards) || answer_once(world)));
}

/* With one slot, no beam ever shares a page with another that runs, or takes its place. Nothing is drafted.
 */
static struct call run_alone(struct call pattern)
{
    struct world world;
    struct scheduler_limits limits = ample;
    limits.slots = 1;
    open_world(&world, limits);
    const struct call *call = start(&world, 0, pattern);
    drain(&world);
    close_world(&world);
    return *call;
}

/* Gives the call its own output as a prediction, in which one token of `period` is changed, left out or
 * added.
 */
static void predict(struct call *pattern, const struct call *alone, struct dice *dice, int32_t period)
{
    int32_t *length = &pattern->request.prediction_length;
    for (int32_t i = 0; i < alone->output_length && *length < CONTEXT; i++) {
        bool edits = pick(dice, 1, period) == 1;
        pattern->prediction[(*length)++] = edits ? pick(dice, 0, VOCABULARY - 1) : alone->output[i];
        i += edits ? pick(dice, -1, 1) : 0;
    }
}

static void restart(struct world *world, struct scheduler_limits limits)
{
    for (int32_t i = 0; i < CALLS; i++)
        if (world->calls[i].generation)
            generation_leave(world->calls[i].generation);
    shard_model_close(&world->shards);
    shard_model_open(&world->shards, limits);
    for (int32_t i = 0; i < CALLS; i++)
        if (world->calls[i].generation)
            generation_enter(world->calls[i].generation, world->shards.scheduler);
}

static void load_and_restart(struct scheduler_limits (*pick_some_limits)(struct dice *))
{
    uint64_t preemptions = 0;
    int64_t copies = 0;
    struct proposal_counts proposals = {0};
    for (uint64_t seed = 0; seed < 150; seed++) {
        struct dice dice = {random_at(1, seed), 0};
        struct world world;
        uint64_t expected[CALLS];
        open_world(&world, pick_some_limits(&dice));
        for (int32_t started = 0; started < CALLS;) {
            int32_t action = pick(&dice, 0, 399);
            if (action < 10) {
                struct call pattern = random_call(&dice);
                struct call alone = run_alone(pattern);
                expected[started] = alone.digest;
                if (pick(&dice, 0, 2))
                    predict(&pattern, &alone, &dice, 1 << pick(&dice, 0, 6));
                start(&world, started++, pattern);
            } else if (action == 10) {
                restart(&world, pick_some_limits(&dice));
            } else if (action % 2) {
                shard_model_step(&world.shards);
            } else {
                answer_once(&world);
            }
        }
        drain(&world);
        for (int32_t i = 0; i < CALLS; i++)
            assert_int_equal(world.calls[i].digest, expected[i]);
        preemptions += scheduler_counts(world.shards.scheduler).preemptions;
        struct scheduler_counts counts = scheduler_counts(world.shards.scheduler);
        proposal_counts_add(&proposals, &counts.proposals);
        copies += world.shards.limits.state_slots > 0 ? world.shards.state_copies : world.shards.copies;
        close_world(&world);
    }
    assert_true(preemptions > 1000 && copies > 1000);
    uint64_t accepted = proposal_counts_accepted(&proposals);
    assert_true(accepted > 1000 && proposals.tokens - accepted > 1000 && proposals.accepted[8] > 10);
}

UNIT_TEST(load_and_restarts_change_no_answer)
{
    load_and_restart(pick_limits);
}

UNIT_TEST(nor_do_they_with_windows)
{
    load_and_restart(pick_limits_with_windows);
}

UNIT_TEST(nor_with_teams)
{
    load_and_restart(pick_limits_with_teams);
}

UNIT_TEST(nor_with_recurrent_states)
{
    load_and_restart(pick_limits_with_states);
}

UNIT_TEST(choices_and_beams_start_from_a_snapshot_of_their_prompt)
{
    struct world world;
    struct scheduler_limits limits = ample;
    limits.state_slots = MAX_STATE_SLOTS;
    open_world(&world, limits);
    struct call choice = plain_call(0, 42, 1);
    for (int32_t i = 0; i < MAX_SLOTS; i++) {
        choice.request.fork_group = 1 + i / 4;
        start(&world, i, choice);
    }
    drain(&world);
    assert_int_equal(world.shards.rows, 2 * 32 + MAX_SLOTS * 10);
    assert_int_equal(world.shards.sent, 2);

    world.shards.rows = 0;
    struct call search = plain_call(0, 42, 40);
    search.request.beams = (struct beam_options){4, 4, 1, false};
    start(&world, 0, search);
    drain(&world);
    assert_int_equal(world.shards.rows, 32 + 4 * (10 + 39));
    close_world(&world);
}

UNIT_TEST(choices_compute_their_prompt_once_without_prefix_caching)
{
    struct world world;
    open_world(&world,
               (struct scheduler_limits){
                   .slots = 4, .rows = CONTEXT, .pages = MAX_PAGES, .stages = 1, .steps_in_flight = 2});
    struct call choice = plain_call(0, 4 * KV_PAGE_TOKENS + 1, 1);
    for (int32_t i = 0; i < 20; i++) {
        choice.request.fork_group = 1 + i / 10;
        start(&world, i, choice);
    }
    drain(&world);
    assert_int_equal(world.shards.rows, 2 * 4 * KV_PAGE_TOKENS + 20);
    close_world(&world);
}

UNIT_TEST(a_beam_costs_one_row_a_step)
{
    struct world world;
    open_world(&world, ample);
    struct call search = plain_call(0, 21, 40);
    search.request.beams = (struct beam_options){4, 4, 1, false};
    start(&world, 0, search);
    drain(&world);
    assert_int_equal(world.shards.rows, 21 + 4 * 39);
    assert_int_equal(world.shards.sent, 40);
    assert_int_equal(world.shards.admissions, 4); /* each costs time for all the tokens so far */
    close_world(&world);
}

/* `eagerness` is how often the next plan is made before a result is taken, out of 4. */
static uint64_t digest_of_steps(struct call pattern, struct dice dice, int32_t eagerness)
{
    struct world world;
    struct scheduler_limits limits = ample;
    limits.draws = MAX_DRAWS;
    limits.speculation = (struct speculation_limits){SAMPLING_MAX_PROPOSALS, .device = STEP_COST_GPU};
    open_world(&world, limits);
    const struct call *call = start(&world, 0, pattern);
    uint64_t digest = 0;
    while (call->generation) {
        if ((pick(&dice, 1, 4) > eagerness && answer_once(&world)) || !shard_model_step(&world.shards)) {
            answer_once(&world);
            continue;
        }
        const struct plan_run *run = world.shards.received.runs.items;
        digest = random_at(digest, (uint64_t)run->first_position * CONTEXT + run->row_count);
    }
    assert_true(scheduler_counts(world.shards.scheduler).proposals.runs > 0);
    close_world(&world);
    return digest;
}

/* On a GPU a row's last bits depend on its step, so a seeded request repeats only if its steps do. */
UNIT_TEST(without_the_clock_a_lone_requests_steps_do_not_depend_on_when_results_come)
{
    for (uint64_t seed = 0; seed < 100; seed++) {
        struct dice dice = {random_at(2, seed), 0};
        struct call pattern = plain_call(seed, 9, CONTEXT - 9);
        struct call alone = run_alone(pattern);
        predict(&pattern, &alone, &dice, pick(&dice, 2, 12));
        uint64_t expected = digest_of_steps(pattern, dice, 4);
        for (int32_t eagerness = 0; eagerness < 4; eagerness++)
            assert_int_equal(digest_of_steps(pattern, dice, eagerness), expected);
    }
}

UNIT_TEST(priority_comes_before_arrival)
{
    static const int32_t priorities[] = {0, 5, -3, 0, -3};
    static const int32_t places[] = {3, 5, 1, 4, 2};
    struct world world;
    open_world(&world,
               (struct scheduler_limits){
                   .slots = 1, .rows = CONTEXT, .pages = MAX_PAGES, .stages = 1, .steps_in_flight = 2});
    for (int32_t i = 0; i < (int32_t)COUNT_OF(places); i++) {
        struct call call = plain_call(0, 3, 3);
        call.request.priority = priorities[i];
        start(&world, i, call);
    }
    drain(&world);
    for (size_t i = 0; i < COUNT_OF(places); i++)
        assert_int_equal(world.calls[i].finished_as, places[i]);
    close_world(&world);
}

UNIT_TEST(the_lowest_priority_is_preempted_first)
{
    struct world world;
    open_world(&world, (struct scheduler_limits){.slots = 2,
                                                 .rows = CONTEXT,
                                                 .pages = CONTEXT / KV_PAGE_TOKENS,
                                                 .stages = 1,
                                                 .steps_in_flight = 1});
    struct call call = plain_call(0, 3, CONTEXT - 3);
    start(&world, 0, call);
    assert_true(shard_model_step(&world.shards) && answer_once(&world));
    call.request.priority = -1;
    start(&world, 1, call);
    drain(&world);
    assert_int_equal(world.calls[1].finished_as, 1);
    close_world(&world);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(load_and_restarts_change_no_answer),
        cmocka_unit_test(nor_do_they_with_windows),
        cmocka_unit_test(nor_with_teams),
        cmocka_unit_test(nor_with_recurrent_states),
        cmocka_unit_test(choices_and_beams_start_from_a_snapshot_of_their_prompt),
        cmocka_unit_test(choices_compute_their_prompt_once_without_prefix_caching),
        cmocka_unit_test(a_beam_costs_one_row_a_step),
        cmocka_unit_test(without_the_clock_a_lone_requests_steps_do_not_depend_on_when_results_come),
        cmocka_unit_test(priority_comes_before_arrival),
        cmocka_unit_test(the_lowest_priority_is_preempted_first),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
