/* How many of this host's GPUs a model needs, worked out before any shard starts. */
#pragma once

#include "comm/link/link.h"

/* Turns a `*tensor_shards` of 0 into the fewest GPUs in a stage that hold the model, or into 1 if it will run
 * on the CPU. Refuses a layout whose GPUs certainly cannot hold it. Stages and shares are those of `setup`,
 * and all replicas are on this host. The GPUs are probed by a child process. */
bool gpu_fit_layout(const struct link_setup *setup, int32_t replicas, int32_t *tensor_shards,
                    struct error *error);
