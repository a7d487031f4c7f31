/* Latent attention for both back ends in host memory. It is always absorbed: a head's matrix for keys
 * multiplies the query, ordinary attention runs over the cache as one KV head, and the matrix for values
 * multiplies the result. So no bit depends on the batch. The pool has each token's rotated key, and then its
 * latent vector. */
#pragma once

#include "kernels/ops.h"

struct latent {
    struct latent_shape shape;
    struct attention_shape absorbed;
    struct attention_kind *attending;
    struct attention_kind *storing; /* which has no queries */
    float *qkv;                     /* [rows, heads + 1, rotated + rank] */
    float *results;                 /* [rows, heads, rank] */
};

struct latent *host_latent_create(struct backend *backend, struct latent_shape shape);
void host_latent_store(struct backend *backend, const struct batch *batch, const struct latent *latent,
                       const struct latent_layer *layer, void *compressed, void *query_in);
void host_latent_attention(struct backend *backend, const struct batch *batch, const struct latent *latent,
                           const struct latent_layer *layer, void *queries, void *out);

#define HOST_LATENT_OPS                                                     \
    .latent_create = host_latent_create, .latent_store = host_latent_store, \
    .latent_attention = host_latent_attention
