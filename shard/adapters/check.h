/* Checks that an adapter fits the base model. Every shard checks the whole adapter, so all report the same
 * error. */
#pragma once

#include "shard/adapters/files.h"

/* Fails on a missing, misshapen or unexpected tensor anywhere in the model. `whole` is the layout of a shard
 * that is alone. */
bool adapter_check_tensors(const struct adapter_files *files, const struct adapter_layout *whole,
                           struct error *error);
