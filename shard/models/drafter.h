/* The forward passes of a model that drafts. Its batches have one page table, the first of its target's, and
 * no adapters. */
#pragma once

#include "shard/models/model.h"

/* Each is a `forward_function` of a `struct model`. The first pass takes tokens that are known. A later one
 * has one row for each of the leading draws of the pass before. */
void drafter_first_pass(void *drafter, const struct batch *batch);
void drafter_later_pass(void *drafter, const struct batch *batch);

/* Part of the target's step, once its stack has finished: stores the feature of each row in the row's page.
 */
void drafter_keep_features(const struct model *drafter, const struct batch *batch);
