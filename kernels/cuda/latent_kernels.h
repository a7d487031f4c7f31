/* The kernels of latent attention, in the manner of kernels.h.
 *
 * The pool has one KV head without values. A token's key there is its latent vector and then its rotated key.
 */
#pragma once

#include "kernels/cuda/attention_kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

#include "kernels/cuda/latent_scratch.h"

/* latent_rows.cu */

struct latent_store_arguments {
    struct latent_shape shape;
    struct latent_layer layer; /* the kernel reads its norms and rotations */
    const int32_t *kv_rows;    /* a negative one stores nothing */
    const void *compressed;
    void *query_in;
    void *kv_layer;
    int32_t page_stride; /* elements from one page to the next */
    bool fp8_kv;         /* otherwise the pool is of `dtype` */
    enum dtype dtype;
    int32_t rows;
};
cudaError_t launch_latent_store(const struct latent_store_arguments *arguments, struct launch_queue queue);

struct latent_rotate_arguments {
    struct latent_shape shape;
    const float *rotations;
    void *queries; /* [rows, heads, unrotated + rotated], changed in place */
    enum dtype dtype;
    int32_t rows;
};
cudaError_t launch_latent_rotate(const struct latent_rotate_arguments *arguments, struct launch_queue queue);

/* latent_products.cu. A row's result has the same bits whatever the other rows. */

struct head_product_arguments {
    struct head_product product;
    const void *matrix; /* that of its weight */
    struct head_rows in;
    struct head_rows out;
    struct range rows; /* of `in` and `out` */
    bool plain;        /* leave the tensor cores out */
};
cudaError_t launch_head_product(const struct head_product_arguments *arguments, struct launch_queue queue);

/* latent_absorbed.cu */

enum {
    LATENT_TILE_QUERIES = 32, /* the most that a block takes: a slice's heads, of one or more rows */
    LATENT_FEW_HEADS = 16,    /* up to so many, a decoding block is half as large */
};

SHARED_INLINE int32_t latent_slice_heads(int32_t heads)
{
    return MAX(MIN(heads, (int32_t)LATENT_TILE_QUERIES), 1);
}

SHARED_INLINE int32_t latent_slices(int32_t heads)
{
    return DIVIDE_UP(heads, latent_slice_heads(heads));
}

struct absorbed_arguments {
    /* Its `out` is [rows, heads, rank]: the absorbed queries, which the results replace. Its `qkv` is the
     * queries [rows, heads, unrotated + rotated], of which only the rotated part is read. */
    struct attention_arguments attention;
    struct latent_shape shape;
};
/* For both work lists. `launch_attention_merge` follows it. */
cudaError_t launch_absorbed_attention(const struct absorbed_arguments *arguments, struct launch_queue queue);
/* Any dtype and shape. Its tiles have one row each, and all of its keys. */
cudaError_t launch_plain_absorbed_attention(const struct absorbed_arguments *arguments,
                                            struct launch_queue queue);

/* latent_expanded.cu */

/* Consecutive positions of a run's context. A run's pieces come in order, each in a later stretch. */
struct stretch_piece {
    struct batch_run run;
    struct range keys;
    int32_t first_token; /* in the stretch */
};

struct stretch_arguments {
    struct attention_arguments attention; /* `qkv` is the rotated queries, and `out` the layer's result */
    void *latents;                        /* [tokens, rank] */
    void *rotated_keys;                   /* [tokens, rotated] */
    void *expanded;                       /* [tokens, heads, unrotated + value size] */
    /* [rows, heads, rank / 2]: the unfinished softmax of a row whose keys go on in the next stretch. */
    float *carried;
    int32_t piece_count;
    struct stretch_piece pieces[STRETCH_PIECES];
};
/* From the pool to `latents` and `rotated_keys`. */
cudaError_t launch_gather_latents(const struct stretch_arguments *arguments, struct launch_queue queue);
cudaError_t launch_expanded_attention(const struct stretch_arguments *arguments, struct launch_queue queue);

#ifdef __cplusplus
}
#endif
