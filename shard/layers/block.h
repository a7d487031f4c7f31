/* A block on a device, and what each kind of block does there. Each other file in this folder is the forward
 * pass of one kind, written against kernels/ops.h. Every pointer to numbers is device memory, which the back
 * end owns, and every shape is this shard's share. */
#pragma once

#include "kernels/ops.h"
#include "model/cache_spec.h"
#include "model/slice.h"

/* The tensor that was created for one `struct tensor_spec`. All zeros if the model has no such tensor. */
struct device_tensor {
    struct weight *weight; /* of a matrix */
    float *values;         /* of any other kind */
    uint64_t arrangement;  /* of a matrix that keeps a checkpoint's codes: a hash of how they are laid out */
    bool is_placeholder;   /* see `task_config.head_from_adapters` */
    struct lora_site site; /* where its adapters are; unused without --max-loras */
};

/* Where a layer keeps what it remembers about sequences. */
struct block_cache {
    struct kv_pool *pool;      /* NULL until the KV cache is made, so also while warming up */
    int32_t layer;             /* in that pool */
    int32_t table;             /* for `batch_of_table` */
    struct state_array states; /* of a recurrent layer, in place of those; all zeros until they are made */
    /* Of sparse attention, in place of those. Until the pages exist, only the layouts and types are set. */
    struct entry_cache entries[LAYER_MAX_ENTRY_CACHES];
};

struct block {
    const struct block_slice *slice;
    const struct block_runner *runner;
    const struct device_tensor *tensors[BLOCK_MAX_TENSORS];
    struct norm norm;            /* of its input */
    struct stream_mixing mixing; /* likewise, if the stack has several streams */
    void *object;                /* the back end's, such as a mixture; the block's kind says what it is */
    struct block_cache cache;
};

/* This shard's layers of a decoder, an encoder or a tower. Between two blocks, the residual stream is
 * `residual` plus the sum of `partial` over the shards. */
struct stack {
    struct backend *backend;
    const struct stack_slice *slice;
    const struct block_share *shares;    /* for each of the spec's blocks */
    const struct device_tensor *tensors; /* the whole model's, by `tensor_id` */
    void *const *buffers;                /* likewise, by `buffer_id` */
    bool leads_stage;
    void *shared[STACK_MAX_BLOCK_SPECS]; /* what `create_shared` made for each of the spec's blocks */
    struct block *blocks;                /* [the slice's] */
    struct norm final_norm;
    struct stream_mixing final_mixing;

    /* See `struct stack_slice`. */
    float *residual;
    float *partial;
    void *normalized;
    void *scratch[STACK_SCRATCH_BUFFERS];
    float *float_scratch;
    float *stream_weights;
    int32_t *selection;
};

/* Only `forward` is required. `create_shared` and `create` return false if the device is out of memory. */
struct block_runner {
    /* Raises the back end's limits to any sizes that do not follow from the block's matrices. `longest_run`
     * is the most rows that one sequence of the stack can have. */
    void (*raise_limits)(const struct block_spec *spec, const struct block_share *share, int32_t longest_run,
                         struct backend_options *options);
    /* Of a block with sparse attention: its shape, for estimates of memory and speed too. */
    struct sparse_shape (*sparse_shape)(const struct block_spec *spec, const struct block_share *share);
    /* Sets `stack->shared[index]`, which all blocks of that spec get as their `object`. Every pipeline stage
     * does so for every spec, before any weight exists. */
    bool (*create_shared)(struct stack *stack, int32_t index);
    /* Sets `block->object`, once the block's weights exist. */
    bool (*create)(const struct stack *stack, struct block *block);
    /* From `stack->normalized` to this shard's share of the output, in `stack->partial`. */
    void (*forward)(const struct stack *stack, const struct block *block, const struct batch *batch);
};

#define DECLARE_BLOCK_RUNNER(type, name) extern const struct block_runner block_runner_##name;
FOR_EACH_BLOCK(DECLARE_BLOCK_RUNNER)

const struct block_runner *block_runner_of(const struct block_spec *spec);

/* `linear`, with the adapter in each row's slot if there are `slots`. */
void block_multiply(struct backend *backend, int32_t rows, const void *in, const struct device_tensor *matrix,
                    const int32_t *slots, void *out, enum dtype out_dtype);

/* A block's last product, into `stack->partial`. Only a stage's first shard adds the bias, if there is one,
 * so that the sum over the shards has it once. */
void block_project_out(const struct stack *stack, const struct batch *batch, const void *in,
                       const struct device_tensor *matrix, const struct device_tensor *bias);

/* mlp.c */
/* The MLP whose tensors are at their usual places in `block`, and of which this shard has `width` columns:
 * from `in` to `stack->partial`, through scratch buffer 0. `gates` is NULL, or [rows] logits whose sigmoids
 * multiply the rows. */
void block_run_mlp(const struct stack *stack, const struct block *block, const struct batch *batch,
                   struct mlp_spec spec, int32_t width, const void *in, const void *gates);
