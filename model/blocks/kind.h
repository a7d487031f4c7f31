/* What a kind of block says about itself without any device: how shards divide it, which tensors and scratch
 * memory it has, and what it caches. Its forward pass is in shard/layers/. */
#pragma once

#include "model/cache_spec.h"
#include "model/slice.h"

struct block_kind {
    /* The usual names of the norms before and after the block. */
    const char *norm_before;
    const char *norm_after;

    /* The number of weights that one token is multiplied by, divided by the hidden size. Pipeline stages are
     * balanced by this figure. */
    double (*work)(const struct block_spec *spec);
    struct block_share (*share)(const struct block_spec *spec, const struct stage_place *place);
    /* Adds this shard's tensors and scratch memory, and notes them in `block`. */
    void (*list)(struct lister *lister, struct block_slice *block);
    /* NULL for a kind of block that keeps no state between steps. */
    struct cache_spec (*cache)(const struct block_spec *spec, const struct block_share *share);
    /* NULL unless it has caches of entries. Such a block is the first of its layer. */
    struct entry_specs (*entry_caches)(const struct block_spec *spec);
    /* NULL, or whether the block takes the residual stream without a norm, and has its own norms within. */
    bool (*reads_stream)(const struct block_spec *spec);
};

#define DECLARE_BLOCK_KIND(type, name) extern const struct block_kind block_kind_##name;
FOR_EACH_BLOCK(DECLARE_BLOCK_KIND)

const struct block_kind *block_kind_of(const struct block_spec *spec);
