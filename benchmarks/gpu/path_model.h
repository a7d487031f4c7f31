/* A few layers with seeded weights on a back end of their own, for path_times.c. */
#pragma once

#include "benchmarks/gpu/kernel_bench.h"
#include "kernels/cuda/plugin.h"

enum path_work {
    WORK_PRODUCT,   /* the gate and up projections */
    WORK_EXPERTS,   /* a whole mixture */
    WORK_ATTENTION, /* over a full KV cache */
    WORK_LAYER,     /* a decoder layer with head norms */
    WORK_SUM,       /* an embedding, and its sum and norm over the shards */
};

struct path_sizes {
    int32_t hidden, mlp, layers, rows, slots, context;
    struct head_layout heads;
    int32_t expert_hidden;
    struct expert_routing routing;
};

struct path {
    const char *name;
    enum path_work work;
    enum weight_format format;
    int32_t span; /* of a scale; 0 for whole rows */
};

struct path_model {
    struct path path;
    struct path_sizes size;
    struct backend *backend;
    struct weight *table, *weights[LAYERS][DOWN + 1];
    struct mixture *mixture;
    struct attention_kind *kind;
    struct kv_pool *pool;
    float *scales, *rotations, *partial, *residual;
    void *in, *qkv, *activated, *out;
};

/* `without` is what `cuda_plugin.create_without` takes. Equal arguments give equal weights. Collective. */
void path_model_start(struct path_model *model, const struct cuda_plugin *plugin, struct collectives *shards,
                      const char *without);
/* `runs` sequences, each with `rows` new tokens that end at `context`. Returns the seconds that its work
 * takes once. */
double path_model_time(struct path_model *model, int32_t runs, int32_t rows, int32_t context);
/* The results of the last step's first `rows`, as floats that the caller frees. */
float *path_model_results(const struct path_model *model, int32_t rows, size_t *count);
