/* DoRA multiplies each output by its magnitude, divided by the norm of its row of W + scale B A. */
#pragma once

#include "shard/adapters/files.h"

/* Fills factors[outputs.count]. A row's norm needs all its inputs, so a shard that holds only some reads the
 * others from the checkpoint. All shards then get the same bits without communicating. */
bool dora_factors(const struct adapter_files *files, const struct adapted_module *module, float scale,
                  struct range outputs, float *factors, struct error *error);
