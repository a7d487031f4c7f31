/* Sampling: the same tokens as the reference, which sorts; and frequencies that follow the softmax. */
#include "tests/unit/conformance/rig.h"

#include <math.h>
#include <stdlib.h>

#include "kernels/adjustments.h"

enum {
    DRAWS = 64
};

struct call {
    struct rig *rig;
    float *logits;
};

static void sample(void *context, const struct batch *batch)
{
    const struct call *call = context;
    call->rig->ops->sample(call->rig->backend, batch, call->logits);
}

static void draw_all(struct rig *rig, const float *logits, const struct batch_draw *draws)
{
    int32_t zeros[DRAWS] = {0};
    int32_t counting[DRAWS];
    struct batch_run runs[DRAWS];
    for (int32_t i = 0; i < DRAWS; i++) {
        counting[i] = i;
        runs[i] = (struct batch_run){.first_row = i, .row_count = 1, .first_page = i};
    }
    struct call call = {rig, rig_upload(rig, logits, (size_t)DRAWS * rig->vocabulary.count, DTYPE_FLOAT32)};
    rig_step(rig,
             &(struct batch){DRAWS, DRAWS, DRAWS, DRAWS, zeros, zeros, zeros, runs, zeros, counting,
                             .draws = draws},
             sample, &call);
}

static struct batch_draw varied_draw(int32_t index)
{
    static const struct sampling kinds[] = {
        {.top_p = 1, .logprobs = SAMPLING_NO_LOGPROBS},
        {.top_p = 0.5F, .top_k = 3, .logprobs = 20},
        {.temperature = 1, .top_p = 1},
        {.temperature = 0.7F, .top_p = 0.9F, .logprobs = 5},
        {.temperature = 1.5F, .top_p = 1, .top_k = 40, .logprobs = 1},
        {.temperature = 2, .top_p = 0.63F, .top_k = 20, .logprobs = 2},
        {.temperature = 1, .top_p = 1e-4F, .logprobs = SAMPLING_NO_LOGPROBS},
        {.temperature = 50, .top_p = 1, .top_k = 1},
        {.temperature = 1e-5F, .top_p = 1},
        {.temperature = 1e6F, .top_p = 0.997F, .top_k = 1 << 30, .logprobs = 3},
        {.temperature = 2, .top_p = 1, .min_p = 0.3F},
        {.temperature = 4, .top_p = 0.81F, .top_k = 50, .min_p = 0.7F},
        {.temperature = 3, .top_p = 1, .logprobs = SAMPLING_NO_LOGPROBS},
    };
    struct batch_draw draw = {
        .sampling = kinds[index % COUNT_OF(kinds)], .slot = index, .position = 1 + index * 7};
    draw.sampling.key = random_at(9, (uint64_t)index);
    return draw;
}

/* Rows in turn have many ties, hardly any, and masked tokens. The last has nothing to choose from. */
static float *varied_logits(size_t vocabulary)
{
    float *logits = memory_new(DRAWS * vocabulary, sizeof *logits);
    for (size_t i = 0; i < DRAWS * vocabulary; i++) {
        size_t row = i / vocabulary;
        uint64_t bits = random_at(3, i);
        logits[i] = row % 3 == 0 ? (float)(bits % 17) - 8 : (float)(bits >> 40) * 0x1p-20F - 11;
        if (row % 3 == 2 && bits % 4 && i % vocabulary)
            logits[i] = -INFINITY;
        if (row == DRAWS - 1)
            logits[i] = NAN;
    }
    return logits;
}

/* A temperature below 1 magnifies the errors of processed logits as it does the logits. */
static void assert_same_entry(struct token_logprob got, struct token_logprob wanted,
                              const struct batch_draw *draw)
{
    assert_int_equal(got.token, wanted.token);
    assert_true(got.logprob == wanted.logprob ||
                fabsf(got.logprob - wanted.logprob) <= 1e-5F * fmaxf(draw_logprob_scale(draw), 1));
}

static void assert_same_samples(const struct rig *got, const struct rig *wanted,
                                const struct batch_draw *draws)
{
    assert_int_equal(got->samples[DRAWS - 1].chosen.token, SAMPLE_NOT_A_NUMBER);
    for (int32_t draw = 0; draw < DRAWS - 1; draw++) {
        const struct sample *sample = &got->samples[draw];
        const struct sample *expected = &wanted->samples[draw];
        assert_int_equal(sample->chosen.token, expected->chosen.token);
        if (expected->chosen.token == SAMPLE_NOT_A_NUMBER)
            continue;
        assert_int_equal(sample->top_count, expected->top_count);
        if (draws[draw].sampling.logprobs != SAMPLING_NO_LOGPROBS)
            assert_same_entry(sample->chosen, expected->chosen, &draws[draw]);
        for (int32_t place = 0; place < expected->top_count; place++)
            assert_same_entry(sample->top[place], expected->top[place], &draws[draw]);
    }
}

/* Each step after the first goes on from the one before. */
static void compare_steps(struct range vocabulary, struct batch_draw *draws, int steps)
{
    struct rig_shape shape = {rig_precisions[0], .vocabulary = vocabulary};
    float *logits = varied_logits((size_t)vocabulary.count);
    struct rig wanted;
    struct rig got;
    rig_open(&wanted, &rig_reference, shape);
    rig_open(&got, rig_subject, shape);
    for (int step = 0; step < steps; step++) {
        draw_all(&wanted, logits, draws);
        draw_all(&got, logits, draws);
        assert_same_samples(&got, &wanted, draws);
        for (int32_t i = 0; i < DRAWS; i++) {
            draws[i].position++;
            draws[i].history = NULL;
        }
    }
    free(logits);
    rig_close(&wanted);
    rig_close(&got);
}

UNIT_TEST(samples_match_the_reference)
{
    static const int32_t vocabularies[] = {1, 7, 64, 2051, 4104};
    for (size_t i = 0; i < COUNT_OF(vocabularies); i++) {
        struct batch_draw draws[DRAWS];
        for (int32_t draw = 0; draw < DRAWS; draw++)
            draws[draw] = varied_draw(draw);
        compare_steps((struct range){0, vocabularies[i]}, draws, 1);
    }
}

enum {
    IDS = 2200, /* of which a case's shard has some */
    HISTORY = 1 + DRAWS * 7,
    BIAS_SPACING = 5,
};

struct adjustments {
    uint32_t masks[DRAWS][DIVIDE_UP(IDS, MASK_WORD_BITS)];
    struct token_bias biases[IDS / BIAS_SPACING];
    int32_t history[HISTORY];
};

static void fill_adjustments(struct adjustments *adjustments, struct range vocabulary)
{
    for (size_t draw = 0; draw < DRAWS; draw++) {
        for (size_t word = 0; word < COUNT_OF(adjustments->masks[0]); word++) {
            uint64_t bits = random_at(draw, word);
            adjustments->masks[draw][word] = bits % 4 == 0 ? 0 : bits % 4 == 1 ? ~0U : (uint32_t)(bits >> 32);
        }
    }
    for (int32_t i = 0; i < (int32_t)COUNT_OF(adjustments->biases); i++)
        adjustments->biases[i] =
            (struct token_bias){i * BIAS_SPACING, (float)(random_at(6, (uint64_t)i) % 9) - 4};
    for (size_t i = 0; i < HISTORY; i++)
        adjustments->history[i] =
            (int32_t)(random_at(7, i) % (uint64_t)(vocabulary.first + vocabulary.count + 9));
}

/* The bits of its index say what a draw has, so that all combinations occur. */
static struct batch_draw adjusted_draw(int32_t index, const struct adjustments *adjustments,
                                       struct range vocabulary)
{
    struct batch_draw draw = varied_draw(index);
    if (index % 16 == 0) {
        draw.is_given = true;
        draw.given_token = vocabulary.first + (index * 131 + vocabulary.count - 1) % vocabulary.count;
        draw.sampling.logprobs = index / 16;
    }
    draw.mask = index & 1 ? adjustments->masks[index] : NULL;
    draw.biases = adjustments->biases;
    draw.bias_count = index & 2 ? (int32_t)COUNT_OF(adjustments->biases) : 0;
    draw.sampling.repetition_penalty = index & 4 ? (index & 16 ? 0.5F : 1.3F) : 1;
    draw.sampling.presence_penalty = index & 8 ? 0.75F : 0;
    draw.sampling.frequency_penalty = index & 8 ? (index & 32 ? -0.5F : 1.5F) : 0;
    draw.history = index & 12 ? adjustments->history : NULL;
    draw.prompt_length = draw.position / 2;
    return draw;
}

UNIT_TEST(adjusted_and_given_draws_match_the_reference)
{
    static const struct range vocabularies[] = {{0, 7}, {37, 90}, {64, 2056}};
    for (size_t i = 0; i < COUNT_OF(vocabularies); i++) {
        struct adjustments adjustments;
        fill_adjustments(&adjustments, vocabularies[i]);
        struct batch_draw draws[DRAWS];
        for (int32_t draw = 0; draw < DRAWS; draw++)
            draws[draw] = adjusted_draw(draw, &adjustments, vocabularies[i]);
        compare_steps(vocabularies[i], draws, vocabularies[i].count < 100 ? 3 : 1);
    }
}

/* Some draws name their own tokens, of which some are masked, and some are another shard's. */
UNIT_TEST(logprobs_of_every_mode_match_the_reference)
{
    static const struct range vocabularies[] = {{37, 90}, {64, 2056}};
    static const int32_t lengths[] = {0, 7, 100, SAMPLING_MAX_LISTED, 1};
    int32_t listed[SAMPLING_MAX_LISTED];
    for (int32_t turn = 0; turn < 8; turn++) {
        struct range vocabulary = vocabularies[turn / 4];
        struct adjustments adjustments;
        fill_adjustments(&adjustments, vocabulary);
        for (size_t i = 0; i < COUNT_OF(listed); i++)
            listed[i] = (int32_t)(random_at(8, i) % (uint64_t)(vocabulary.first + vocabulary.count));
        struct batch_draw draws[DRAWS];
        for (int32_t i = 0; i < DRAWS; i++) {
            draws[i] = adjusted_draw(i, &adjustments, vocabulary);
            draws[i].sampling.logprob_mode = turn % 4;
            draws[i].sampling.logprobs = lengths[i % COUNT_OF(lengths)];
            draws[i].listed = i % 7 < 3 && draws[i].sampling.logprobs > 0 ? listed : NULL;
        }
        compare_steps(vocabulary, draws, 1);
    }
}

/* Each slot has a chain of draws. A proposal is the sample before it, unless it is one of a few wrong ones.
 */
static void chain_draws(struct batch_draw *draws, const struct sample *samples, int32_t vocabulary_end)
{
    for (int32_t i = 0; i < DRAWS; i++) {
        int32_t before = i > 0 ? MAX(samples[i - 1].chosen.token, 0) : 0;
        draws[i].proposal = i % 11 == 10 ? (before + 1) % vocabulary_end : before;
    }
}

/* The draws of a chain must equal those that its sequence gets one by one, and so must the draw after it. */
UNIT_TEST(proposals_count_for_penalties_and_only_accepted_ones_last)
{
    enum {
        CHAIN = 8
    };
    static const struct range vocabulary = {0, 12};
    static const int32_t prompt[] = {3, 5};
    float *logits = varied_logits((size_t)vocabulary.count);
    struct batch_draw draws[DRAWS];
    for (int32_t i = 0; i < DRAWS; i++)
        draws[i] = (struct batch_draw){{.key = (uint64_t)i / CHAIN,
                                        .temperature = (float)(i / CHAIN % 2),
                                        .top_p = 1,
                                        .logprobs = i / CHAIN % 3 - 1,
                                        .repetition_penalty = 1.5F,
                                        .frequency_penalty = 4},
                                       .slot = i / CHAIN,
                                       .position = 2 + i % CHAIN,
                                       .prompt_length = 2,
                                       .history = i % CHAIN ? NULL : prompt};
    struct rig_shape shape = {rig_precisions[0], .vocabulary = vocabulary};
    struct rig one_by_one;
    struct rig chained;
    rig_open(&one_by_one, &rig_reference, shape);
    rig_open(&chained, rig_subject, shape);

    struct sample wanted[DRAWS];
    bool is_accepted[DRAWS];
    for (int32_t depth = 0; depth < CHAIN; depth++) {
        struct batch_draw plain[DRAWS];
        for (int32_t i = 0; i < DRAWS; i++) {
            is_accepted[i] = i % CHAIN == 0 || (is_accepted[i - 1] && i % 11 != 10);
            bool takes_part = i % CHAIN == depth && is_accepted[i];
            plain[i] = takes_part ? draws[i] : (struct batch_draw){.sampling.top_p = 1, .is_given = true};
        }
        draw_all(&one_by_one, logits, plain);
        for (int32_t i = depth; i < DRAWS; i += CHAIN)
            wanted[i] = one_by_one.samples[i];
    }
    chain_draws(draws, wanted, vocabulary.count);
    for (int32_t i = 0; i < DRAWS; i++)
        draws[i].depth = i % CHAIN;
    draw_all(&chained, logits, draws);
    for (int32_t i = 0; i < DRAWS; i++)
        assert_true(!is_accepted[i] || chained.samples[i].chosen.token == wanted[i].chosen.token);

    /* Equal logits show the tallies alone. */
    memset(logits, 0, sizeof(float) * DRAWS * vocabulary.count);
    for (int32_t i = 0; i < DRAWS; i++)
        draws[i] = (struct batch_draw){{.top_p = 1, .frequency_penalty = 1},
                                       .slot = i / CHAIN,
                                       .position = 2 + CHAIN,
                                       .is_given = i % CHAIN > 0};
    for (int32_t step = 0; step < vocabulary.count; step++) {
        draw_all(&one_by_one, logits, draws);
        draw_all(&chained, logits, draws);
        for (int32_t i = 0; i < DRAWS; i += CHAIN)
            assert_int_equal(chained.samples[i].chosen.token, one_by_one.samples[i].chosen.token);
    }
    free(logits);
    rig_close(&one_by_one);
    rig_close(&chained);
}

/* A grammar's masks allow anything from no token of a shard to nearly all, and a back end may take another
 * path for each density. */
UNIT_TEST(masks_of_every_density_match_the_reference)
{
    static const struct range vocabulary = {37, 2100};
    static const uint64_t allowed_per_thousand[] = {0, 1, 10, 16, 30, 500, 970, 1000};
    static uint32_t masks[DRAWS][DIVIDE_UP(IDS, MASK_WORD_BITS)];
    for (size_t i = 0; i < COUNT_OF(allowed_per_thousand); i++) {
        struct batch_draw draws[DRAWS];
        memset(masks, 0, sizeof masks);
        for (int32_t draw = 0; draw < DRAWS; draw++) {
            for (int32_t token = 0; token < IDS; token++)
                if (random_at((uint64_t)draw, (uint64_t)token) % 1000 < allowed_per_thousand[i])
                    masks[draw][token / MASK_WORD_BITS] |= mask_bit(token);
            draws[draw] = varied_draw(draw);
            draws[draw].mask = masks[draw];
        }
        compare_steps(vocabulary, draws, 1);
    }
}

UNIT_TEST(frequencies_follow_the_softmax)
{
    enum {
        TOKENS = 5,
        STEPS = 16
    };
    /* At temperature 2 these are the weights; top-p 0.9 then cuts the one of 0.05. */
    static const double weights[TOKENS] = {0.15, 0.4, 0.05, 0.3, 0.1};
    float logits[DRAWS * TOKENS];
    for (int i = 0; i < DRAWS * TOKENS; i++)
        logits[i] = (float)(2 * log(weights[i % TOKENS]));
    struct rig rig;
    rig_open(&rig, rig_subject, (struct rig_shape){rig_precisions[0], .vocabulary = {0, TOKENS}});
    int counts[TOKENS] = {0};
    for (int32_t step = 0; step < STEPS; step++) {
        struct batch_draw draws[DRAWS];
        for (int32_t i = 0; i < DRAWS; i++)
            draws[i] = (struct batch_draw){{.key = random_at(5, (uint64_t)i),
                                            .temperature = 2,
                                            .top_p = 0.9F,
                                            .logprobs = SAMPLING_NO_LOGPROBS},
                                           .slot = i,
                                           .position = step + 1};
        draw_all(&rig, logits, draws);
        for (int32_t i = 0; i < DRAWS; i++)
            counts[rig.samples[i].chosen.token]++;
    }
    rig_close(&rig);

    assert_int_equal(counts[2], 0);
    double chi_square = 0;
    for (int token = 0; token < TOKENS; token++) {
        double expected = weights[token] / 0.95 * DRAWS * STEPS;
        chi_square += token == 2 ? 0 : pow(counts[token] - expected, 2) / expected;
    }
    assert_true(chi_square < 16.27); /* the 99.9th percentile at three degrees of freedom */
}

int run_sampling_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(samples_match_the_reference),
        cmocka_unit_test(adjusted_and_given_draws_match_the_reference),
        cmocka_unit_test(logprobs_of_every_mode_match_the_reference),
        cmocka_unit_test(proposals_count_for_penalties_and_only_accepted_ones_last),
        cmocka_unit_test(masks_of_every_density_match_the_reference),
        cmocka_unit_test(frequencies_follow_the_softmax),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
