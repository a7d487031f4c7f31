#include "shard/models/decoder.h"

#include <math.h>
#include <stdlib.h>

#include "common/memory.h"
#include "shard/models/rope.h"

static int32_t query_width(const struct head_layout *heads)
{
    return heads->queries.count * heads->head_size;
}

void decoder_describe(const struct model_config *config, const struct partition *partition,
                      struct backend_options *options)
{
    const struct head_layout *heads = &partition->heads;
    options->hidden_size = config->hidden_size;
    options->heads = *heads;
    options->unrotated = config->unrotated;
    options->activation = config->activation;
    options->routing = (struct expert_routing){config->experts, config->experts_per_token,
                                               partition->mlp.count, config->renormalize_experts};
    options->max_linear_inputs = MAX(config->hidden_size, MAX(query_width(heads), partition->mlp.count));
    options->max_linear_outputs = MAX(config->hidden_size, MAX(qkv_width(heads), 2 * partition->mlp.count));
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

bool decoder_allocate_scratch(struct decoder *model, int32_t max_rows, int32_t max_draws)
{
    struct backend *backend = model->backend;
    void *(*allocate)(struct backend *, size_t) = backend->ops->allocate;
    const struct head_layout *heads = &model->partition.heads;
    size_t hidden = (size_t)model->config.hidden_size;
    size_t float_column = max_rows * sizeof(float);
    size_t column = max_rows * dtype_size(backend->activation_dtype);
    size_t draws = model->partition.samples ? (size_t)max_draws : 0;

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
           act->drawn && act->logits && create_rotaries(model, max_rows);
}

static void embed(const struct decoder *model, const struct batch *batch)
{
    struct backend *backend = model->backend;
    const struct ops *ops = backend->ops;
    const struct activations *act = &model->act;
    int32_t hidden = model->config.hidden_size;

    ops->embed(backend, batch, model->weights.embedding, act->partial, act->residual);
    if (model->config.scaled_embeddings)
        ops->pointwise(backend, batch->row_count, hidden, act->partial, DTYPE_FLOAT32,
                       (struct pointwise){NULL, POINTWISE_SCALE, sqrtf((float)hidden)});
    if (model->config.learned_positions)
        ops->embed_positions(backend, batch, model->weights.positions, act->residual);
}

static void sum_shards_and_normalize(const struct decoder *model, const struct norm *norm,
                                     const struct batch *batch)
{
    const struct activations *act = &model->act;
    model->backend->ops->sum_and_normalize(model->backend, batch->row_count, act->partial, act->residual,
                                           norm, act->normalized);
}

/* A block's last product, into `partial`. Only a stage's first shard adds the bias, so that the sum has it
 * once. */
static void project_out(const struct decoder *model, int32_t rows, const void *in,
                        const struct weight *weight, const float *bias)
{
    struct backend *backend = model->backend;
    backend->ops->linear(backend, rows, in, weight, model->act.partial, DTYPE_FLOAT32);
    if (bias && model->partition.heads.queries.first == 0)
        backend->ops->pointwise(backend, rows, model->config.hidden_size, model->act.partial, DTYPE_FLOAT32,
                                (struct pointwise){.bias = bias});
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

    ops->linear(backend, rows, act->normalized, layer->qkv, act->qkv, backend->activation_dtype);
    if (config->qkv_bias)
        ops->pointwise(backend, rows, qkv_width(&model->partition.heads), act->qkv, backend->activation_dtype,
                       (struct pointwise){.bias = layer->qkv_bias});
    if (config->head_norms)
        ops->normalize_heads(backend, rows, act->qkv, &layer->head_norms);
    ops->rope_and_store(backend, batch, rotary->rotations, act->qkv, model->kv_pool, kv_layer);
    ops->attention(backend, batch, act->qkv, model->kv_pool, kv_layer, rule_of(config, index), act->attended);
    project_out(model, rows, act->attended, layer->attention_output, layer->attention_output_bias);
}

/* This shard's columns: of the MLP, or of every expert. */
static void feed_forward(const struct decoder *model, const struct decoder_layer *layer,
                         const struct batch *batch)
{
    struct backend *backend = model->backend;
    const struct ops *ops = backend->ops;
    const struct activations *act = &model->act;
    int32_t rows = batch->row_count;

    if (model->config.experts) {
        ops->mix_experts(backend, rows, act->normalized, layer->mixture, act->partial);
        return;
    }
    if (model->config.plain_mlp) {
        ops->linear(backend, rows, act->normalized, layer->up, act->gated, backend->activation_dtype);
        ops->pointwise(backend, rows, model->partition.mlp.count, act->gated, backend->activation_dtype,
                       (struct pointwise){.bias = layer->up_bias, .function = POINTWISE_ACTIVATE});
    } else {
        ops->gated_linear(backend, rows, act->normalized, layer->up, act->gated);
    }
    project_out(model, rows, act->gated, layer->down, layer->down_bias);
}

/* A stage hands on its state as it stands between two layers, so the arithmetic is that of one stage. */
static void send_to_next_stage(const struct decoder *model, const struct batch *batch)
{
    size_t bytes = (size_t)batch->row_count * model->config.hidden_size * sizeof(float);
    model->backend->ops->send(model->backend, model->act.partial, bytes);
    model->backend->ops->send(model->backend, model->act.residual, bytes);
}

static void receive_from_previous_stage(const struct decoder *model, const struct batch *batch)
{
    size_t bytes = (size_t)batch->row_count * model->config.hidden_size * sizeof(float);
    model->backend->ops->receive(model->backend, model->act.partial, bytes);
    model->backend->ops->receive(model->backend, model->act.residual, bytes);
}

static void draw_tokens(const struct decoder *model, const struct batch *batch)
{
    struct backend *backend = model->backend;
    const struct ops *ops = backend->ops;
    const struct activations *act = &model->act;
    sum_shards_and_normalize(model, &model->weights.final_norm, batch);
    ops->select_draw_rows(backend, batch, act->normalized, act->drawn);
    ops->linear(backend, batch->draw_count, act->drawn, model->weights.head, act->logits, DTYPE_FLOAT32);
    if (model->config.logit_cap > 0)
        ops->pointwise(backend, batch->draw_count, model->partition.vocabulary.count, act->logits,
                       DTYPE_FLOAT32,
                       (struct pointwise){NULL, POINTWISE_CAP, (float)model->config.logit_cap});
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
        backend->ops->rope_rotations(backend, batch, rotary->frequencies, rotary->amplitude,
                                     rotary->rotations);
    if (model->partition.embeds)
        embed(model, batch);
    else
        receive_from_previous_stage(model, batch);
    for (int32_t index = layers.first; index < layers.first + layers.count; index++) {
        const struct decoder_layer *layer = &model->weights.layers[index];
        sum_shards_and_normalize(model, &layer->attention_norm, batch);
        attend(model, index, batch);
        sum_shards_and_normalize(model, &layer->mlp_norm, batch);
        feed_forward(model, layer, batch);
    }
    if (!model->partition.samples)
        send_to_next_stage(model, batch);
    else if (batch->draw_count > 0)
        draw_tokens(model, batch);
}
