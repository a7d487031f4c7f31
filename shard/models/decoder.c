#include "shard/models/decoder.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "model/rope_frequencies.h"
#include "shard/models/blocks.h"

static int32_t query_width(const struct head_layout *heads)
{
    return heads->queries.count * heads->head_size;
}

struct attention_shape decoder_attention_shape(const struct model_config *config,
                                               const struct partition *partition)
{
    struct attention_shape shape = {partition->heads, config->unrotated,
                                    .caps_scores = config->score_cap > 0};
    for (int32_t index = 0; index < config->layers; index++)
        shape.has_windows |= config->slides[index];
    return shape;
}

struct expert_routing decoder_routing(const struct model_config *config, const struct partition *partition)
{
    return (struct expert_routing){config->experts, config->experts_per_token, partition->mlp.count,
                                   config->renormalize_experts};
}

void decoder_describe(const struct model_config *config, const struct partition *partition,
                      struct backend_options *options)
{
    const struct head_layout *heads = &partition->heads;
    int32_t inputs = MAX(config->hidden_size, MAX(query_width(heads), partition->mlp.count));
    int32_t outputs = MAX(config->hidden_size, MAX(qkv_width(heads), 2 * partition->mlp.count));
    options->max_hidden_size = MAX(options->max_hidden_size, config->hidden_size);
    options->max_linear_inputs = MAX(options->max_linear_inputs, inputs);
    options->max_linear_outputs = MAX(options->max_linear_outputs, outputs);
    if (config->experts)
        options->mixtures = mixture_limits_with(options->mixtures, decoder_routing(config, partition));
    if (config->encoder)
        options->whole_runs = (struct whole_run_limits){
            config->is_tower ? config->max_context : options->max_context, config->head_size};
    head_describe(config, partition, options);
}

static bool create_attention(struct decoder *model)
{
    if (model->config.encoder)
        return true;
    model->attention = model->backend->ops->attention_kind_create(
        model->backend, decoder_attention_shape(&model->config, &model->partition));
    return model->attention;
}

static int rotary_count(const struct model_config *config)
{
    return config->learned_positions ? 0 : 1 + config->has_sliding_rope;
}

static bool create_rotaries(struct decoder *model, int32_t max_rows)
{
    struct backend *backend = model->backend;
    int32_t rotated = model->config.head_size - model->config.unrotated;
    size_t frequency_bytes = rotated / 2 * sizeof(float);
    for (int i = 0; i < rotary_count(&model->config); i++) {
        const struct rope_config *rope = i == 0 ? &model->config.rope : &model->config.sliding_rope;
        struct rotary *rotary = &model->rotaries[i];
        *rotary = (struct rotary){backend->ops->allocate(backend, frequency_bytes),
                                  backend->ops->allocate(backend, sizeof(float) * max_rows * rotated),
                                  (float)rope->amplitude};
        if (!rotary->frequencies || !rotary->rotations)
            return false;
        float *frequencies = memory_new(frequency_bytes, 1);
        rope_frequencies(rope, rotated, frequencies);
        backend->ops->upload(backend, rotary->frequencies, frequencies, frequency_bytes);
        free(frequencies);
    }
    return true;
}

static bool create_store(struct decoder *model)
{
    if (model->supplied_rows == 0 || !model->partition.embeds || model->partition.heads.queries.first > 0)
        return true;
    model->supplied = model->backend->ops->allocate(model->backend, sizeof(float) * model->supplied_rows *
                                                                        model->config.hidden_size);
    return model->supplied;
}

bool decoder_allocate_scratch(struct decoder *model, int32_t max_rows, int32_t max_draws)
{
    struct backend *backend = model->backend;
    void *(*allocate)(struct backend *, size_t) = backend->ops->allocate;
    const struct head_layout *heads = &model->partition.heads;
    size_t hidden = (size_t)model->config.hidden_size;
    size_t float_column = max_rows * sizeof(float);
    size_t column = max_rows * dtype_size(backend->activation_dtype);
    size_t draws =
        model->partition.samples && model->config.task.kind == TASK_GENERATE ? (size_t)max_draws : 0;

    struct activations *act = &model->act;
    *act = (struct activations){
        .residual = allocate(backend, float_column * hidden),
        .partial = allocate(backend, float_column * hidden),
        .normalized = allocate(backend, column * hidden),
        .qkv = allocate(backend, column * qkv_width(heads)),
        .attended = allocate(backend, column * query_width(heads)),
        .gated = allocate(backend, model->config.experts ? 0 : column * model->partition.mlp.count),
        .drawn = allocate(backend, draws * dtype_size(backend->activation_dtype) * hidden),
        .logits = allocate(backend, draws * sizeof(float) * model->partition.vocabulary.count),
    };
    return act->residual && act->partial && act->normalized && act->qkv && act->attended && act->gated &&
           act->drawn && act->logits && create_attention(model) && create_rotaries(model, max_rows) &&
           create_store(model) && head_allocate_scratch(model, max_rows, max_draws);
}

static struct attention_rule rule_of(const struct model_config *config, int32_t index)
{
    return (struct attention_rule){
        .scale =
            1 / sqrtf((float)config->score_divisor) / (float)(config->scale_falls_with_depth ? index + 1 : 1),
        .cap = (float)config->score_cap,
        .window = config->slides[index] ? config->window : 0,
    };
}

/* This shard's heads. */
static void attend(const struct decoder *model, int32_t index, const struct batch *batch)
{
    struct backend *backend = model->backend;
    const struct ops *ops = backend->ops;
    const struct model_config *config = &model->config;
    const struct decoder_layer *layer = &model->weights.layers[index];
    const struct activations *act = &model->act;
    const struct rotary *rotary = &model->rotaries[config->has_sliding_rope && config->slides[index]];
    int32_t kv_layer = index - model->partition.layers.first;
    int32_t rows = batch->row_count;

    block_project_qkv(model, layer, batch);
    if (config->head_norms)
        ops->normalize_heads(backend, rows, act->qkv, &model->partition.heads, &layer->head_norms);
    ops->rope_and_store(backend, batch, model->attention, rotary->rotations, act->qkv, model->kv_pool,
                        kv_layer);
    ops->attention(backend, batch, model->attention, act->qkv, model->kv_pool, kv_layer,
                   rule_of(config, index), act->attended);
    block_project_attended(model, layer, batch);
}

static void draw_tokens(const struct decoder *model, const struct batch *batch)
{
    struct backend *backend = model->backend;
    const struct ops *ops = backend->ops;
    const struct activations *act = &model->act;
    block_sum_and_normalize(model, &model->weights.final_norm, batch);
    ops->select_draw_rows(backend, batch, model->config.hidden_size, act->normalized, act->drawn);
    block_multiply(model, batch->draw_count, act->drawn, model->weights.head, &model->weights.head_site,
                   batch->draw_adapters, act->logits, DTYPE_FLOAT32);
    if (model->config.logit_cap > 0)
        ops->pointwise(
            backend, batch->draw_count, model->partition.vocabulary.count, act->logits, DTYPE_FLOAT32,
            (struct pointwise){.function = POINTWISE_CAP, .amount = (float)model->config.logit_cap});
    ops->sample(backend, batch, act->logits);
}

void decoder_forward(void *decoder, const struct batch *batch)
{
    const struct decoder *model = decoder;
    struct backend *backend = model->backend;
    struct range layers = model->partition.layers;
    if (batch->row_count == 0) { /* the draws that the step before deferred */
        backend->ops->sample(backend, batch, model->act.logits);
        return;
    }

    for (const struct rotary *rotary = model->rotaries;
         rotary < model->rotaries + rotary_count(&model->config); rotary++)
        backend->ops->rope_rotations(backend, batch, model->config.head_size - model->config.unrotated,
                                     rotary->frequencies, rotary->amplitude, rotary->rotations);
    if (model->partition.embeds)
        block_embed(model, batch);
    else
        block_receive_from_previous_stage(model, batch);
    for (int32_t index = layers.first; index < layers.first + layers.count; index++) {
        const struct decoder_layer *layer = &model->weights.layers[index];
        block_sum_and_normalize(model, &layer->attention_norm, batch);
        attend(model, index, batch);
        block_sum_and_normalize(model, &layer->mlp_norm, batch);
        block_feed_forward(model, layer, batch);
    }
    if (!model->partition.samples)
        block_send_to_next_stage(model, batch);
    else if (model->config.task.kind != TASK_GENERATE)
        head_forward(model, batch);
    else if (batch->draw_count > 0)
        draw_tokens(model, batch);
}
