/* A hash of every value that a group of shards has loaded. The hash is the same on every layout.
 *
 * Each shard hashes its own slices as it reads them, and the fingerprints add up (see
 * checkpoint/fingerprint.h). Weights that several shards hold must count once, and must be equal on all of
 * them, so they have sums of their own. Those are the weights that every shard of a stage holds, each KV
 * head, and the last stage's copy of a tied embedding. */
#pragma once

#include <stdatomic.h>

#include "base/types/collectives.h"
#include "checkpoint/fingerprint.h"
#include "model/slice.h"

struct identity {
    _Atomic uint64_t *sums; /* this shard's; any thread may add to them */
    size_t sum_count;
    /* For each of the stack's block specs: the place of its first KV head's sum, and this shard's heads. */
    int32_t first_head_sum[STACK_MAX_BLOCK_SPECS];
    struct range own_kv_heads[STACK_MAX_BLOCK_SPECS];
    bool embeds;
    /* The whole group's hashes, which `identity_combine` sets. */
    uint64_t body; /* the layers, embeddings, output head and tower */
    uint64_t head; /* a classifier, or Dense modules */
};

struct identity identity_create(const struct model_slice *slice);
void identity_free(struct identity *identity);

/* The tensor part that some values belong to. It determines which other shards hold the same values. */
struct holding {
    struct identity *identity;
    const struct tensor_spec *spec;
    int part;
    int32_t first_row; /* of that part in its tensor */
};

/* Adds a block with some of this shard's rows of the part, and all of its columns. */
void identity_add(struct holding holding, uint64_t key, struct byte_block block);
/* Adds `width` bytes for each of these rows, which do not depend on the shard's columns. */
void identity_add_rows(struct holding holding, uint64_t key, const void *bytes, struct range rows,
                       size_t width);
/* Adds bytes that belong to this shard's columns, and do not depend on its rows. */
void identity_add_columns(struct holding holding, uint64_t key, const void *bytes, size_t first_byte,
                          size_t width);

/* Sets `body` and `head`. Collective over the job that `stage` is part of. Fails, on every shard, if two have
 * read different values for the same weights. */
bool identity_combine(struct identity *identity, struct collectives *stage, struct error *error);
