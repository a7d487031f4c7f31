/* The reference back end's `sample`: it gathers the whole vocabulary on every shard and sorts it. */
#pragma once

#include "kernels/cpu/host_backend.h"

struct reference_sampler {
    struct host_backend *host;
    float *gathered;        /* [1 + shards, widest vocabulary]: this shard's logits, then everyone's */
    struct ranked *ranking; /* [vocabulary] */
};

void reference_sampler_init(struct reference_sampler *sampler, struct host_backend *host);
void reference_sampler_free(struct reference_sampler *sampler);
void reference_sampler_draw(struct reference_sampler *sampler, const struct batch *batch,
                            const float *logits);
