/* The steps that decoders and encoders have in common. Each reads and writes `model->act`. */
#pragma once

#include "shard/models/decoder.h"

/* `linear`, with the adapter in each row's slot if there are `slots`. */
void block_multiply(const struct decoder *model, int32_t rows, const void *in, const struct weight *weight,
                    const struct lora_site *site, const int32_t *slots, void *out, enum dtype out_dtype);

/* Starts `partial` and `residual`. */
void block_embed(const struct decoder *model, const struct batch *batch);

/* Sums `partial` over the shards into `residual`, and fills `normalized`. */
void block_sum_and_normalize(const struct decoder *model, const struct norm *norm, const struct batch *batch);

/* From `normalized` to `qkv`, and from `attended` to `partial`. */
void block_project_qkv(const struct decoder *model, const struct decoder_layer *layer,
                       const struct batch *batch);
void block_project_attended(const struct decoder *model, const struct decoder_layer *layer,
                            const struct batch *batch);

/* From `normalized` to `partial`, through this shard's columns: of the MLP, or of every expert. */
void block_feed_forward(const struct decoder *model, const struct decoder_layer *layer,
                        const struct batch *batch);

/* A stage hands on its state as it stands between two layers, so the arithmetic is that of one stage. */
void block_send_to_next_stage(const struct decoder *model, const struct batch *batch);
void block_receive_from_previous_stage(const struct decoder *model, const struct batch *batch);
