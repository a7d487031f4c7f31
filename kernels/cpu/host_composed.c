/* Operations that a GPU fuses. A CPU gains nothing by that, and runs their parts in turn. */
#include "kernels/cpu/host_backend.h"

void host_backend_normalize_and_store(struct backend *backend, const struct batch *batch,
                                      const struct attention_kind *kind, const struct head_layout *heads,
                                      const struct head_norms *norms, const float *rotations, void *qkv,
                                      struct kv_pool *pool, int32_t layer)
{
    backend->ops->normalize_heads(backend, batch->row_count, qkv, heads, norms);
    backend->ops->rope_and_store(backend, batch, kind, rotations, qkv, pool, layer);
}
