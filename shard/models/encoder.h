/* The forward pass of a model with `config.encoder`, in which each row sees all of its run and no KV pool is
 * used. Its sizes, heads and activation are its own, so it may share a back end with a decoder. */
#pragma once

#include "shard/models/decoder.h"

/* Runs this stage's layers. Before and after, the stream is `act.residual` plus the sum of `act.partial` over
 * the shards. Of `batch` it needs only `runs` and the counts of rows and runs. */
void encoder_run_layers(const struct decoder *model, const struct batch *batch);

/* A `forward_function` of a `struct decoder`: from tokens to the task's vectors. */
void encoder_forward(void *encoder, const struct batch *batch);
