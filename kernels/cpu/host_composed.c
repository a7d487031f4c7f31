/* Operations that a GPU fuses. A CPU gains nothing by that, and runs their parts in turn. */
#include "kernels/cpu/host_backend.h"

static void divide(float *values, int32_t count, const float *divisor)
{
    for (int32_t i = 0; divisor && i < count; i++)
        values[i] /= *divisor;
}

void host_backend_normalize_and_store(struct backend *backend, const struct batch *batch,
                                      const struct attention_kind *kind, const struct head_layout *heads,
                                      const struct head_norms *norms, const float *rotations, void *qkv,
                                      struct kv_pool *pool, int32_t layer)
{
    if (norms->query_scale)
        backend->ops->normalize_heads(backend, batch->row_count, qkv, heads, norms);
    int32_t query_width = heads->queries.count * heads->head_size;
    int32_t key_width = heads->kv.count * heads->head_size;
    for (int32_t row = 0; row < batch->row_count; row++) {
        float *keys = (float *)qkv + (size_t)row * qkv_width(heads) + query_width;
        divide(keys, key_width, norms->stored.key);
        divide(keys + key_width, heads->kv.count * head_value_size(heads), norms->stored.value);
    }
    backend->ops->rope_and_store(backend, batch, kind, rotations, qkv, pool, layer);
}
