#include "shard/memory/state_pool.h"

#include "model/cache_spec.h"

bool state_pool_create(struct state_pool *pool, struct model *model, int32_t slots)
{
    const struct model_slice *slice = model->slice;
    *pool = (struct state_pool){.slot_floats = partition_state_floats(slice->config, &slice->partition)};
    if (pool->slot_floats == 0)
        return true;
    pool->values =
        model->backend->ops->allocate(model->backend, (size_t)slots * pool->slot_floats * sizeof(float));
    if (!pool->values)
        return false;
    float *next = pool->values;
    for (size_t i = 0; i < slice->stack.blocks.count; i++) {
        struct block *block = &model->stack.blocks[i];
        if (block->slice->spec->type != BLOCK_RECURRENT)
            continue;
        block->cache.states = (struct state_array){next, pool->slot_floats};
        next += layer_cache(slice->config, &slice->partition, block->slice->layer).state_floats;
    }
    return true;
}

void state_pool_copy(const struct state_pool *pool, struct backend *backend, const struct page_copy *copies,
                     size_t count)
{
    size_t floats = pool->slot_floats;
    for (size_t i = 0; pool->values && i < count; i++)
        backend->ops->copy(backend, pool->values + copies[i].target * floats,
                           pool->values + copies[i].source * floats, floats * sizeof(float));
}
