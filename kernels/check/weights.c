/* The cases that read weights: each quantized format, experts, and adapters. */
#include <math.h>
#include <stdlib.h>

#include "kernels/check/cases.h"
#include "kernels/check/random_codes.h"

enum {
    LONGEST_SPAN = 128,
    MOST_EXPERTS = 40,
    MOST_CHOSEN = 8,
    BUSY_EXPERT_ROWS = 24, /* with more rows for each expert, a back end may take larger tiles */
    LONG_ROW = 544,        /* which a back end may split over blocks, if the tiles are few */
    ADAPTER_SLOTS = 2,
    ADAPTED_ROWS = 13,
};

/* Random codes, with scales that keep every value within 1/4. */
static void draw_codes(struct trial *trial, struct weight_shape shape, uint8_t *codes, float *scales,
                       uint8_t *zeros)
{
    if (random_codes_cover(shape.format)) {
        random_codes_fill(shape.format, (size_t)shape.outputs, shape.inputs, shape.scale_span, 0.25F,
                          trial_draw(trial, 1 << 24), codes, scales, zeros);
        return;
    }
    size_t stride = quantize_row_bytes(shape.format, shape.inputs);
    size_t used = (size_t)DIVIDE_UP(shape.inputs, shape.format == WEIGHT_INT4 ? 2 : 1);
    size_t spans = (size_t)shape.outputs * DIVIDE_UP(shape.inputs, shape.scale_span);
    for (size_t row = 0; row < (size_t)shape.outputs; row++) {
        if (shape.format == WEIGHT_FP8)
            trial_fill(trial, codes + row * stride, DTYPE_FP8, used, 256);
        for (size_t i = 0; shape.format != WEIGHT_FP8 && i < used; i++)
            codes[row * stride + i] = (uint8_t)trial_draw(trial, 256);
    }
    uint32_t levels = shape.format == WEIGHT_INT4 ? 16 : 256;
    for (size_t i = 0; i < spans; i++) {
        scales[i] = ldexpf(0.25F / (float)levels, -(int)trial_draw(trial, 2));
        zeros[i] = (uint8_t)(shape.format == WEIGHT_FP8 ? 0 : levels / 2 - 2 + trial_draw(trial, 4));
    }
}

static void write_codes(struct trial *trial, struct weight *weight, struct weight_shape shape)
{
    size_t spans = (size_t)shape.outputs * DIVIDE_UP(shape.inputs, shape.scale_span);
    uint8_t *codes = memory_new((size_t)shape.outputs, quantize_row_bytes(shape.format, shape.inputs));
    float *scales = memory_new(spans, sizeof *scales);
    uint8_t *zeros = memory_new(spans, 1);
    draw_codes(trial, shape, codes, scales, zeros);
    trial->ops->weight_write_codes(trial->backend, weight, (struct range){0, shape.outputs},
                                   &(struct weight_codes){codes, scales, zeros});
    free(codes);
    free(scales);
    free(zeros);
}

static bool reverse_inputs(struct trial *trial, struct weight *weight, int32_t inputs)
{
    int32_t *sources = memory_new((size_t)inputs, sizeof *sources);
    for (int32_t i = 0; i < inputs; i++)
        sources[i] = inputs - 1 - i;
    bool ok = trial->ops->weight_reorder(trial->backend, weight, sources, inputs);
    free(sources);
    return ok;
}

/* A weight of the size in `shape`, stored as the example is. */
static struct weight *weight_like(struct trial *trial, struct weight_example example,
                                  struct weight_shape shape)
{
    shape.format = example.shape.format;
    if (example.shape.scale_span == 0)
        return trial_weight(trial, shape, 0.25F);
    shape.scale_span =
        example.shape.scale_span >= example.shape.inputs && !quantize_byte_scale_span(shape.format)
            ? quantize_whole_row(shape.inputs)
            : MIN(example.shape.scale_span, LONGEST_SPAN);
    struct weight *weight = trial_require(trial, trial->ops->weight_create(trial->backend, shape));
    if (weight && example.is_reordered && !reverse_inputs(trial, weight, shape.inputs))
        weight = trial_require(trial, NULL);
    if (weight && shape.inputs > 0)
        write_codes(trial, weight, shape);
    return weight;
}

struct weights_call {
    struct trial *trial;
    struct weight *weight;
    struct mixture *mixture;
    int32_t hidden;
    struct lora_site site;
    void *in;
    void *out;
    float *residual;
};

static void embed(void *context, const struct batch *batch)
{
    const struct weights_call *call = context;
    struct backend *backend = call->trial->backend;
    backend->ops->embed(backend, batch, call->weight, call->out, call->residual);
    if (batch->adapters)
        backend->ops->adapt_embedding(backend, batch, &call->site, call->out);
}

static void choose_width(const struct backend_options *model, const void *detail,
                         struct backend_options *small)
{
    (void)model;
    small->max_hidden_size =
        trial_size_like(((const struct weight_example *)detail)->shape.inputs, 2 * LONGEST_SPAN);
}

/* An embedding gives a weight's values as they are read. */
static void run_weight_format(struct trial *trial)
{
    struct weight_example example = {((const struct weight_example *)trial->detail)->shape,
                                     .is_reordered = false};
    struct weight_shape shape = {.outputs = 8, .inputs = trial->options->max_hidden_size};
    size_t count = (size_t)shape.outputs * (size_t)shape.inputs;
    struct weights_call call = {.trial = trial, .weight = weight_like(trial, example, shape)};
    trial->is_all_float32 = true;
    call.out = trial_array(trial, count, DTYPE_FLOAT32, 1);
    call.residual = trial_array(trial, count, DTYPE_FLOAT32, 1);
    trial_step_rows(trial, shape.outputs, embed, &call);
    trial_record(trial, call.out, count, DTYPE_FLOAT32);
    if (example.shape.format != WEIGHT_FP8 || example.shape.scale_span < example.shape.inputs)
        return;
    /* Such a weight may also have been made at load. */
    shape.format = WEIGHT_FP8;
    shape.scale_span = quantize_whole_row(shape.inputs);
    call.weight = trial_weight(trial, shape, 0.25F);
    trial_step_rows(trial, shape.outputs, embed, &call);
    trial_record(trial, call.out, count, DTYPE_FLOAT32);
}

const struct trial_case trial_weight_format = {choose_width, run_weight_format};

static struct expert_routing smaller_routing(struct expert_routing routing)
{
    routing.per_token = MIN(routing.per_token, MOST_CHOSEN);
    routing.experts = MIN(routing.experts, MOST_EXPERTS / MOST_CHOSEN * routing.per_token);
    routing.width = trial_size_like(routing.width, 32);
    return routing;
}

static void choose_experts(const struct backend_options *model, const void *detail,
                           struct backend_options *small)
{
    (void)model;
    const struct weight_example *example = detail;
    small->mixtures = mixture_limits_with(small->mixtures, smaller_routing(example->routing));
    small->max_hidden_size = trial_size_like(example->hidden, LONG_ROW);
    small->max_linear_inputs = small->max_linear_outputs =
        MAX(small->max_hidden_size, 2 * small->mixtures.width);
}

static void mix(void *context, const struct batch *batch)
{
    const struct weights_call *call = context;
    call->trial->ops->run_mixture(
        call->trial->backend, batch->row_count, call->mixture,
        (struct mixture_rows){call->in, call->in, call->out, call->hidden, .out_dtype = DTYPE_FLOAT32});
}

/* The router's logits are exact in any order of sums, so every back end must choose alike. */
static void run_mixture(struct trial *trial, struct expert_routing routing, int32_t hidden, int32_t most_rows)
{
    const struct weight_example *example = trial->detail;
    struct weight *router =
        trial_weight(trial, (struct weight_shape){.outputs = routing.experts, .inputs = hidden}, 0.25F);
    struct expert experts[MOST_EXPERTS];
    for (int32_t i = 0; i < routing.experts; i++) {
        experts[i].gate_up = weight_like(trial, *example,
                                         (struct weight_shape){.outputs = 2 * routing.width,
                                                               .inputs = hidden,
                                                               .gated = true,
                                                               .experts = routing.experts,
                                                               .activation = example->shape.activation});
        experts[i].down = weight_like(
            trial, *example,
            (struct weight_shape){.outputs = hidden, .inputs = routing.width, .experts = routing.experts});
    }
    if (trial->failed)
        return;
    struct weights_call call = {.trial = trial, .hidden = hidden};
    call.mixture = trial_require(trial, trial->ops->mixture_create(trial->backend, routing, router, experts));
    const int32_t counts[] = {3, most_rows};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        size_t values = (size_t)counts[i] * (size_t)hidden;
        call.in = trial_array(trial, values, trial->backend->activation_dtype, 1);
        call.out = trial_array(trial, values, DTYPE_FLOAT32, 1);
        trial_step_rows(trial, counts[i], mix, &call);
        trial_record(trial, call.out, values, DTYPE_FLOAT32);
    }
}

static void run_experts(struct trial *trial)
{
    const struct weight_example *example = trial->detail;
    struct expert_routing routing = smaller_routing(example->routing);
    int32_t hidden = trial->options->max_hidden_size;
    run_mixture(trial, routing, trial_size_like(example->hidden, 160),
                BUSY_EXPERT_ROWS * routing.experts / routing.per_token + 1);
    routing.experts = MIN(routing.experts, 2);
    routing.per_token = MIN(routing.per_token, 2);
    run_mixture(trial, routing, hidden, 1);
}

const struct trial_case trial_experts = {choose_experts, run_experts};

static void allow_adapters(const struct backend_options *model, const void *detail,
                           struct backend_options *small)
{
    (void)detail;
    small->max_lora_rank = MIN(model->max_lora_rank, 11);
    small->max_hidden_size = trial_size_like(model->max_hidden_size, 64);
}

static size_t reserve(struct lora_site *site, size_t floats)
{
    size_t offset = site->slot_bytes;
    site->slot_bytes += ROUND_UP(floats * sizeof(float), 64);
    return offset;
}

/* Slot 1 has the largest rank and DoRA's factors. Slot 2 has rank 1, and where there is one part a whole
 * matrix. */
static struct lora_site make_site(struct trial *trial, int32_t parts, int32_t outputs)
{
    int32_t max_rank = trial->options->max_lora_rank;
    struct lora_site site = {.dtype = lora_dtype(trial->options->compute.dtype, trial->backend->weight_dtype),
                             .inputs = trial->options->max_hidden_size,
                             .part_count = parts};
    size_t inputs = (size_t)site.inputs;
    for (int32_t i = 0; i < parts; i++) {
        struct lora_part *part = &site.parts[i];
        part->outputs = (struct range){i * outputs, outputs};
        part->state = reserve(&site, sizeof(struct lora_state));
        part->a = reserve(&site, max_rank * inputs);
        part->b = reserve(&site, (size_t)max_rank * outputs);
        part->factors = reserve(&site, (size_t)outputs);
        part->whole = parts == 1 ? reserve(&site, outputs * inputs) : 0;
    }
    char *slots = memory_new(ADAPTER_SLOTS, site.slot_bytes);
    for (int32_t i = 0; i < ADAPTER_SLOTS * parts; i++) {
        bool is_first = i < parts;
        char *slot = slots + (is_first ? 0 : site.slot_bytes);
        const struct lora_part *part = &site.parts[i % parts];
        struct lora_state state = {is_first ? max_rank : 1, 0.5F, is_first,
                                   .has_whole = !is_first && part->whole};
        memcpy(slot + part->state, &state, sizeof state);
        trial_fill(trial, slot + part->a, site.dtype, state.rank * inputs, 0.5F);
        trial_fill(trial, slot + part->b, site.dtype, (size_t)state.rank * outputs, 1);
        trial_fill(trial, slot + part->factors, DTYPE_FLOAT32, (size_t)outputs, 1);
        trial_fill(trial, slot + part->whole, site.dtype, state.has_whole ? outputs * inputs : 0, 0.25F);
    }
    site.slots = trial_upload(trial, slots, ADAPTER_SLOTS * site.slot_bytes);
    free(slots);
    return site;
}

static void multiply_adapted(void *context, const struct batch *batch)
{
    const struct weights_call *call = context;
    struct backend *backend = call->trial->backend;
    backend->ops->adapted_linear(backend, batch->row_count, call->in, call->weight, &call->site,
                                 batch->adapters, call->out, backend->activation_dtype);
}

/* A square weight as an embedding and in a product, and then a fused one of three parts. */
static void run_adapters(struct trial *trial)
{
    static const int32_t slots[ADAPTED_ROWS] = {2, 0, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 0};
    int32_t hidden = trial->options->max_hidden_size;
    enum dtype dtype = trial->backend->activation_dtype;
    size_t count = (size_t)MIN(hidden, ADAPTED_ROWS) * (size_t)hidden;
    struct batch batch = {.run_count = 1,
                          .runs = &(struct batch_run){.row_count = MIN(hidden, ADAPTED_ROWS)},
                          .adapters = slots,
                          .draw_adapters = slots};
    struct weights_call call = {.trial = trial, .in = trial_array(trial, count, dtype, 1)};
    call.out = trial_array(trial, LORA_MAX_PARTS * count, DTYPE_FLOAT32, 1);
    call.residual = trial_array(trial, count, DTYPE_FLOAT32, 1);
    for (int32_t parts = 1; parts <= LORA_MAX_PARTS; parts += LORA_MAX_PARTS - 1) {
        call.weight =
            trial_weight(trial, (struct weight_shape){.outputs = parts * hidden, .inputs = hidden}, 0.25F);
        call.site = make_site(trial, parts, hidden);
        if (parts == 1) {
            trial_step(trial, batch, embed, &call);
            trial_record(trial, call.out, count, DTYPE_FLOAT32);
        }
        trial_step(trial, batch, multiply_adapted, &call);
        trial_record(trial, call.out, parts * count, dtype);
    }
}

const struct trial_case trial_adapters = {allow_adapters, run_adapters};
