/* What a shard needs to know of a tensor to check it, size it, create it and fill it. */
#pragma once

#include <stdbool.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "base/types/activation.h"

/* A place in a `tensor_list`. Place 0 is unused, so that 0 means none. */
typedef int32_t tensor_id;

/* How the shards of a pipeline stage divide one axis of a tensor. */
enum axis_split {
    SPLIT_NONE,
    SPLIT_BLOCKS, /* in blocks of PARTITION_BLOCK */
    SPLIT_HEADS,  /* in whole heads */
    /* In whole heads, where two shards may hold the same head: the KV heads of grouped-query attention. */
    SPLIT_SHARED_HEADS,
};

struct tensor_axis {
    int32_t size;     /* in the whole model */
    struct range own; /* this shard's part, which may be empty */
    enum axis_split split;
    int32_t unit; /* of a split axis: the size of a block or of a head */
};

enum tensor_kind {
    TENSOR_MATRIX, /* a `struct weight`, in the back end's own layout */
    /* The others are arrays of float32. */
    TENSOR_TABLE,
    TENSOR_NORM_SCALE,
    TENSOR_BIAS,
};

/* How far a matrix is quantized. */
enum tensor_precision {
    PRECISION_AS_ASKED,   /* as --quantization says, or as the checkpoint has it */
    PRECISION_EIGHT_BITS, /* the same, but --quantization int4 gives int8 */
    PRECISION_AS_SAVED,   /* only as the checkpoint has it */
    PRECISION_FLOAT,      /* never */
};

enum tensor_owner {
    OWNER_TEXT_MODEL,
    OWNER_TOWER,
    OWNER_TASK_HEAD,
};

/* What precedes a module's own name in the checkpoint. */
enum tensor_scope {
    SCOPE_BODY,        /* the family's prefix, such as "model." */
    SCOPE_LAYER,       /* the body's prefix, then "layers.N." */
    SCOPE_EXPERT,      /* the layer's prefix, then "mlp.experts.E." */
    SCOPE_OUTPUT_HEAD, /* the family's prefix for the output head, which is mostly empty */
    SCOPE_ROOT,        /* nothing, or `folder` */
};

enum tensor_source {
    SOURCE_CHECKPOINT,
    SOURCE_IF_SAVED,    /* the checkpoint need not have it, and then it is left out */
    SOURCE_PICKED_ROWS, /* each part is the rows `own` of one and the same saved matrix */
    SOURCE_EMBEDDING,   /* a tied output head, which has no memory of its own */
    SOURCE_IDENTITY,    /* the identity matrix, or a norm's scale of ones, which is not saved */
};

enum {
    TENSOR_MAX_PARTS = 3,
    TENSOR_MAX_FLATTENED = 4,
};

/* Where a part's rows are in a saved tensor that has other rows too. With all zeros, the parts of a spec that
 * have one name are the rows of one tensor, in their order. */
struct saved_rows {
    int32_t total; /* of that tensor */
    int32_t first;
    int32_t stride; /* 0 if the rows are consecutive; else from one `unit` of the part's axis to the next */
};

struct tensor_part {
    /* The module's usual name, one of the NAME_ macros, which a family may replace with its own. A module's
     * tensors are NAME.weight and NAME.bias. */
    const char *module;
    struct tensor_axis rows;
    struct saved_rows saved;
    const char *alias; /* NULL, or the usual name in some other checkpoints */
};

/* Several modules that read one input are fused: the tensor's rows are those of its parts, in order. */
struct tensor_spec {
    enum tensor_kind kind;
    struct tensor_part parts[TENSOR_MAX_PARTS];
    struct tensor_axis columns; /* of size 1 in a vector */

    /* Where it is found. */
    enum tensor_owner owner;
    enum tensor_scope scope;
    enum tensor_source source;
    int32_t layer;  /* in SCOPE_LAYER and SCOPE_EXPERT */
    int32_t block;  /* likewise: an index into `stack_spec.blocks` */
    int32_t expert; /* in SCOPE_EXPERT */
    /* In SCOPE_EXPERT: the usual name of the tensor in which a checkpoint may stack all experts. */
    const char *stacked;
    const char *folder; /* NULL, or a folder inside the model's that has a checkpoint of its own */
    /* Zeros, or the axes that a convolution's saved weights have in place of `columns`. */
    int32_t flattened[TENSOR_MAX_FLATTENED];

    bool has_bare_name; /* the part's name is the tensor's: no ".weight" or ".bias" is added */

    /* Of a matrix. */
    enum tensor_precision precision;
    enum activation activation; /* of the gate */
    float gate_limit;           /* see `weight_shape` */
    int32_t experts; /* for an expert's matrix, the number of experts in its mixture; otherwise 0 */
    bool gated;      /* its parts are a gate and an up projection */
    bool takes_adapters;
    bool read_by_heads; /* see `weight_shape` */

    int32_t index_limit;     /* above 0, a table is saved as whole numbers, which must be below this */
    bool is_kept_transposed; /* a table is [columns, rows] on the device */
    bool counts_from_one;    /* a norm's scale: a stored w stands for 1 + w */
    bool is_embedding;       /* the table of tokens */
    bool has_token_rows;     /* its rows are the vocabulary, which an adapter may have resized */
    bool on_one_shard;       /* whatever its axes say, the other shards of the stage lack it */
    bool may_be_placeholder; /* a classifier's; see `task_config.head_from_adapters` */
    /* For a classifier's bias, its matrix. The bias is left out if that matrix is a placeholder. */
    tensor_id bias_of;
};

typedef ARRAY(struct tensor_spec) tensor_list;

#define NAME_OUTPUT_HEAD "lm_head"
#define NAME_EMBEDDING "embed_tokens"
#define NAME_POSITIONS "embed_positions"
#define NAME_TOKEN_TYPES "embed_token_types"
#define NAME_EMBEDDING_NORM "embedding_norm"
#define NAME_FINAL_NORM "norm"
#define NAME_LAYERS "layers"
#define NAME_LAYER_FACTOR "layer_scalar"

static inline struct tensor_axis axis_whole(int32_t size)
{
    return (struct tensor_axis){size, {0, size}, SPLIT_NONE, 1};
}

static inline int tensor_part_count(const struct tensor_spec *spec)
{
    int count = 0;
    while (count < TENSOR_MAX_PARTS && spec->parts[count].module)
        count++;
    return count;
}

/* This shard's rows of all the parts. */
static inline int32_t tensor_own_rows(const struct tensor_spec *spec)
{
    int32_t rows = 0;
    for (int part = 0; part < TENSOR_MAX_PARTS; part++)
        rows += spec->parts[part].rows.own.count;
    return rows;
}

static inline bool tensor_is_vector(const struct tensor_spec *spec)
{
    return spec->kind == TENSOR_NORM_SCALE || spec->kind == TENSOR_BIAS;
}

static inline bool tensor_may_be_quantized(const struct tensor_spec *spec)
{
    return spec->kind == TENSOR_MATRIX && spec->precision != PRECISION_FLOAT;
}
