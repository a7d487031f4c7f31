/* How many of this host's GPUs a model needs, worked out before any shard starts. */
#pragma once

#include "comm/link/link.h"

/* Turns a `*shards` of 0 into the fewest GPUs that hold the model, or into 1 if it will run on the CPU.
 * Refuses a count whose GPUs certainly cannot hold it. The GPUs are probed by a child process. */
bool gpu_fit_shards(const struct link_setup *setup, int32_t *shards, struct error *error);
