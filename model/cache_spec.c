#include "model/cache_spec.h"

#include "model/blocks/kind.h"

struct cache_spec layer_cache(const struct model_config *config, const struct partition *partition,
                              int32_t layer)
{
    const struct layer_spec *blocks = &config->stack.layers[layer];
    for (int32_t i = 0; i < blocks->block_count; i++) {
        const struct block_spec *spec = &config->stack.blocks[blocks->blocks[i]];
        if (block_kind_of(spec)->cache)
            return block_kind_of(spec)->cache(spec, &partition->blocks[blocks->blocks[i]]);
    }
    return (struct cache_spec){CACHE_NONE};
}

struct entry_specs layer_entry_caches(const struct model_config *config, int32_t layer)
{
    const struct block_spec *mixer = &config->stack.blocks[config->stack.layers[layer].blocks[0]];
    const struct block_kind *kind = block_kind_of(mixer);
    return kind->entry_caches ? kind->entry_caches(mixer) : (struct entry_specs){0};
}

size_t partition_state_floats(const struct model_config *config, const struct partition *partition)
{
    size_t floats = 0;
    for (int32_t i = 0; i < partition->layers.count; i++)
        floats += layer_cache(config, partition, partition->layers.first + i).state_floats;
    return floats;
}

bool model_has_states(const struct model_config *config)
{
    struct partition whole = partition_whole(config);
    return partition_state_floats(config, &whole) > 0;
}
