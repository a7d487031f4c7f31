/* Mixtures of experts. The router's logits are exact in any order of sums, so all back ends must choose
 * alike, also where logits tie. */
#include "tests/unit/conformance/rig.h"

#include <math.h>
#include <stdlib.h>

enum {
    MOST_EXPERTS = 600
};

struct mixture_case {
    int32_t rows;
    int32_t hidden;
    struct expert_routing routing;
    enum weight_format format;
    bool has_vectors; /* every bias and factor that its routing and its experts can have */
    bool adds;
    int32_t latent; /* above 0, the experts' inputs and outputs, which are then of the activation type */
    float gate_limit;
    struct range lacks; /* the experts that other shards have, at the start or at the end */
};

struct call {
    struct rig *rig;
    struct expert experts[MOST_EXPERTS];
    struct mixture *mixture;
    const struct mixture_case *detail;
    struct mixture_rows matrices;
};

static void mix(void *context, const struct batch *batch)
{
    const struct call *call = context;
    struct mixture_rows matrices = call->matrices;
    matrices.tokens = batch->tokens;
    call->rig->ops->run_mixture(call->rig->backend, batch->row_count, call->mixture, matrices);
}

static void add_vectors(struct rig *rig, struct expert_routing *routing, int32_t outputs)
{
    size_t experts = (size_t)routing->experts;
    routing->logit_biases = rig_random_array(rig, experts, 1, DTYPE_FLOAT32);
    routing->expert_factors = rig_random_array(rig, experts, 2, DTYPE_FLOAT32);
    /* These make some ranks negative. */
    if (routing->scoring != SCORING_SOFTMAX)
        routing->rank_biases = rig_random_array(rig, experts, 1, DTYPE_FLOAT32);
    if (routing->function.form == EXPERT_CLAMPED_PAIRS) {
        routing->up_biases = rig_random_array(rig, 2 * experts * routing->width, 1, DTYPE_FLOAT32);
        routing->down_biases = rig_random_array(rig, experts * outputs, 1, DTYPE_FLOAT32);
    }
}

/* With few experts, some tokens list one twice. */
static void add_token_table(struct rig *rig, struct expert_routing *routing)
{
    size_t count = (size_t)routing->tabled_tokens * routing->per_token;
    float *table = memory_new(count, sizeof *table);
    for (size_t i = 0; i < count; i++)
        table[i] = (float)(random_at(2, i) % routing->experts);
    routing->token_experts = rig_upload(rig, table, count, DTYPE_FLOAT32);
    free(table);
}

static void create_mixture(struct call *call, const struct mixture_case *mixture)
{
    struct rig *rig = call->rig;
    struct expert_routing routing = mixture->routing;
    struct weight *router = rig_random_weight(
        rig, (struct weight_shape){.outputs = routing.experts, .inputs = mixture->hidden}, 0.25F);
    float *twin = rig_random(rig, (size_t)mixture->hidden, 0.5F);
    for (int32_t expert = 0; expert < routing.experts; expert += 3)
        rig->ops->weight_write(rig->backend, router, (struct range){expert, 1}, twin, DTYPE_FLOAT32);
    free(twin);
    int32_t width = mixture->latent ? mixture->latent : mixture->hidden;
    struct weight_shape gate_up = {.outputs = (routing.function.form == EXPERT_PLAIN ? 1 : 2) * routing.width,
                                   .inputs = width,
                                   .gated = routing.function.form == EXPERT_GATED,
                                   .format = mixture->format};
    struct weight_shape down = {.outputs = width, .inputs = routing.width, .format = mixture->format};
    if (mixture->has_vectors)
        add_vectors(rig, &routing, width);
    if (routing.tabled_tokens > 0)
        add_token_table(rig, &routing);
    call->detail = mixture;
    for (int32_t expert = 0; expert < routing.experts; expert++) {
        if (expert >= mixture->lacks.first && expert < mixture->lacks.first + mixture->lacks.count)
            continue;
        call->experts[expert].gate_up = rig_random_weight(rig, gate_up, 0.25F);
        call->experts[expert].down = rig_random_weight(rig, down, 0.25F);
    }
    call->mixture = rig->ops->mixture_create(rig->backend, routing, router, call->experts);
    assert_non_null(call->mixture);
}

static void record_rows(struct call *call, const float *in, int32_t rows)
{
    struct rig *rig = call->rig;
    const struct mixture_case *mixture = call->detail;
    enum dtype dtype = rig->backend->activation_dtype;
    struct mixture_rows *matrices = &call->matrices;
    *matrices = (struct mixture_rows){.router_in = rig_upload(rig, in, (size_t)rows * mixture->hidden, dtype),
                                      .width = mixture->latent ? mixture->latent : mixture->hidden,
                                      .out_dtype = mixture->latent ? dtype : DTYPE_FLOAT32,
                                      .adds = mixture->adds};
    size_t count = (size_t)rows * matrices->width;
    matrices->in = mixture->latent ? rig_random_array(rig, count, 1, dtype) : matrices->router_in;
    matrices->out = rig_upload(rig, in, count, matrices->out_dtype);
    rig_step_rows(rig, rows, mix, call);
    rig_record(rig, matrices->out, count, matrices->out_dtype);
}

static void run_mixture(struct rig *rig, const void *detail)
{
    const struct mixture_case *mixture = detail;
    struct call call = {.rig = rig};
    create_mixture(&call, mixture);
    /* The second product's inputs are results, which a CPU may round to int8 or bfloat16. */
    rig->rounds_inputs = mixture->format != WEIGHT_FLOAT || (rig->options.compute.dtype == DTYPE_AUTO &&
                                                             rig->options.checkpoint_dtype == DTYPE_BFLOAT16);
    float *in = rig_random(rig, (size_t)mixture->rows * mixture->hidden, 1);
    record_rows(&call, in, mixture->rows);
    record_rows(&call, in + mixture->hidden, 1);
    free(in);
}

/* As in a model whose layers differ: the first is smaller in every way, and has another activation. */
static void run_two_mixtures(struct rig *rig, const void *detail)
{
    const struct mixture_case *large = detail;
    struct call calls[] = {{.rig = rig}, {.rig = rig}};
    rig->shape.activation = ACTIVATION_GELU_TANH;
    create_mixture(&calls[0],
                   &(struct mixture_case){.hidden = 24, .routing = {3, 1, 16, .renormalize = false}});
    rig->shape.activation = ACTIVATION_SILU;
    create_mixture(&calls[1], large);
    float *in = rig_random(rig, (size_t)large->rows * large->hidden, 1);
    for (int turn = 0; turn < 3; turn++)
        record_rows(&calls[turn % 2], in, large->rows);
    free(in);
}

static struct rig_shape shape_for(const struct mixture_case *mixture, size_t precision)
{
    return (struct rig_shape){rig_precisions[precision],
                              .hidden_size = mixture->hidden,
                              .max_rows = mixture->rows,
                              .max_linear_inputs = MAX(mixture->hidden, mixture->routing.width),
                              .max_linear_outputs = MAX(mixture->hidden, 2 * mixture->routing.width),
                              .gate_limit = mixture->gate_limit,
                              .routing = mixture->routing,
                              .quantized = mixture->format != WEIGHT_FLOAT};
}

/* Few and many rows for each expert; sizes around the tiles; a shard with no part of the experts. */
static const struct mixture_case cases[] = {
    {19, 328, {5, 2, 40, .renormalize = true}, .format = WEIGHT_FLOAT},
    {90, 136, {4, 3, 72, .renormalize = false}, .format = WEIGHT_FLOAT},
    {7, 16, {40, 35, 8, .renormalize = false}, .format = WEIGHT_FLOAT},
    {9, 30, {3, 1, 13, .renormalize = true}, .format = WEIGHT_FLOAT},
    {3, 24, {2, 1, 0, .renormalize = true}, .format = WEIGHT_FLOAT},
};

UNIT_TEST(mixtures_match_the_reference)
{
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        for (size_t precision = 0; precision < 3; precision++)
            rig_compare(shape_for(&cases[i], precision), run_mixture, &cases[i], 4);
}

#define SIGMOID .scoring = SCORING_SIGMOID
#define SOFTPLUS .scoring = SCORING_ROOT_OF_SOFTPLUS
#define PAIRS .function = {EXPERT_CLAMPED_PAIRS, .limit = 1.5F, .steepness = 1.702F}

/* In the manner of DeepSeek, Nemotron, gpt-oss, Llama 4, Gemma 4 and DeepSeek-V4; then shards with some whole
 * experts. */
static const struct mixture_case variants[] = {
    {21,
     64,
     {24, 5, 32, true, SIGMOID, .groups = 6, .chosen_groups = 2, .factor = 2.5F},
     .has_vectors = true,
     .adds = true},
    {6,
     32,
     {MOST_EXPERTS, 22, 8, true, SIGMOID, .function = {EXPERT_PLAIN, .activation = ACTIVATION_RELU_SQUARED}},
     .has_vectors = true,
     .latent = 16},
    {70, 96, {4, 2, 40, true, PAIRS}, .has_vectors = true},
    {11, 72, {4, 1, 24, false, SIGMOID, .scales_input = true}, .adds = true},
    {5, 30, {7, 3, 13, .renormalize = true}, .has_vectors = true, .latent = 30},
    {12, 64, {9, 3, 32, true, SOFTPLUS, .factor = 1.5F}, .has_vectors = true, .gate_limit = 0.5F},
    {40, 30, {4, 3, 13, true, SOFTPLUS, .tabled_tokens = 35}, .lacks = {0, 1}, .gate_limit = 0.25F},
    {5, 32, {5, 2, 16, false, SOFTPLUS, .tabled_tokens = 35}, .adds = true},
    {40, 64, {9, 3, 32, .renormalize = true}, .lacks = {0, 4}, .adds = true},
    {9, 64, {6, 2, 32, true, PAIRS}, .has_vectors = true, .lacks = {2, 4}},
    {3, 64, {2, 1, 32, .renormalize = true}, .lacks = {0, 2}, .adds = true},
};

UNIT_TEST(other_routers_and_experts_match_the_reference)
{
    for (size_t i = 0; i < COUNT_OF(variants); i++)
        for (size_t precision = 1; precision < 3; precision++)
            rig_compare(shape_for(&variants[i], precision), run_mixture, &variants[i], 4);
}

static void draw(void *context, const struct batch *batch)
{
    const struct call *call = context;
    call->rig->ops->sample(call->rig->backend, batch, call->matrices.in);
}

/* A step draws token 9 in slot 1. The next routes a row by it, and the same inputs by the token's number. */
UNIT_TEST(a_token_that_was_sampled_last_finds_its_experts)
{
    static const struct mixture_case mixture = {
        2, 32, {7, 2, 16, true, SOFTPLUS, .tabled_tokens = 35}, .adds = false};
    static const int32_t zeros[2];
    struct rig rig;
    rig_open(&rig, rig_subject, shape_for(&mixture, 2));
    struct call call = {.rig = &rig};
    create_mixture(&call, &mixture);
    float values[64] = {[9] = 1};
    struct batch batch = {2,
                          1,
                          1,
                          1,
                          zeros,
                          zeros,
                          zeros,
                          &(struct batch_run){.row_count = 2},
                          zeros,
                          zeros,
                          .draws = &(struct batch_draw){{.top_p = 1}, .slot = 1}};
    call.matrices.in = rig_upload(&rig, values, COUNT_OF(values), DTYPE_FLOAT32);
    rig_step(&rig, &batch, draw, &call);

    values[32 + 9] = 1;
    void *in = rig_upload(&rig, values, COUNT_OF(values), DTYPE_FLOAT32);
    call.matrices = (struct mixture_rows){in, in, rig_upload(&rig, values, COUNT_OF(values), DTYPE_FLOAT32),
                                          32, .out_dtype = DTYPE_FLOAT32};
    batch.draw_count = 0;
    batch.tokens = (int32_t[]){BATCH_LAST_SAMPLED(1), 9};
    rig_step(&rig, &batch, mix, &call);
    rig_record(&rig, call.matrices.out, COUNT_OF(values), DTYPE_FLOAT32);
    assert_true(rig.results.items[0] != 0);
    assert_memory_equal(rig.results.items, rig.results.items + 32, 32 * sizeof(float));
    rig_close(&rig);
}

UNIT_TEST(one_back_end_holds_mixtures_that_differ)
{
    rig_compare(shape_for(&cases[0], 2), run_two_mixtures, &cases[0], 4);
}

UNIT_TEST(mixtures_of_integer_experts_match_the_reference)
{
    rig_require_integer_weights();
    for (enum weight_format format = WEIGHT_INT8; format <= WEIGHT_INT4; format++) {
        struct mixture_case mixture = {
            .rows = 5, .hidden = 72, .routing = {4, 2, 40, .renormalize = true}, .format = format};
        /* Six units for one product's rounded inputs, as in linear.c, and a row passes two. */
        rig_compare(shape_for(&mixture, 1), run_mixture, &mixture, 12);
    }
}

UNIT_TEST(a_row_of_a_mixture_has_the_same_bits_in_any_batch)
{
    const struct mixture_case *mixture = &cases[1];
    struct rig rig;
    rig_open(&rig, rig_subject, shape_for(mixture, 0));
    struct call call = {.rig = &rig};
    create_mixture(&call, mixture);
    size_t count = (size_t)mixture->rows * mixture->hidden;
    float *in = rig_random(&rig, count, 1.2345F);
    record_rows(&call, in, mixture->rows);
    for (int32_t first = 0, rows = 1; first < mixture->rows; first += rows, rows *= 5)
        record_rows(&call, in + (size_t)first * mixture->hidden, MIN(rows, mixture->rows - first));
    assert_memory_equal(rig.results.items, rig.results.items + count, count * sizeof(float));
    free(in);
    rig_close(&rig);
}

/* Such a row may also be a graph's padding. With every expert chosen, none may be passed over. */
UNIT_TEST(a_row_that_is_not_finite_stays_within_the_experts_and_spoils_no_other)
{
    static const float spoilers[] = {NAN, -NAN, INFINITY, -INFINITY};
    for (size_t i = 0; i < 2 * COUNT_OF(spoilers); i++) {
        struct mixture_case mixture = {
            3, 32, {3, i % 2 ? 3 : 1, 8, .renormalize = true}, .format = WEIGHT_FLOAT};
        struct rig rig;
        rig_open(&rig, rig_subject, shape_for(&mixture, i % 3));
        struct call call = {.rig = &rig};
        create_mixture(&call, &mixture);
        size_t hidden = (size_t)mixture.hidden;
        float *in = rig_random(&rig, 3 * hidden, 1);
        record_rows(&call, in, 3);
        in[hidden] = spoilers[i / 2];
        record_rows(&call, in, 3);
        for (size_t row = 0; row < 3; row += 2)
            assert_memory_equal(rig.results.items + row * hidden, rig.results.items + (3 + row) * hidden,
                                hidden * sizeof(float));
        assert_true(!isnan(in[hidden]) || isnan(rig.results.items[4 * hidden]));
        free(in);
        rig_close(&rig);
    }
}

int run_mixture_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(mixtures_match_the_reference),
        cmocka_unit_test(other_routers_and_experts_match_the_reference),
        cmocka_unit_test(a_token_that_was_sampled_last_finds_its_experts),
        cmocka_unit_test(one_back_end_holds_mixtures_that_differ),
        cmocka_unit_test(mixtures_of_integer_experts_match_the_reference),
        cmocka_unit_test(a_row_of_a_mixture_has_the_same_bits_in_any_batch),
        cmocka_unit_test(a_row_that_is_not_finite_stays_within_the_experts_and_spoils_no_other),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
