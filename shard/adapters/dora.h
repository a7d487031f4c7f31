/* DoRA multiplies each output by its magnitude over the length of its row of W + scale B A. */
#pragma once

#include "shard/adapters/files.h"

/* factors[outputs.count]. A row's length needs all its inputs, so a shard that holds only some reads the
 * others from the checkpoint. All shards then have the same bits without a word between them. */
bool dora_factors(const struct adapter_files *files, const struct adapted_module *module, float scale,
                  struct range outputs, float *factors, struct error *error);
