#include "kernels/cpu/host_latent.h"

#include <string.h>

#include "kernels/cpu/host_backend.h"

struct latent *host_latent_create(struct backend *backend, struct latent_shape shape)
{
    size_t rows = (size_t)((struct host_backend *)backend)->options.max_rows;
    struct attention_shape absorbed = {.heads = latent_cached_heads(&shape),
                                       .unrotated = shape.rank,
                                       .adjacent_pairs = shape.adjacent_pairs,
                                       .values_in_keys = shape.rank};
    struct attention_shape storing = absorbed;
    storing.heads.queries.count = 0;
    if (team_divides(&shape.team)) {
        absorbed.team = shape.team;
        absorbed.heads.queries = team_heads_of(&shape.team, shape.team.place);
        absorbed.heads.group_size = shape.team.first_heads[shape.team.size];
    }
    struct latent made = {
        .shape = shape,
        .absorbed = absorbed,
        .attending = backend->ops->attention_kind_create(backend, absorbed),
        .storing = backend->ops->attention_kind_create(backend, storing),
        .qkv = host_backend_allocate(backend, rows * qkv_width(&absorbed.heads) * sizeof(float)),
        .results = host_backend_allocate(backend, rows * shape.heads * shape.rank * sizeof(float))};
    struct latent *latent = host_backend_allocate(backend, sizeof made);
    if (!latent || !made.attending || !made.storing || !made.qkv || !made.results)
        return NULL;
    *latent = made;
    return latent;
}

static void normalize(struct backend *backend, const float *in, int32_t width, const float *scale,
                      float epsilon, float *out)
{
    struct row_norm norm = {scale, epsilon, width, 1, DTYPE_FLOAT32, DTYPE_FLOAT32, false};
    backend->ops->normalize_rows(backend, 1, in, &norm, out);
}

void host_latent_store(struct backend *backend, const struct batch *batch, const struct latent *latent,
                       const struct latent_layer *layer, void *compressed, void *query_in)
{
    const struct latent_shape *shape = &latent->shape;
    for (size_t row = 0; row < (size_t)batch->row_count; row++) {
        const float *in = (const float *)compressed + row * latent_compressed_width(shape);
        float *key = latent->qkv + row * (shape->rotated + shape->rank);
        if (shape->query_rank > 0)
            normalize(backend, in, shape->query_rank, layer->query_scale, layer->epsilon,
                      (float *)query_in + row * shape->query_rank);
        in += shape->query_rank;
        normalize(backend, in, shape->rank, layer->latent_scale, layer->epsilon, key + shape->rotated);
        memcpy(key, in + shape->rank, shape->rotated * sizeof *key);
    }
    backend->ops->rope_and_store(backend, batch, latent->storing, layer->rotations, latent->qkv, layer->pool,
                                 layer->layer);
}

/* Puts each head's rotated part before its absorbed query, in `latent->qkv`. */
static void rotate_queries(const struct batch *batch, const struct latent *latent,
                           const struct latent_layer *layer, const float *queries)
{
    const struct latent_shape *shape = &latent->shape;
    struct attention_shape only_queries = latent->absorbed;
    only_queries.heads.kv.count = 0;
    for (int32_t row = 0; row < batch->row_count; row++) {
        float *absorbed = latent->qkv + (size_t)row * qkv_width(&latent->absorbed.heads);
        for (size_t head = 0; head < (size_t)shape->heads;
             head++, queries += shape->unrotated + shape->rotated)
            memcpy(absorbed + head * (shape->rotated + shape->rank), queries + shape->unrotated,
                   shape->rotated * sizeof *queries);
        host_rotate(&only_queries, absorbed, layer->rotations, row);
    }
}

static struct head_rows dense_heads(void *values, int32_t heads, int32_t size)
{
    return (struct head_rows){values, heads * size, size, DTYPE_FLOAT32};
}

void host_latent_attention(struct backend *backend, const struct batch *batch, const struct latent *latent,
                           const struct latent_layer *layer, void *queries, void *out)
{
    const struct latent_shape *shape = &latent->shape;
    const struct ops *ops = backend->ops;
    struct head_product keys = latent_key_product(shape, layer->expansion);
    struct head_product values = latent_value_product(shape, layer->expansion);
    struct head_rows absorbed = {latent->qkv + shape->rotated, qkv_width(&latent->absorbed.heads),
                                 shape->rotated + shape->rank, DTYPE_FLOAT32};
    ops->multiply_by_heads(backend, batch->row_count, &keys,
                           dense_heads(queries, shape->heads, shape->unrotated + shape->rotated), absorbed);
    rotate_queries(batch, latent, layer, queries);
    ops->attention(backend, batch, latent->attending, latent->qkv, layer->pool, layer->layer,
                   (struct attention_rule){.scale = layer->score_scale}, latent->results);
    ops->multiply_by_heads(backend, batch->row_count, &values,
                           dense_heads(latent->results, shape->heads, shape->rank),
                           dense_heads(out, shape->heads, shape->value_size));
}
