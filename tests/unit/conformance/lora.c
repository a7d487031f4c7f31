/* Products and embeddings with adapters. What no state points at holds NaNs, as a slot holds its last
 * adapter's leavings. */
#include "tests/unit/conformance/product.h"

#include <stdlib.h>

enum {
    SLOTS = 4,
    MAX_RANK = 11,
    ROWS = 37,
};

/* Runs of one slot that are longer than a segment and shorter than a tile, between rows of the base model. */
static const int32_t row_slots[ROWS] = {2, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 3, 3, 4,
                                        4, 4, 4, 4, 0, 0, 2, 1, 3, 2, 2, 2, 0, 4, 1, 2, 2, 4};

struct lora_case {
    int32_t inputs;
    int32_t outputs[LORA_MAX_PARTS]; /* -1 ends them */
    float gate_limit;
    bool gated;
    bool with_whole;
    bool with_shifts;
    int32_t exact_block;
};

static struct lora_state state_in(int32_t slot, int32_t index, const struct lora_part *part)
{
    const struct lora_state states[SLOTS] = {{MAX_RANK, 0.5F, .has_factors = true},
                                             {index == 1 ? 0 : 1, .scale = -2},
                                             {.has_shifts = part->shifts, .has_whole = part->whole},
                                             {4 + index, 1.25F, index == 0, part->shifts, part->whole}};
    return states[slot - 1];
}

static size_t take(struct lora_site *site, size_t count)
{
    size_t offset = site->slot_bytes;
    site->slot_bytes += ROUND_UP(count * sizeof(float), 64);
    return offset;
}

static void put_random(struct rig *rig, char *target, enum dtype dtype, size_t count, float scale)
{
    float *values = rig_random(rig, count, scale);
    dtype_convert(target, dtype, values, DTYPE_FLOAT32, count);
    free(values);
}

static void fill_part(struct rig *rig, const struct lora_site *site, int32_t slot, int32_t index, char *bytes)
{
    const struct lora_part *part = &site->parts[index];
    struct lora_state state = state_in(slot, index, part);
    size_t outputs = (size_t)part->outputs.count;
    memcpy(bytes + part->state, &state, sizeof state);
    put_random(rig, bytes + part->a, site->dtype, (size_t)state.rank * site->inputs, 0.25F);
    put_random(rig, bytes + part->b, site->dtype, state.rank * outputs, 0.5F);
    put_random(rig, bytes + part->factors, DTYPE_FLOAT32, state.has_factors * outputs, 2);
    put_random(rig, bytes + part->shifts, DTYPE_FLOAT32, state.has_shifts * outputs, 1);
    put_random(rig, bytes + part->whole, site->dtype, state.has_whole * outputs * site->inputs, 0.25F);
}

static struct lora_site create_site(struct rig *rig, const struct lora_case *lora)
{
    struct lora_site site = {.dtype = lora_dtype(rig->options.compute.dtype, rig->backend->weight_dtype),
                             .inputs = lora->inputs,
                             .block = lora->exact_block};
    for (int32_t first = 0; site.part_count < LORA_MAX_PARTS && lora->outputs[site.part_count] >= 0;) {
        struct lora_part *part = &site.parts[site.part_count];
        size_t outputs = (size_t)lora->outputs[site.part_count++];
        part->outputs = (struct range){first, (int32_t)outputs};
        part->state = take(&site, sizeof(struct lora_state));
        part->a = take(&site, (size_t)MAX_RANK * site.inputs);
        part->b = take(&site, MAX_RANK * outputs);
        part->factors = take(&site, outputs);
        part->shifts = lora->with_shifts ? take(&site, outputs) : 0;
        part->whole = lora->with_whole ? take(&site, outputs * site.inputs) : 0;
        first += part->outputs.count;
    }
    size_t bytes = SLOTS * site.slot_bytes;
    char *image = memset(memory_new(bytes, 1), 0xFF, bytes);
    for (int32_t slot = 1; slot <= SLOTS; slot++)
        for (int32_t part = 0; part < site.part_count; part++)
            fill_part(rig, &site, slot, part, image + (slot - 1) * site.slot_bytes);
    char *slots = rig->ops->allocate(rig->backend, bytes);
    rig->ops->upload(rig->backend, slots, image, bytes);
    free(image);
    site.slots = slots;
    return site;
}

struct call {
    struct rig *rig;
    struct lora_site site;
    struct weight_shape shape;
    const struct weight *weight;
    const void *in;
    void *out;
    enum dtype out_dtype;
};

static struct call prepare_product(struct rig *rig, const struct lora_case *lora)
{
    struct call call = {.rig = rig, .site = create_site(rig, lora)};
    struct range last = call.site.parts[call.site.part_count - 1].outputs;
    call.shape = (struct weight_shape){.outputs = last.first + last.count,
                                       .inputs = lora->inputs,
                                       .gated = lora->gated,
                                       .exact_block = rig->backend->host_memory ? lora->exact_block : 0};
    rig->shape.gate_limit = lora->gate_limit;
    call.weight = rig_random_weight(rig, call.shape, 0.25F);
    call.out_dtype = call.site.part_count > 1 ? rig->backend->activation_dtype : DTYPE_FLOAT32;
    return call;
}

static void step(struct call *call, struct range rows, const int32_t *tokens, forward_function forward)
{
    static const int32_t zeros[ROWS];
    rig_step(call->rig,
             &(struct batch){.row_count = rows.count,
                             .tokens = tokens ? tokens : zeros,
                             .positions = zeros,
                             .kv_rows = zeros,
                             .adapters = row_slots + rows.first},
             forward, call);
}

static void multiply(void *context, const struct batch *batch)
{
    const struct call *call = context;
    call->rig->ops->adapted_linear(call->rig->backend, batch->row_count, call->in, call->weight, &call->site,
                                   batch->adapters, call->out, call->out_dtype);
}

/* `in` has all ROWS. */
static void record_rows(struct call *call, const float *in, struct range rows)
{
    struct rig *rig = call->rig;
    size_t inputs = (size_t)call->shape.inputs;
    size_t count = (size_t)rows.count * call->shape.outputs / (call->shape.gated ? 2 : 1);
    call->in = rig_upload(rig, in + rows.first * inputs, rows.count * inputs, rig->backend->activation_dtype);
    call->out = rig_random_array(rig, count, 1, call->out_dtype);
    step(call, rows, NULL, multiply);
    rig_record(rig, call->out, count, call->out_dtype);
}

static void run_product(struct rig *rig, const void *detail)
{
    struct call call = prepare_product(rig, detail);
    float *in = rig_random(rig, (size_t)ROWS * call.shape.inputs, 1);
    record_rows(&call, in, (struct range){0, ROWS});
    record_rows(&call, in, (struct range){18, 1});
    free(in);
}

static struct rig_shape shape_for(size_t precision, bool deterministic)
{
    return (struct rig_shape){rig_precisions[precision],     .hidden_size = 160,
                              .max_linear_inputs = 328,      .max_linear_outputs = 400,
                              .vocabulary = {100, 41},       .max_lora_rank = MAX_RANK,
                              .deterministic = deterministic};
}

/* Sizes on and off the vectors; a shard with no part of the MLP. */
static const struct lora_case cases[] = {
    {.inputs = 328, .outputs = {72, 24, 24}},
    {.inputs = 53, .outputs = {131, 131, -1}, .gated = true},
    {.inputs = 90, .outputs = {70, -1}, .exact_block = 20},
    {.inputs = 45, .outputs = {67, -1}, .with_whole = true, .with_shifts = true},
    {.inputs = 32, .outputs = {64, 64, -1}, .gated = true, .gate_limit = 1},
    {.inputs = 40, .outputs = {16, -1}, .with_whole = true, .with_shifts = true},
    {.inputs = 24, .outputs = {0, 0, -1}, .gated = true},
    {.inputs = 0, .outputs = {24, -1}},
};

UNIT_TEST(adapted_products_match_the_reference)
{
    /* One rounding more than a plain product has, and a gate multiplies two such errors. */
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        for (size_t precision = i % 2; precision < COUNT_OF(rig_precisions); precision += 2)
            rig_compare(shape_for(precision, cases[i].exact_block), run_product, &cases[i],
                        cases[i].gated ? 8 : 2);
}

UNIT_TEST(an_adapted_row_has_the_same_bits_in_any_batch_and_a_base_row_those_of_the_base)
{
    for (const struct lora_case *lora = cases; lora < cases + 4; lora++) {
        struct rig rig;
        rig_open(&rig, rig_subject, shape_for(0, true));
        struct call call = prepare_product(&rig, lora);
        float *in = rig_random(&rig, (size_t)ROWS * lora->inputs, 1.2345F);
        record_rows(&call, in, (struct range){0, ROWS});
        size_t count = rig.results.count;
        for (struct range rows = {0, 3}; rows.first < ROWS; rows.first += rows.count) {
            rows.count = MIN(rows.count * 3 % 11, ROWS - rows.first);
            record_rows(&call, in, rows);
        }
        rig_record_product(&rig, call.weight, call.shape, in, ROWS, call.out_dtype);
        const float *mixed = rig.results.items;
        assert_memory_equal(mixed, mixed + count, count * sizeof(float));
        for (size_t row = 0, width = count / ROWS; row < ROWS; row++)
            assert_int_equal(
                memcmp(mixed + row * width, mixed + 2 * count + row * width, width * sizeof(float)) == 0,
                row_slots[row] == 0 || (row_slots[row] == 3 && !lora->with_whole));
        free(in);
        rig_close(&rig);
    }
}

static void adapt_embedding(void *context, const struct batch *batch)
{
    const struct call *call = context;
    call->rig->ops->adapt_embedding(call->rig->backend, batch, &call->site, call->out);
}

/* Tokens lie on both sides of the shard's vocabulary. */
static void run_embedding(struct rig *rig, const void *detail)
{
    const struct lora_case *lora = detail;
    int32_t tokens[ROWS];
    for (int32_t row = 0; row < ROWS; row++)
        tokens[row] = rig->vocabulary.first - 1 + row * 7 % (rig->vocabulary.count + 2);
    size_t count = (size_t)ROWS * lora->outputs[0];
    struct call call = {.rig = rig, .site = create_site(rig, lora)};
    call.out = rig_random_array(rig, count, 1, DTYPE_FLOAT32);
    step(&call, (struct range){0, ROWS}, tokens, adapt_embedding);
    rig_record(rig, call.out, count, DTYPE_FLOAT32);
}

UNIT_TEST(adapted_embeddings_match_the_reference)
{
    for (size_t precision = 1; precision < 3; precision++) {
        struct rig_shape shape = shape_for(precision, false);
        shape.hidden_size = 139;
        struct lora_case lora = {shape.vocabulary.count, {shape.hidden_size, -1}, .with_whole = true};
        rig_compare(shape, run_embedding, &lora, 1);
    }
}

int run_lora_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(adapted_products_match_the_reference),
        cmocka_unit_test(an_adapted_row_has_the_same_bits_in_any_batch_and_a_base_row_those_of_the_base),
        cmocka_unit_test(adapted_embeddings_match_the_reference),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
