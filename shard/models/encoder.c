#include "shard/models/encoder.h"

#include <math.h>

#include "shard/models/blocks.h"

/* This shard's heads. */
static void attend(const struct decoder *model, const struct decoder_layer *layer, const struct batch *batch)
{
    block_project_qkv(model, layer, batch);
    model->backend->ops->whole_attention(model->backend, batch, model->act.qkv, &model->partition.heads,
                                         1 / sqrtf((float)model->config.score_divisor), model->act.attended);
    block_project_attended(model, layer, batch);
}

/* With `post_norms`, the norm before a block is the one that the checkpoint has after the block before. */
void encoder_run_layers(const struct decoder *model, const struct batch *batch)
{
    struct range layers = model->partition.layers;
    for (int32_t index = layers.first; index < layers.first + layers.count; index++) {
        const struct decoder_layer *layer = &model->weights.layers[index];
        block_sum_and_normalize(model, &layer->attention_norm, batch);
        attend(model, layer, batch);
        block_sum_and_normalize(model, &layer->mlp_norm, batch);
        block_feed_forward(model, layer, batch);
    }
}

void encoder_forward(void *encoder, const struct batch *batch)
{
    const struct decoder *model = encoder;
    if (model->partition.embeds)
        block_embed(model, batch);
    else
        block_receive_from_previous_stage(model, batch);
    encoder_run_layers(model, batch);
    if (model->partition.samples)
        head_forward(model, batch);
    else
        block_send_to_next_stage(model, batch);
}
