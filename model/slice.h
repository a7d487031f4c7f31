/* One shard's slice of a model: its blocks, and the one list of tensors and of buffers that they refer to.
 * Checking a checkpoint, creating and filling weights, placing adapters and estimating memory all go through
 * these lists, whether a tensor is a decoder's, an encoder's, a tower's or a head's. */
#pragma once

#include "model/buffer_spec.h"
#include "model/ending.h"
#include "model/partition.h"
#include "model/tensor_spec.h"

enum {
    BLOCK_MAX_TENSORS = 20,
    STACK_SCRATCH_BUFFERS = 4,
};

/* What happens between two blocks: the shards' outputs are summed, and the residual stream is normalized. */
struct norm_slice {
    tensor_id scale;
    tensor_id bias;
    /* The scale of the norm that some models apply to the previous block's output. That norm needs the
     * all-reduced output, so it belongs here even if the previous block is in another pipeline stage. */
    tensor_id output_scale;
    tensor_id layer_factor; /* likewise, if that block ended a layer; see `stack_spec.has_layer_factors` */
    /* With several streams, these three as in `struct stream_mixing`. */
    tensor_id mixing_projection;
    tensor_id mixing_biases;
    tensor_id mixing_scales;
};

/* One RoPE over `rotated` elements of a head. A step computes its angles once, for all blocks that use it. */
struct rotary_slice {
    const struct rope_config *rope;
    int32_t rotated;
    buffer_id frequencies; /* [rotated / 2] */
    buffer_id rotations;   /* [rows, rotated] */
};

struct block_slice {
    const struct block_spec *spec;
    const struct block_share *share;
    int32_t layer;
    struct norm_slice norm;               /* of its input */
    tensor_id tensors[BLOCK_MAX_TENSORS]; /* the block's header says which is which */
    buffer_id rotary;                     /* the `rotations` that it uses, if any */
};

struct stack_slice {
    const struct stack_spec *spec;
    ARRAY(struct block_slice) blocks; /* of this shard's layers, in the order in which they run */
    ARRAY(struct rotary_slice) rotaries;
    struct norm_slice final_norm; /* where the stack ends on this shard */

    buffer_id residual;   /* [rows, hidden] float32 for each stream, the same on every shard */
    buffer_id partial;    /* [rows, hidden] float32: this shard's share of the last block's output */
    buffer_id normalized; /* [rows, hidden] */
    buffer_id scratch[STACK_SCRATCH_BUFFERS]; /* what a block leaves in these, the next may overwrite */
    buffer_id float_scratch;                  /* one more such, of float32 */
    buffer_id stream_weights;                 /* [rows, `stream_weights`] float32, with several streams */
    buffer_id selection;                      /* [rows, most selected] int32: the latest indexer's, if any */
    buffer_id taps[STACK_MAX_TAPS];           /* each [rows, hidden] */
};

struct embedding_slice {
    tensor_id tokens;      /* [vocabulary, hidden] */
    tensor_id positions;   /* [positions, hidden] */
    tensor_id token_types; /* [types, hidden] */
    buffer_id supplied;    /* [supplied rows, hidden] float32, on the first shard of all */
};

struct head_layer_slice {
    tensor_id weight;   /* [outputs, inputs] */
    tensor_id bias;     /* [outputs] */
    tensor_id shortcut; /* [outputs, inputs]: the residual path */
};

/* A sampling ending uses `output_head`, `drawn` and `logits`. A pooling ending uses the fields after them,
 * and only on the last stage's first shard, since every shard has the whole final hidden states. */
struct ending_slice {
    struct ending spec;
    tensor_id output_head; /* [vocabulary, hidden] */
    buffer_id drawn;       /* [draws, hidden] */
    buffer_id logits;      /* [draws, vocabulary] float32 */

    struct head_layer_slice layers[TASK_MAX_DENSE_LAYERS];
    buffer_id totals[TASK_MAX_POOLINGS]; /* each [slots, hidden] float32, for sequences of several steps */
    buffer_id values[3];                 /* each [vectors, widest]: a layer's inputs, outputs and shortcut */
};

/* G is the size of a group of patches, and W this shard's part of that. */
struct merger_slice {
    tensor_id up;        /* [W, G] */
    tensor_id up_bias;   /* [W] */
    tensor_id down;      /* [the text model's hidden, W] */
    tensor_id down_bias; /* [the text model's hidden] */
};

/* See `tower_config.taps`. */
struct tap_slice {
    tensor_id norm_scale; /* [G] */
    tensor_id norm_bias;  /* [G] */
    struct merger_slice merger;
    buffer_id supplied; /* like `embedding_slice.supplied` */
};

struct tower_slice {
    struct stack_slice stack;  /* without blocks on a shard that has no tower */
    tensor_id patch_embedding; /* [hidden, this shard's values of a patch] */
    tensor_id patch_bias;      /* [hidden] */
    tensor_id positions;       /* [the table's patches, hidden] */
    tensor_id connector;       /* [the text model's hidden, G], on the first shard; or else the merger */
    struct merger_slice merger;
    struct tap_slice taps[TOWER_MAX_TAPS];
    tensor_id identity;  /* [hidden, hidden], with taps */
    buffer_id zeros;     /* [band, hidden] float32, with taps */
    buffer_id patches;   /* [band, this shard's values of a patch] */
    buffer_id qkv;       /* [patches, this shard's queries, keys and values] */
    buffer_id attended;  /* [patches, its heads' results] */
    buffer_id rotations; /* [patches, head size] float32, if the tower has RoPE */
};

/* What a drafter that reads features has around its stack. Its embedding and output head, where it has its
 * own, are in the usual places. */
struct drafter_slice {
    tensor_id embedding_norm; /* [hidden], of MTP; that of EAGLE-3 is its first block's */
    tensor_id feature_norm;   /* [hidden] */
    tensor_id joining;        /* [hidden, `joined_columns`], of MTP */
    /* MTP_OF_STREAMS has these two in its place, each [hidden, `feature_columns`]. */
    tensor_id embedding_projection;
    tensor_id stream_projection;
    tensor_id fusion;      /* [`feature_columns`, all taps], of EAGLE-3 like the next three */
    tensor_id fusion_norm; /* [all taps] */
    tensor_id tap_norms[STACK_MAX_TAPS];
    tensor_id token_shifts; /* [head tokens]: row i of its own head is for token i + this */

    int32_t feature_values; /* that this shard keeps of a token: `feature_columns` of each stream */
    buffer_id joined;       /* [rows, 2 * hidden], or with streams [rows, streams * hidden] */
    buffer_id inputs;       /* [rows, the inputs of `joining`, `fusion` or a projection] */
    buffer_id fused;        /* [rows, `feature_values`] */
    buffer_id outputs; /* [draws, hidden] before the final norm, or with streams [draws, `feature_values`] */
    buffer_id own_logits; /* [draws, head tokens] float32, with `token_shifts` */
};

struct model_slice {
    const struct model_config *config;
    struct partition partition;
    tensor_list tensors;
    buffer_list buffers;

    struct embedding_slice embedding;
    struct stack_slice stack;
    struct ending_slice ending;
    struct tower_slice tower;
    struct drafter_slice drafter;
};

struct lister;

/* `config` must outlive the slice, and `layout` has passed `layout_check`. */
struct model_slice *model_slice_create(const struct model_config *config, const struct layout *layout,
                                       int32_t shard);
/* The slice of a shard that is alone. */
struct model_slice *model_slice_whole(const struct model_config *config);
/* Accepts NULL. */
void model_slice_free(struct model_slice *slice);

/* A loop in which `spec` points to each tensor of a slice. */
#define FOR_EACH_TENSOR(spec, slice)                                    \
    for (const struct tensor_spec *(spec) = (slice)->tensors.items + 1; \
         (spec) < (slice)->tensors.items + (slice)->tensors.count; (spec)++)

static inline tensor_id tensor_id_of(const struct model_slice *slice, const struct tensor_spec *spec)
{
    return (tensor_id)(spec - slice->tensors.items);
}
