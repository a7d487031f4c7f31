#include "shard/models/decoder.h"

#include <math.h>
#include <stdlib.h>

#include "common/memory.h"
#include "shard/models/rope.h"

static int32_t query_width(const struct head_layout *heads)
{
    return heads->queries.count * heads->head_size;
}

static int32_t qkv_width(const struct head_layout *heads)
{
    return (heads->queries.count + 2 * heads->kv.count) * heads->head_size;
}

void decoder_describe(const struct model_config *config, const struct partition *partition,
                      struct backend_options *options)
{
    const struct head_layout *heads = &partition->heads;
    options->hidden_size = config->hidden_size;
    options->heads = *heads;
    options->max_linear_inputs = MAX(config->hidden_size, MAX(query_width(heads), partition->mlp.count));
    options->max_linear_outputs = MAX(config->hidden_size, MAX(qkv_width(heads), 2 * partition->mlp.count));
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
    size_t frequency_bytes = heads->head_size / 2 * sizeof(float);

    struct activations *act = &model->act;
    *act = (struct activations){
        .residual = allocate(backend, float_column * hidden),
        .partial = allocate(backend, float_column * hidden),
        .normalized = allocate(backend, column * hidden),
        .rotations = allocate(backend, float_column * heads->head_size),
        .qkv = allocate(backend, column * qkv_width(heads)),
        .attended = allocate(backend, column * query_width(heads)),
        .gated = allocate(backend, column * model->partition.mlp.count),
        .drawn = allocate(backend, draws * dtype_size(backend->activation_dtype) * hidden),
        .logits = allocate(backend, draws * sizeof(float) * model->partition.vocabulary.count),
    };
    model->frequencies = allocate(backend, frequency_bytes);
    if (!act->residual || !act->partial || !act->normalized || !act->rotations || !act->qkv ||
        !act->attended || !act->gated || !act->drawn || !act->logits || !model->frequencies)
        return false;

    float *frequencies = memory_new(frequency_bytes, 1);
    rope_frequencies(&model->config.rope, heads->head_size, frequencies);
    backend->ops->upload(backend, model->frequencies, frequencies, frequency_bytes);
    free(frequencies);
    return true;
}

static void sum_shards_and_normalize(const struct decoder *model, const float *scale,
                                     const struct batch *batch)
{
    const struct activations *act = &model->act;
    model->backend->ops->sum_and_normalize(model->backend, batch->row_count, act->partial, act->residual,
                                           scale, (float)model->config.norm_epsilon, act->normalized);
}

/* This shard's heads. */
static void attend(const struct decoder *model, int32_t index, const struct batch *batch)
{
    struct backend *backend = model->backend;
    const struct ops *ops = backend->ops;
    const struct decoder_layer *layer = &model->weights.layers[index];
    const struct activations *act = &model->act;
    int32_t kv_layer = index - model->partition.layers.first;
    float scale = 1 / sqrtf((float)model->config.head_size);

    ops->linear(backend, batch->row_count, act->normalized, layer->qkv, act->qkv, backend->activation_dtype);
    ops->rope_and_store(backend, batch, act->rotations, act->qkv, model->kv_pool, kv_layer);
    ops->attention(backend, batch, act->qkv, model->kv_pool, kv_layer, scale, act->attended);
    ops->linear(backend, batch->row_count, act->attended, layer->attention_output, act->partial,
                DTYPE_FLOAT32);
}

/* This shard's columns. */
static void feed_forward(const struct decoder *model, const struct decoder_layer *layer,
                         const struct batch *batch)
{
    struct backend *backend = model->backend;
    const struct activations *act = &model->act;
    backend->ops->gated_linear(backend, batch->row_count, act->normalized, layer->up, act->gated);
    backend->ops->linear(backend, batch->row_count, act->gated, layer->down, act->partial, DTYPE_FLOAT32);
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
    sum_shards_and_normalize(model, model->weights.final_norm.scale, batch);
    ops->select_draw_rows(backend, batch, act->normalized, act->drawn);
    ops->linear(backend, batch->draw_count, act->drawn, model->weights.head, act->logits, DTYPE_FLOAT32);
    ops->sample(backend, batch, act->logits);
}

void decoder_forward(void *decoder, const struct batch *batch)
{
    const struct decoder *model = decoder;
    struct backend *backend = model->backend;
    const struct activations *act = &model->act;
    struct range layers = model->partition.layers;

    backend->ops->rope_rotations(backend, batch, model->frequencies, act->rotations);
    if (model->partition.embeds)
        backend->ops->embed(backend, batch, model->weights.embedding, act->partial, act->residual);
    else
        receive_from_previous_stage(model, batch);
    for (int32_t index = layers.first; index < layers.first + layers.count; index++) {
        const struct decoder_layer *layer = &model->weights.layers[index];
        sum_shards_and_normalize(model, layer->attention_norm.scale, batch);
        attend(model, index, batch);
        sum_shards_and_normalize(model, layer->mlp_norm.scale, batch);
        feed_forward(model, layer, batch);
    }
    if (!model->partition.samples)
        send_to_next_stage(model, batch);
    else if (batch->draw_count > 0)
        draw_tokens(model, batch);
}
