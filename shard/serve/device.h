/* Chooses a shard's back end. */
#pragma once

#include "comm/link/link.h"
#include "kernels/ops.h"

/* Whether every shard of a replica has a usable GPU. Collective. */
bool device_all_have_gpus(struct collectives *job);

/* Takes GPUs unless --device forbids it. Under --device auto it takes the CPU only if no shard has a usable
 * GPU and no earlier group had one. Sets `options->max_rows`, and what `report` says of the device.
 * Collective. */
struct backend *device_open(const struct engine_options *engine, struct backend_options *options,
                            struct link_shard *report, struct error *error);
