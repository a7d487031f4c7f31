/* A stack of layers, as a decoder, an encoder and a vision tower each have. A layer is a short list of
 * blocks, and a block reads the normalized residual stream and adds its output to that stream. */
#pragma once

#include "base/error.h"
#include "base/types/latent.h"
#include "model/rope_config.h"

/* Block specs are compared byte by byte, so they must have no padding. */
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"
#include "model/blocks/attention.h"
#include "model/blocks/compressed.h"
#include "model/blocks/experts.h"
#include "model/blocks/latent.h"
#include "model/blocks/mlp.h"
#include "model/blocks/recurrent.h"
#include "model/blocks/sparse.h"
#pragma GCC diagnostic pop

/* Every kind of block. `name` has a `struct name_spec`, a `block_kind_name` in model/blocks/ and a
 * `block_runner_name` in shard/layers/. */
/* clang-format off */
#define FOR_EACH_BLOCK(X) \
    X(BLOCK_ATTENTION, attention) X(BLOCK_MLP, mlp) X(BLOCK_EXPERTS, experts) X(BLOCK_RECURRENT, recurrent) \
    X(BLOCK_LATENT, latent) X(BLOCK_SPARSE, sparse) X(BLOCK_COMPRESSED, compressed)
/* clang-format on */

#define BLOCK_ENUMERATOR(type, name) type,
enum block_type {
    FOR_EACH_BLOCK(BLOCK_ENUMERATOR)
};

#define BLOCK_MEMBER(type, name) struct name##_spec name;
struct block_spec {
    enum block_type type;
    union {
        FOR_EACH_BLOCK(BLOCK_MEMBER)
    };
};

enum {
    STACK_MAX_LAYERS = 512,
    STACK_MAX_BLOCK_SPECS = 16, /* distinct block specs in one stack */
    STACK_MAX_ROPES = 2,
    STACK_MAX_TAPS = 8,
    LAYER_MAX_BLOCKS = 2,
};

enum norm_placement {
    NORM_BEFORE,           /* of each block's input, and once more after the last layer */
    NORM_BEFORE_AND_AFTER, /* also of each block's output, before that joins the residual stream */
    NORM_AFTER,            /* only of each block's output, and once more after the last layer */
    NORM_OF_STREAM,        /* after the embedding and after each block, the stream is replaced by its norm */
};

struct norm_spec {
    enum norm_placement placement;
    double epsilon;
    bool layer_norm;      /* it subtracts the mean and adds a bias; otherwise it is an RMS norm */
    bool counts_from_one; /* a stored scale w stands for 1 + w */
};

/* Hyper-connections, which kernels/streams.h describes. All zeros for one plain residual stream. */
struct streams_spec {
    int32_t count;
    int32_t rounds;
    float epsilon;
    bool start_apart; /* the first block finds them filled, and they are not copies of the embedding */
};

struct layer_spec {
    uint8_t block_count;
    uint8_t blocks[LAYER_MAX_BLOCKS]; /* indexes into `stack_spec.blocks`, in the order in which they run */
};

/* Plain data. Layers repeat a few blocks many times, so each distinct block spec is stored once. */
struct stack_spec {
    int32_t hidden_size;
    struct norm_spec norms;
    struct streams_spec streams;
    float block_output_scale; /* above 0, multiplies each block's output */
    bool has_layer_factors;   /* after each layer, a learned number multiplies the residual stream */
    struct rope_config ropes[STACK_MAX_ROPES];
    int32_t block_count;
    struct block_spec blocks[STACK_MAX_BLOCK_SPECS];
    int32_t layer_count;
    struct layer_spec layers[STACK_MAX_LAYERS];
    /* A drafter reads the residual stream as it enters each of these layers. */
    int32_t tap_count;
    int32_t taps[STACK_MAX_TAPS];
};

/* Appends a layer of `count` blocks. Fails if the stack would have too many different ones. */
bool stack_add_layer(struct stack_spec *stack, const struct block_spec *blocks, int32_t count,
                     struct error *error);

/* The index in `stack->blocks` of the first spec of this type, or -1. */
int32_t stack_find_block(const struct stack_spec *stack, enum block_type type);

/* The same for attention of any kind. */
int32_t stack_find_attention(const struct stack_spec *stack);

/* How many shapes of heads its blocks of plain attention have. */
int32_t stack_head_geometries(const struct stack_spec *stack);

/* The most shards that a pipeline stage can have, since each needs a query head in every layer. */
int32_t stack_most_shards(const struct stack_spec *stack);

/* What a pipeline stage hands to the next, in words of four bytes for each row. `struct stack_slice` has the
 * buffers. */
struct stage_handover {
    int32_t partial;
    int32_t residual;
    int32_t stream_weights;
    int32_t selection; /* only if some layer takes an earlier one's */
};

struct stage_handover stack_handover(const struct stack_spec *stack);
