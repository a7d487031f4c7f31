/* Chooses a shard's back end. */
#pragma once

#include "comm/link/link.h"
#include "kernels/ops.h"

/* Completes `options` with the device's default for `max_rows`, where that is 0. Collective. */
struct backend *device_open(const struct engine_options *engine, struct backend_options *options,
                            struct error *error);
