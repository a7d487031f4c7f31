#include "shard/models/model.h"

#include <stdlib.h>

#include "shard/models/endings.h"

void model_raise_limits(const struct model_slice *slice, struct backend_options *options)
{
    const struct model_config *config = slice->config;
    stack_raise_limits(&config->stack, slice->partition.blocks, options->max_context, options);
    options->max_rows = options->whole_runs.rows;
    options->has_coordinates = model_config_has_coordinates(config);
    const struct tower_config *tower = &config->tower;
    if (tower->kind) {
        stack_raise_limits(&tower->stack, slice->partition.tower_blocks, tower_most_patches(tower), options);
        options->max_rows = MAX(options->max_rows, tower_least_band(tower));
    }
    if (tower->tap_count > 0)
        options->max_hidden_size = MAX(options->max_hidden_size, tower_group_size(tower));
    FOR_EACH_TENSOR (spec, slice) {
        if (spec->kind != TENSOR_MATRIX)
            continue;
        options->max_linear_inputs = MAX(options->max_linear_inputs, spec->columns.own.count);
        if (!spec->has_token_rows)
            options->max_linear_outputs = MAX(options->max_linear_outputs, tensor_own_rows(spec));
    }
    const struct ending *ending = &slice->ending.spec;
    options->vector_width = ending->vector_width;
    if (ending->vector_width > 0)
        options->max_vectors = ending->vector_per_token ? INT32_MAX : options->max_slots;
}

static struct stack stack_of(const struct model *model, const struct stack_slice *slice,
                             const struct block_share *shares)
{
    return (struct stack){.backend = model->backend,
                          .slice = slice,
                          .shares = shares,
                          .tensors = model->tensors,
                          .buffers = model->buffers,
                          .leads_stage = model->slice->partition.leads_stage};
}

struct model model_create(const struct model_slice *slice, struct backend *backend)
{
    struct model model = {.backend = backend,
                          .slice = slice,
                          .tensors = memory_new(slice->tensors.count, sizeof *model.tensors),
                          .buffers = memory_new(slice->buffers.count, sizeof *model.buffers),
                          .features.width = slice->drafter.feature_values};
    model.stack = stack_of(&model, &slice->stack, slice->partition.blocks);
    if (slice->tower.stack.spec)
        model.tower =
            (struct tower){.config = &slice->config->tower,
                           .slice = &slice->tower,
                           .own_values = slice->partition.patch_values,
                           .merger_width = slice->partition.merger_columns.count,
                           .stack = stack_of(&model, &slice->tower.stack, slice->partition.tower_blocks)};
    return model;
}

bool model_create_shared(struct model *model)
{
    return stack_create_shared(&model->stack) &&
           (!model->tower.slice || stack_create_shared(&model->tower.stack));
}

bool model_allocate_buffers(struct model *model, const struct buffer_limits *limits)
{
    struct backend *backend = model->backend;
    const buffer_list *specs = &model->slice->buffers;
    model->limits = *limits;
    for (size_t id = 1; id < specs->count; id++) {
        model->buffers[id] = backend->ops->allocate(
            backend, buffer_spec_bytes(specs->items[id], limits, backend->activation_dtype));
        if (!model->buffers[id])
            return false;
    }
    stack_bind_buffers(&model->stack);
    return !model->tower.slice || tower_bind_buffers(&model->tower, limits->rows[ROW_PER_BAND_PATCH]);
}

bool model_bind_weights(struct model *model)
{
    return stack_bind_weights(&model->stack) &&
           (!model->tower.slice || stack_bind_weights(&model->tower.stack));
}

void model_free(struct model *model)
{
    stack_free(&model->stack);
    tower_free(&model->tower);
    free(model->tensors);
    free(model->buffers);
    *model = (struct model){0};
}

float *model_supplied_rows(const struct model *model)
{
    return model->limits.rows[ROW_PER_SUPPLIED] > 0 ? model->buffers[model->slice->embedding.supplied] : NULL;
}

/* Starts the stack's `partial` and `residual`. */
static void embed(const struct model *model, const struct batch *batch)
{
    struct backend *backend = model->backend;
    const struct ops *ops = backend->ops;
    const struct model_config *config = model->slice->config;
    const struct embedding_slice *slice = &model->slice->embedding;
    const struct device_tensor *tokens = &model->tensors[slice->tokens];
    const float *supplied = model_supplied_rows(model);
    float *partial = model->stack.partial;
    float *residual = model->stack.residual;
    int32_t hidden = config->stack.hidden_size;

    ops->embed(backend, batch, tokens->weight, partial, residual);
    if (batch->adapters)
        ops->adapt_embedding(backend, batch, &tokens->site, partial);
    if (supplied && config->embedding.scales_supplied_rows)
        ops->embed_supplied(backend, batch, hidden, supplied, config->vocabulary_size, partial);
    if (config->embedding.scale > 0)
        ops->pointwise(backend, batch->row_count, hidden, partial, DTYPE_FLOAT32,
                       (struct pointwise){.function = POINTWISE_SCALE, .amount = config->embedding.scale});
    if (supplied && !config->embedding.scales_supplied_rows)
        ops->embed_supplied(backend, batch, hidden, supplied, config->vocabulary_size, partial);
    if (slice->positions)
        ops->embed_positions(backend, batch, hidden, model->tensors[slice->positions].values, residual);
    if (slice->token_types)
        ops->add_rows(backend, batch->row_count, hidden, residual, model->tensors[slice->token_types].values,
                      DTYPE_FLOAT32, batch->token_types);
}

/* Deepstack adds to an image's rows after the first few layers, which are on the first stage. */
static void run_layers(const struct model *model, const struct batch *batch)
{
    const struct model_config *config = model->slice->config;
    int32_t taps = model_supplied_rows(model) ? config->tower.tap_count : 0;
    for (int32_t layer = 0; layer < taps; layer++) {
        stack_forward(&model->stack, batch, layer, layer + 1);
        model->backend->ops->add_supplied(model->backend, batch, config->stack.hidden_size,
                                          tower_tap_rows(&model->tower, layer), config->vocabulary_size,
                                          model->stack.partial);
    }
    stack_forward(&model->stack, batch, taps, config->stack.layer_count);
}

void model_forward(void *model, const struct batch *batch)
{
    const struct model *own = model;
    const struct partition *partition = &own->slice->partition;
    if (batch->row_count == 0) {
        ending_sample_deferred(own, batch);
        return;
    }

    stack_rotate(&own->stack, batch);
    if (partition->embeds)
        embed(own, batch);
    else
        stack_receive_from_previous_stage(&own->stack, batch);
    run_layers(own, batch);
    if (partition->samples)
        ending_forward(own, batch);
    else
        stack_send_to_next_stage(&own->stack, batch);
}
