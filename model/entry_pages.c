#include "model/entry_pages.h"

#include <stdlib.h>

#include "base/memory.h"

struct item {
    uint64_t bytes;
    int32_t group;
    int32_t index; /* in `places` */
};

static int largest_first(const void *one, const void *other)
{
    const struct item *first = one;
    const struct item *second = other;
    return first->bytes == second->bytes  ? first->index - second->index
           : first->bytes < second->bytes ? 1
                                          : -1;
}

/* Each cache, from the largest on, goes to the emptiest table of its group. */
struct entry_pages entry_pages_of(const struct model_config *config, struct range layers,
                                  const struct cache_groups *groups, enum dtype kv_dtype,
                                  struct entry_place *places)
{
    ARRAY(struct item) items = {0};
    for (int32_t layer = 0; layer < layers.count; layer++) {
        struct entry_specs specs = layer_entry_caches(config, layers.first + layer);
        for (int32_t i = 0; i < LAYER_MAX_ENTRY_CACHES; i++) {
            struct entry_layout layout = specs.items[i].layout;
            if (layout.width > 0)
                ARRAY_PUSH(&items, (struct item){entry_page_bytes(layout, entry_dtype(layout, kv_dtype)),
                                                 cache_groups_find(groups, specs.items[i].window),
                                                 layer * LAYER_MAX_ENTRY_CACHES + i});
        }
    }
    if (items.count > 0)
        qsort(items.items, items.count, sizeof *items.items, largest_first);

    struct entry_pages pages = {0};
    uint64_t filled[MAX_PAGE_TABLES] = {0};
    for (size_t i = 0; i < items.count; i++) {
        struct item item = items.items[i];
        int32_t first = 0;
        for (int32_t earlier = 0; earlier < item.group; earlier++)
            first += groups->items[earlier].tables;
        int32_t table = first;
        for (int32_t other = first; other < first + groups->items[item.group].tables; other++)
            table = filled[other] < filled[table] ? other : table;
        if (places)
            places[item.index] = (struct entry_place){table, filled[table]};
        filled[table] += item.bytes;
        if (filled[table] > pages.bytes)
            pages = (struct entry_pages){filled[table], item.group};
    }
    free(items.items);
    pages.bytes = MAX(pages.bytes, (uint64_t)groups->drafter_page_bytes);
    return pages;
}
