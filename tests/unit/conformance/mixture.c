/* Mixtures of experts. The router's logits are exact in any order of sums, so all back ends must choose
 * alike, also where logits tie. */
#include "tests/unit/conformance/rig.h"

#include <math.h>
#include <stdlib.h>

enum {
    MOST_EXPERTS = 40
};

struct mixture_case {
    int32_t rows;
    int32_t hidden;
    struct expert_routing routing;
    enum weight_format format;
};

struct call {
    struct rig *rig;
    struct expert experts[MOST_EXPERTS];
    struct mixture *mixture;
    void *in;
    float *out;
};

static void mix(void *context, const struct batch *batch)
{
    const struct call *call = context;
    call->rig->ops->mix_experts(call->rig->backend, batch->row_count, call->in, call->mixture, call->out);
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
    struct weight_shape gate_up = {
        .outputs = 2 * routing.width, .inputs = mixture->hidden, .gated = true, .format = mixture->format};
    struct weight_shape down = {
        .outputs = mixture->hidden, .inputs = routing.width, .format = mixture->format};
    for (int32_t expert = 0; expert < routing.experts; expert++) {
        call->experts[expert].gate_up = rig_random_weight(rig, gate_up, 0.25F);
        call->experts[expert].down = rig_random_weight(rig, down, 0.25F);
    }
    call->mixture = rig->ops->mixture_create(rig->backend, routing, router, call->experts);
    assert_non_null(call->mixture);
}

static void record_rows(struct call *call, const float *in, int32_t rows)
{
    struct rig *rig = call->rig;
    size_t count = (size_t)rows * rig->shape.hidden_size;
    call->in = rig_upload(rig, in, count, rig->backend->activation_dtype);
    call->out = rig_upload(rig, in, count, DTYPE_FLOAT32);
    rig_step_rows(rig, rows, mix, call);
    rig_record(rig, call->out, count, DTYPE_FLOAT32);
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
    for (int turn = 0; turn < 3; turn++) {
        rig->shape.hidden_size = turn % 2 ? large->hidden : 24;
        record_rows(&calls[turn % 2], in, large->rows);
    }
    free(in);
}

static struct rig_shape shape_for(const struct mixture_case *mixture, size_t precision)
{
    return (struct rig_shape){rig_precisions[precision],
                              .hidden_size = mixture->hidden,
                              .max_rows = mixture->rows,
                              .max_linear_inputs = MAX(mixture->hidden, mixture->routing.width),
                              .max_linear_outputs = MAX(mixture->hidden, 2 * mixture->routing.width),
                              .routing = mixture->routing,
                              .quantized = mixture->format != WEIGHT_FLOAT};
}

/* Few and many rows for each expert; sizes around the tiles; a shard with no part of the experts. */
static const struct mixture_case cases[] = {
    {19, 328, {5, 2, 40, .renormalize = true}, WEIGHT_FLOAT},
    {90, 136, {4, 3, 72, .renormalize = false}, WEIGHT_FLOAT},
    {7, 16, {MOST_EXPERTS, 35, 8, .renormalize = false}, WEIGHT_FLOAT},
    {9, 30, {3, 1, 13, .renormalize = true}, WEIGHT_FLOAT},
    {3, 24, {2, 1, 0, .renormalize = true}, WEIGHT_FLOAT},
};

UNIT_TEST(mixtures_match_the_reference)
{
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        for (size_t precision = 0; precision < 3; precision++)
            rig_compare(shape_for(&cases[i], precision), run_mixture, &cases[i], 4);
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
        struct mixture_case mixture = {3, 32, {3, i % 2 ? 3 : 1, 8, .renormalize = true}, WEIGHT_FLOAT};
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
        cmocka_unit_test(one_back_end_holds_mixtures_that_differ),
        cmocka_unit_test(mixtures_of_integer_experts_match_the_reference),
        cmocka_unit_test(a_row_of_a_mixture_has_the_same_bits_in_any_batch),
        cmocka_unit_test(a_row_that_is_not_finite_stays_within_the_experts_and_spoils_no_other),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
