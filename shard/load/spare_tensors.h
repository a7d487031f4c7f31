/* The tensors of a checkpoint that the model has no place for. transformers passes over all of them. So do
 * we, unless one shows that config.json describes another network than the one that was saved. */
#pragma once

#include "shard/load/locate.h"

/* `used` says which of the checkpoint's tensors the model loads. Sets `passed_over` on those that the
 * operator should hear of. Fails on a further layer, and on what would change a module that runs, such as a
 * scale. */
bool spare_tensors_check(struct checkpoint *checkpoint, const struct locator *locator,
                         const struct ending *ending, const bool *used, struct error *error);

/* Logs one line about those that were passed over, if there are any. */
void spare_tensors_report(const struct checkpoint *checkpoint);
