/* What blocks, endings and towers call to add their tensors and buffers to a slice. */
#pragma once

#include "model/slice.h"

struct lister {
    struct model_slice *slice;
    enum tensor_owner owner;
    struct stack_slice *stack;
    enum buffer_rows rows; /* that the stack's buffers have */
    int32_t layer;         /* the current layer; -1 outside the layers */
    int32_t block;         /* the current block, as an index into `stack_spec.blocks` */
};

/* Adds a tensor to the slice, and sets its owner to the lister's. */
tensor_id list_tensor(struct lister *lister, struct tensor_spec spec);
buffer_id list_buffer(struct lister *lister, enum buffer_rows rows, int64_t width, enum dtype dtype);

/* These add a tensor to the current layer, or to the model's body if there is no current layer. */
tensor_id list_in_layer(struct lister *lister, struct tensor_spec spec);
/* A matrix that adapters may change. */
tensor_id list_projection(struct lister *lister, struct tensor_spec matrix);
/* The bias that goes with a matrix. */
tensor_id list_bias(struct lister *lister, struct tensor_spec matrix);
tensor_id list_norm_scale(struct lister *lister, const char *module, int32_t width);
/* A vector that is no module's weight or bias, so that `name` is the tensor's whole name. */
tensor_id list_offsets(struct lister *lister, const char *name, struct tensor_axis axis);

/* Makes the stack's scratch buffer `index` hold at least `width` activations for each row. */
void list_scratch(struct lister *lister, int index, int32_t width);
void list_float_scratch(struct lister *lister, int32_t width);
void list_selection(struct lister *lister, int32_t most_selected);
/* Returns the `rotations` buffer of the stack's `rotary_slice` for RoPE number `rope` over `rotated`
 * elements. */
buffer_id list_rotary(struct lister *lister, int32_t rope, int32_t rotated);

/* Fills `lister->stack` with these layers, and with the final norm if the stack `ends` on this shard.
 * `shares` has this shard's share of each of `spec->blocks`. */
void list_stack(struct lister *lister, const struct stack_spec *spec, struct range layers,
                const struct block_share *shares, bool ends);

/* drafter.c, ending.c and tower.c */
void list_drafter(struct lister *lister);
void list_ending(struct lister *lister);
void list_tower(struct model_slice *slice);

static inline struct tensor_axis lister_hidden(const struct lister *lister)
{
    return axis_whole(lister->stack->spec->hidden_size);
}

static inline struct tensor_axis axis_in_blocks(int32_t size, struct range own)
{
    return (struct tensor_axis){size, own, SPLIT_BLOCKS, PARTITION_BLOCK};
}

static inline struct tensor_axis axis_in_heads(int32_t heads, struct range own, int32_t head_size)
{
    return (struct tensor_axis){
        heads * head_size, {own.first * head_size, own.count * head_size}, SPLIT_HEADS, head_size};
}

/* The token embedding, or the output head. */
struct tensor_spec vocabulary_matrix(const struct model_slice *slice, const char *module);
