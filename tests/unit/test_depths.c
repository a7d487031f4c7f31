/* The lookup's guesses, the curve of a step's cost, and the depths that follow from both. */
#include "tests/unit/unit.h"

#include <math.h>
#include <stdlib.h>

#include "coordinator/engine/lookup.h"
#include "coordinator/schedule/scheduler.h"

enum {
    VOCABULARY = 50000,
    STREAMS = 200,
    LENGTH = 400,
};

static int32_t random_token(uint64_t theme, int32_t position)
{
    return (int32_t)(random_at(theme, (uint64_t)position) % VOCABULARY);
}

struct reader {
    struct sequence sequence;
    struct lookup_shared shared;
    struct lookup lookup;
};

static void open_reader(struct reader *reader, const int32_t *prompt, int32_t length)
{
    *reader = (struct reader){.sequence.request = {.prompt = prompt, .prompt_length = length}};
    reader->lookup = lookup_create(&reader->shared);
}

static void close_reader(struct reader *reader)
{
    lookup_free(&reader->lookup);
    lookup_shared_free(&reader->shared);
    free(reader->sequence.progress.output.items);
}

/* Whether the token had been guessed. */
static bool read_token(struct reader *reader, int32_t token)
{
    int32_t guess = -1;
    lookup_guess(&reader->lookup, &reader->sequence, 1, &guess);
    ARRAY_PUSH(&reader->sequence.progress.output, token);
    lookup_advance(&reader->lookup, &reader->sequence);
    return guess == token;
}

UNIT_TEST(a_copy_is_guessed_anywhere_in_a_long_prompt_which_is_indexed_bit_by_bit)
{
    const int32_t length = 300000;
    int32_t *prompt = memory_new((size_t)length, sizeof *prompt);
    for (int32_t i = 0; i < length; i++)
        prompt[i] = random_token(0, i);
    struct reader reader;
    open_reader(&reader, prompt, length);
    for (int32_t i = 0; reader.shared.prompt.indexed < length; i++) {
        assert_false(read_token(&reader, random_token(1, i)));
        assert_in_range(reader.shared.prompt.indexed, 1, 4096 * (i + 1));
    }
    int32_t misses = 0;
    for (int32_t start = 0; start < length; start += length / 100)
        for (int32_t i = 0; i < 50; i++)
            misses += !read_token(&reader, prompt[start + i]);
    assert_in_range(misses, 2 * 100, 3 * 100); /* a place is found by its first two tokens, or soon after */
    close_reader(&reader);
    free(prompt);
}

UNIT_TEST(the_longer_match_wins_and_an_edit_costs_two_tokens)
{
    static const int32_t prompt[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 20, 3, 4, 21, 22};
    struct reader reader;
    open_reader(&reader, prompt, COUNT_OF(prompt));
    static const int32_t output[] = {1, 2, 3, 4, 5, 6, 30, 8, 9, 10};
    static const bool guessed[] = {false, false, true, true, true, true, false, false, true, true};
    for (size_t i = 0; i < COUNT_OF(output); i++)
        assert_int_equal(read_token(&reader, output[i]), guessed[i]);
    close_reader(&reader);
}

UNIT_TEST(a_loop_in_the_output_is_continued_past_its_end)
{
    struct reader reader;
    open_reader(&reader, (const int32_t[]){99}, 1);
    for (int32_t i = 0; i < 3000; i++)
        read_token(&reader, i < 2990 ? random_token(2, i) : i % 3);
    int32_t guesses[SAMPLING_MAX_PROPOSALS];
    assert_int_equal(lookup_guess(&reader.lookup, &reader.sequence, COUNT_OF(guesses), guesses),
                     COUNT_OF(guesses));
    for (size_t i = 0; i < COUNT_OF(guesses); i++)
        assert_int_equal(guesses[i], i % 3);
    close_reader(&reader);
}

/* The time of a step on a device that `free_rows` do not yet saturate. */
static double seconds_of(int32_t rows, int32_t free_rows)
{
    return 0.01 * MAX(1, (double)rows / free_rows);
}

UNIT_TEST(the_curve_is_learned_through_noise_and_drift)
{
    for (int32_t free_rows = 2; free_rows <= 32; free_rows *= 4) {
        struct step_cost cost = step_cost_create(STEP_COST_CPU);
        for (uint64_t step = 0; step < 3000; step++) {
            int32_t rows = 1 + (int32_t)(random_at(3, step) % (2U << random_at(4, step) % 4));
            double noise = step % 50 == 0 ? 10 : 0.95 + (double)(random_at(5, step) % 100) / 1000;
            step_cost_observe(&cost, rows, seconds_of(rows, free_rows) * noise * (1 + (double)step / 1000));
        }
        for (int32_t rows = 2; rows <= 16; rows *= 2)
            assert_true(fabs(log(step_cost_of(&cost, rows) * seconds_of(1, free_rows) /
                                 seconds_of(rows, free_rows))) < 0.3);
    }
}

struct stream {
    struct sequence sequence;
    float chance;
};

/* Every sample is token 0, so every draft is right, whatever chance it claims. */
static void draft_zeros(struct sequence *sequence, const struct sample *sample)
{
    (void)sample;
    const struct stream *stream = (const struct stream *)sequence;
    sequence->draft.count = SAMPLING_MAX_PROPOSALS;
    for (int32_t i = 0; i < SAMPLING_MAX_PROPOSALS; i++)
        sequence->draft.chances[i] = powf(stream->chance, (float)(i + 1));
}

struct outcome {
    double depth;        /* per sequence, in the last step */
    int32_t steps_ahead; /* that were planned while another was in flight */
};

/* Twenty steps. The first stream's drafts have a chance of their own. */
static struct outcome decode(struct speculation_limits speculation, int32_t count, float first, float others)
{
    static const int32_t prompt[1];
    static const struct sample samples[2 * STREAMS];
    struct scheduler *scheduler = scheduler_create((struct scheduler_limits){.slots = STREAMS,
                                                                             .rows = 2 * STREAMS,
                                                                             .draws = 2 * STREAMS,
                                                                             .pages = STREAMS * LENGTH,
                                                                             .groups = cache_groups_plain(),
                                                                             .stages = 1,
                                                                             .steps_in_flight = 2,
                                                                             .speculation = speculation});
    struct stream *streams = memory_new((size_t)count, sizeof *streams);
    for (int32_t i = 0; i < count; i++) {
        streams[i] = (struct stream){{.request = {prompt, 1, LENGTH}}, i == 0 ? first : others};
        scheduler_add(scheduler, &streams[i].sequence);
    }
    struct outcome outcome = {0};
    for (uint64_t answered = 0; answered < 20; answered++) {
        for (const struct plan *plan; (plan = scheduler_plan(scheduler));) {
            outcome.depth = (double)plan->proposals.count / count;
            outcome.steps_ahead += plan->number > answered;
        }
        scheduler_complete(scheduler, samples, draft_zeros);
    }
    for (int32_t i = 0; i < count; i++) {
        scheduler_remove(scheduler, &streams[i].sequence);
        free(streams[i].sequence.progress.output.items);
    }
    free(streams);
    scheduler_destroy(scheduler);
    return outcome;
}

UNIT_TEST(depth_follows_the_chance_the_load_the_device_and_the_ceiling)
{
    struct speculation_limits cpu = {SAMPLING_MAX_PROPOSALS, .device = STEP_COST_CPU};
    struct speculation_limits gpu = {SAMPLING_MAX_PROPOSALS, .device = STEP_COST_GPU};
    assert_true(decode(cpu, 1, 1, 0).depth == SAMPLING_MAX_PROPOSALS);
    assert_true(decode((struct speculation_limits){.depth = 3}, 1, 1, 0).depth == 3);
    double alone = decode(cpu, 1, 0.7F, 0).depth;
    assert_true(alone >= 2 && alone <= 4 && decode(gpu, 1, 0.7F, 0).depth > alone);
    assert_true(decode(gpu, 16, 0.7F, 0.7F).depth >= 2 && decode(cpu, 16, 0.7F, 0.7F).depth == 0);
}

UNIT_TEST(steps_that_draft_nothing_are_planned_ahead)
{
    struct speculation_limits gpu = {SAMPLING_MAX_PROPOSALS, .device = STEP_COST_GPU};
    assert_int_equal(decode(gpu, 1, 0.05F, 0).steps_ahead, 20);
    assert_int_equal(decode(gpu, 1, 0.9F, 0).steps_ahead, 1);
    /* One stream's drafts are not worth a wait to a crowd. */
    assert_int_equal(decode(gpu, STREAMS, 0.9F, 0).steps_ahead, 20);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_copy_is_guessed_anywhere_in_a_long_prompt_which_is_indexed_bit_by_bit),
        cmocka_unit_test(the_longer_match_wins_and_an_edit_costs_two_tokens),
        cmocka_unit_test(a_loop_in_the_output_is_continued_past_its_end),
        cmocka_unit_test(the_curve_is_learned_through_noise_and_drift),
        cmocka_unit_test(depth_follows_the_chance_the_load_the_device_and_the_ceiling),
        cmocka_unit_test(steps_that_draft_nothing_are_planned_ahead),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
