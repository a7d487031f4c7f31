/* Latent attention in which each query attends only to the tokens that an indexer selects, as in
 * DeepSeek-V3.2. A token's entry is its latent vector and then its rotated key. */
#pragma once

#include "model/blocks/indexer.h"
#include "model/blocks/latent.h"

enum selection_source {
    SELECTION_OWN,
    SELECTION_EARLIER, /* the layer has no indexer, and takes what the last one has selected */
};

struct sparse_spec {
    struct latent_spec latent;
    struct indexer_spec indexer;
    enum rope_pairs index_pairs; /* RoPE turns the first elements of the indexer's heads */
    enum selection_source selection;
};

/* Places in `block_slice.tensors`, after those of latent attention. */
enum sparse_tensor {
    SPARSE_KEYS = LATENT_TENSOR_COUNT, /* [the indexer's head size, hidden] */
    SPARSE_KEY_SCALE,                  /* these two: of a layer norm */
    SPARSE_KEY_BIAS,
    SPARSE_INDEXER,
};

/* Places in `entry_specs`. */
enum sparse_cache {
    SPARSE_LATENTS,
    SPARSE_INDEX_KEYS,
};
