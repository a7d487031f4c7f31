/* Many models whose config ties the output head to the embedding save both tensors. As in transformers 5,
 * they are tied only if they hold the same values; otherwise the saved head is used. */
#pragma once

#include "shard/load/locate.h"

/* Compares part `share.first` of `share.count` of the rows, so that shards can divide the work. The
 * checkpoint has passed `load_check`. `*differs` is false if there are no such two tensors. */
bool tied_head_compare(const struct checkpoint *checkpoint, const struct model_config *config,
                       struct range share, bool *differs, struct error *error);
