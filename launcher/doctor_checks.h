/* The server's start-up check, without a model: `trireme doctor` starts small ones with random weights. */
#pragma once

#include "base/types/collectives.h"
#include "kernels/cuda/plugin.h"

/* Rank 0 prints each part's verdict and time. Fails if a model does not start, or if a variant had to be
 * replaced. Collective. */
bool doctor_check_gpus(struct collectives *ranks, const struct cuda_plugin *plugin, struct error *error);
