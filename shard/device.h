/* Chooses a shard's back end. */
#pragma once

#include "comm/link/link.h"
#include "kernels/ops.h"

/* --max-num-batched-tokens, or the device's default. */
int32_t device_max_rows(const struct engine_options *engine, bool on_gpu);

/* Sets `max_rows` to that, or to the longest whole run if that is more, and bounds `max_vectors` by it. */
void device_size_steps(const struct engine_options *engine, bool on_gpu, struct backend_options *options);

/* Takes GPUs if every shard has one and --device allows it, and sets `options->max_rows`. Collective. */
struct backend *device_open(const struct engine_options *engine, struct backend_options *options,
                            struct error *error);
