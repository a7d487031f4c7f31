#include "shard/models/blocks.h"

#include <math.h>

void block_multiply(const struct decoder *model, int32_t rows, const void *in, const struct weight *weight,
                    const struct lora_site *site, const int32_t *slots, void *out, enum dtype out_dtype)
{
    struct backend *backend = model->backend;
    if (slots)
        backend->ops->adapted_linear(backend, rows, in, weight, site, slots, out, out_dtype);
    else
        backend->ops->linear(backend, rows, in, weight, out, out_dtype);
}

void block_embed(const struct decoder *model, const struct batch *batch)
{
    struct backend *backend = model->backend;
    const struct ops *ops = backend->ops;
    const struct activations *act = &model->act;
    int32_t hidden = model->config.hidden_size;

    ops->embed(backend, batch, model->weights.embedding, act->partial, act->residual);
    if (batch->adapters)
        ops->adapt_embedding(backend, batch, &model->weights.embedding_site, act->partial);
    if (model->config.scaled_embeddings)
        ops->pointwise(backend, batch->row_count, hidden, act->partial, DTYPE_FLOAT32,
                       (struct pointwise){.function = POINTWISE_SCALE, .amount = sqrtf((float)hidden)});
    if (model->supplied)
        ops->embed_supplied(backend, batch, hidden, model->supplied, model->config.vocabulary_size,
                            act->partial);
    if (model->config.learned_positions)
        ops->embed_positions(backend, batch, hidden, model->weights.positions, act->residual);
    if (model->config.token_types)
        ops->add_rows(backend, batch->row_count, hidden, act->residual, model->weights.token_types,
                      DTYPE_FLOAT32, batch->token_types);
}

void block_sum_and_normalize(const struct decoder *model, const struct norm *norm, const struct batch *batch)
{
    const struct activations *act = &model->act;
    model->backend->ops->sum_and_normalize(model->backend, batch->row_count, act->partial, act->residual,
                                           norm, act->normalized);
}

/* A block's last product, into `partial`. Only a stage's first shard adds the bias, so that the sum has it
 * once. */
static void project_out(const struct decoder *model, const struct batch *batch, const void *in,
                        const struct weight *weight, const struct lora_site *site, const float *bias)
{
    struct backend *backend = model->backend;
    int32_t rows = batch->row_count;
    block_multiply(model, rows, in, weight, site, batch->adapters, model->act.partial, DTYPE_FLOAT32);
    if (bias && model->partition.heads.queries.first == 0)
        backend->ops->pointwise(backend, rows, model->config.hidden_size, model->act.partial, DTYPE_FLOAT32,
                                (struct pointwise){.bias = bias});
}

void block_project_qkv(const struct decoder *model, const struct decoder_layer *layer,
                       const struct batch *batch)
{
    struct backend *backend = model->backend;
    const struct ops *ops = backend->ops;
    const struct activations *act = &model->act;
    int32_t rows = batch->row_count;

    block_multiply(model, rows, act->normalized, layer->qkv, &layer->sites.qkv, batch->adapters, act->qkv,
                   backend->activation_dtype);
    if (model->config.qkv_bias)
        ops->pointwise(backend, rows, qkv_width(&model->partition.heads), act->qkv, backend->activation_dtype,
                       (struct pointwise){.bias = layer->qkv_bias});
}

void block_project_attended(const struct decoder *model, const struct decoder_layer *layer,
                            const struct batch *batch)
{
    project_out(model, batch, model->act.attended, layer->attention_output, &layer->sites.attention_output,
                layer->attention_output_bias);
}

void block_feed_forward(const struct decoder *model, const struct decoder_layer *layer,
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
    if (model->config.plain_mlp || batch->adapters)
        block_multiply(model, rows, act->normalized, layer->up, &layer->sites.up, batch->adapters, act->gated,
                       backend->activation_dtype);
    else
        ops->gated_linear(backend, rows, act->normalized, layer->up, act->gated);
    if (model->config.plain_mlp)
        ops->pointwise(backend, rows, model->partition.mlp.count, act->gated, backend->activation_dtype,
                       (struct pointwise){.bias = layer->up_bias,
                                          .function = POINTWISE_ACTIVATE,
                                          .activation = model->config.activation});
    project_out(model, batch, act->gated, layer->down, &layer->sites.down, layer->down_bias);
}

void block_send_to_next_stage(const struct decoder *model, const struct batch *batch)
{
    size_t bytes = (size_t)batch->row_count * model->config.hidden_size * sizeof(float);
    model->backend->ops->send(model->backend, model->act.partial, bytes);
    model->backend->ops->send(model->backend, model->act.residual, bytes);
}

void block_receive_from_previous_stage(const struct decoder *model, const struct batch *batch)
{
    size_t bytes = (size_t)batch->row_count * model->config.hidden_size * sizeof(float);
    model->backend->ops->receive(model->backend, model->act.partial, bytes);
    model->backend->ops->receive(model->backend, model->act.residual, bytes);
}
