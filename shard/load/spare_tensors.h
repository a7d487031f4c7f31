/* The tensors of a checkpoint that the model does not use. transformers skips all of them. So does Trireme,
 * unless one shows that config.json describes another network than the one that was saved. */
#pragma once

#include "shard/load/locate.h"

/* `used` says which of the checkpoint's tensors the model loads. Sets `passed_over` on the unused tensors
 * that deserve a warning. Fails on a layer beyond the last, and on a tensor that would change a module that
 * runs, such as a scale. */
bool spare_tensors_check(struct checkpoint *checkpoint, const struct locator *locator,
                         const struct ending *ending, const bool *used, struct error *error);

/* Logs one line about those that were passed over, if there are any. */
void spare_tensors_report(const struct checkpoint *checkpoint);
