/* Sampling: the same tokens as the reference, which sorts; and frequencies that follow the softmax. */
#include "tests/unit/conformance/rig.h"

#include <math.h>
#include <stdlib.h>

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
             &(struct batch){DRAWS, DRAWS, DRAWS, DRAWS, zeros, zeros, zeros, runs, zeros, counting, draws},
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

static void assert_same_entry(struct token_logprob got, struct token_logprob wanted)
{
    assert_int_equal(got.token, wanted.token);
    assert_true(fabsf(got.logprob - wanted.logprob) <= 1e-5F);
}

UNIT_TEST(samples_match_the_reference)
{
    static const int32_t vocabularies[] = {1, 7, 64, 2051, 4104};
    struct batch_draw draws[DRAWS];
    for (int32_t i = 0; i < DRAWS; i++)
        draws[i] = varied_draw(i);
    for (size_t i = 0; i < COUNT_OF(vocabularies); i++) {
        struct rig_shape shape = {rig_precisions[0], .vocabulary = {0, vocabularies[i]}};
        float *logits = varied_logits((size_t)vocabularies[i]);
        struct rig wanted;
        struct rig got;
        rig_open(&wanted, &rig_reference, shape);
        rig_open(&got, rig_subject, shape);
        draw_all(&wanted, logits, draws);
        draw_all(&got, logits, draws);
        assert_int_equal(got.samples[DRAWS - 1].chosen.token, SAMPLE_NOT_A_NUMBER);
        for (int32_t draw = 0; draw < DRAWS - 1; draw++) {
            assert_int_equal(got.samples[draw].chosen.token, wanted.samples[draw].chosen.token);
            assert_int_equal(got.samples[draw].top_count, wanted.samples[draw].top_count);
            if (draws[draw].sampling.logprobs != SAMPLING_NO_LOGPROBS)
                assert_same_entry(got.samples[draw].chosen, wanted.samples[draw].chosen);
            for (int32_t place = 0; place < wanted.samples[draw].top_count; place++)
                assert_same_entry(got.samples[draw].top[place], wanted.samples[draw].top[place]);
        }
        free(logits);
        rig_close(&wanted);
        rig_close(&got);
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
        cmocka_unit_test(frequencies_follow_the_softmax),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
