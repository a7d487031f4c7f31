#include "model/cache_spec.h"

#include "model/partition.h"

struct cache_spec layer_cache(const struct model_config *config, const struct partition *partition,
                              int32_t layer)
{
    if (config->encoder)
        return (struct cache_spec){CACHE_NONE};
    if (config->slides[layer])
        return (struct cache_spec){CACHE_WINDOW, config->window, partition->heads};
    return (struct cache_spec){CACHE_FULL, .heads = partition->heads};
}
