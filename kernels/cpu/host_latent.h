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

#define HOST_LATENT_OPS .latent_create = host_latent_create, .latent_store = host_latent_store

/* The middle of `latent_attention`. The back end has put each head's absorbed query into `latent->qkv`, after
 * room for the rotated part. This fills `latent->results`. */
void host_latent_attend(struct backend *backend, const struct batch *batch, const struct latent *latent,
                        const struct latent_layer *layer, const float *queries);
