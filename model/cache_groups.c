/* On a shard, the KV pool is a stack of planes. For every page number, a plane holds one page of one layer
 * with the largest head layout, or of several layers with a smaller layout. A group divides its planes among
 * its page tables. A page's size is set by the table that has the most planes. */
#include "model/cache_groups.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/memory.h"
#include "model/entry_pages.h"
#include "model/partition.h"

/* Each table costs a little time in every step, so more of them must save this share of the memory. */
#define LEAST_SAVING 0.01

int32_t cache_groups_tables(const struct cache_groups *groups)
{
    int32_t tables = 0;
    for (int32_t group = 0; group < groups->count; group++)
        tables += groups->items[group].tables;
    return tables;
}

int32_t cache_groups_team_pages(const struct cache_groups *groups)
{
    int32_t divided = groups->items[0].tables;
    return divided + (cache_groups_tables(groups) - divided) * cache_groups_team(groups);
}

int32_t cache_group_most_blocks(const struct cache_group *group, int32_t length, int32_t rows)
{
    int64_t blocks = DIVIDE_UP((int64_t)length, KV_PAGE_TOKENS);
    if (group->kind != CACHE_WINDOW)
        return (int32_t)blocks;
    /* The window's blocks before the first row, the first row's own block, and the blocks of the later
     * rows. */
    return (int32_t)MIN(blocks, DIVIDE_UP((int64_t)group->window - 1, KV_PAGE_TOKENS) + 1 +
                                    DIVIDE_UP(rows, KV_PAGE_TOKENS));
}

int64_t cache_groups_most_pages(const struct cache_groups *groups, int32_t length, int32_t rows)
{
    int64_t pages = 0;
    for (int32_t group = 0; group < groups->count; group++)
        pages += (int64_t)groups->items[group].tables *
                 DIVIDE_UP(cache_group_most_blocks(&groups->items[group], length, rows),
                           cache_groups_spread(groups, group));
    return pages;
}

int32_t cache_groups_longest_context(const struct cache_groups *groups, int64_t pages, int32_t wanted)
{
    int32_t fits = 0;
    for (int32_t most = wanted; fits < most;) {
        int32_t middle = most - (most - fits) / 2;
        if (cache_groups_most_pages(groups, middle, CACHE_CHUNK_ROWS) <= pages)
            fits = middle;
        else
            most = middle - 1;
    }
    return fits;
}

/* A shard's layers, counted by head layout and group. */
struct census {
    struct range layers;
    int32_t layout_count;
    struct census_layout {
        struct head_layout heads;
        uint64_t bytes; /* of one layer's page */
        int32_t layers[MAX_CACHE_GROUPS];
    } layouts[MAX_ATTENTION_KINDS]; /* the largest first */
};

/* `layout_count` if the census has no such layout. */
static int32_t layout_of(const struct census *census, const struct head_layout *heads)
{
    int32_t layout = 0;
    while (layout < census->layout_count && memcmp(&census->layouts[layout].heads, heads, sizeof *heads) != 0)
        layout++;
    return layout;
}

static struct census take_census(const struct model_config *config, const struct partition *partition,
                                 const struct cache_groups *groups, struct page_sizer sizer)
{
    struct census census = {.layers = partition->layers};
    for (int32_t i = 0; i < partition->layers.count; i++) {
        struct cache_spec spec = layer_cache(config, partition, partition->layers.first + i);
        if (spec.kind == CACHE_NONE || spec.kind == CACHE_STATE)
            continue;
        CHECK(spec.kind == CACHE_FULL || spec.kind == CACHE_WINDOW);
        int32_t layout = layout_of(&census, &spec.heads);
        if (layout == census.layout_count) {
            CHECK(census.layout_count++ < MAX_ATTENTION_KINDS);
            uint64_t bytes = sizer.bytes(sizer.context, &spec.heads);
            for (; layout > 0 && census.layouts[layout - 1].bytes < bytes; layout--)
                census.layouts[layout] = census.layouts[layout - 1];
            census.layouts[layout] = (struct census_layout){spec.heads, .bytes = bytes};
        }
        census.layouts[layout].layers[cache_groups_find(groups, spec.window)]++;
    }
    return census;
}

static int32_t layers_in_a_plane(const struct census *census, int32_t layout)
{
    return (int32_t)(census->layouts[0].bytes / census->layouts[layout].bytes);
}

/* How many planes the group's layers fill, counting only the first `layouts` head layouts. */
static int32_t planes_of(const struct census *census, int32_t group, int32_t layouts)
{
    int32_t planes = 0;
    for (int32_t layout = 0; layout < layouts; layout++)
        planes += DIVIDE_UP(census->layouts[layout].layers[group], layers_in_a_plane(census, layout));
    return planes;
}

/* The planes that the fullest of the group's tables has. */
static int32_t depth_of(const struct census *census, const struct cache_groups *groups, int32_t group)
{
    int32_t planes = planes_of(census, group, census->layout_count);
    return planes > 0 ? DIVIDE_UP(planes, groups->items[group].tables) : 0;
}

static uint64_t bytes_of_group(const struct census *census, int32_t group)
{
    uint64_t bytes = 0;
    for (int32_t layout = 0; layout < census->layout_count; layout++)
        bytes += census->layouts[layout].bytes * (uint64_t)census->layouts[layout].layers[group];
    return bytes;
}

/* Choosing the groups */

static size_t count_elements(void *unused, const struct head_layout *heads)
{
    (void)unused;
    return (size_t)heads->kv.count * (size_t)(heads->head_size + head_value_size(heads));
}

static void add_rule(struct cache_groups *groups, int32_t window)
{
    if (window > 0 && cache_groups_find(groups, window) == 0 && groups->count < MAX_MODEL_GROUPS)
        groups->items[groups->count++] = (struct cache_group){CACHE_WINDOW, .window = window};
    /* Every member of a team has the whole of a window, so it cannot be in the full group. */
    CHECK(window == 0 || cache_groups_find(groups, window) > 0 || groups->team_shards == 0);
    groups->items[cache_groups_find(groups, window)].tables = 1;
}

/* A group for each rule that the layers have, with one table each. */
static struct cache_groups list_rules(const struct model_config *config, int32_t team_shards)
{
    struct cache_groups groups = {
        1, {{.kind = CACHE_FULL}}, .team_shards = team_shards > 1 ? team_shards : 0};
    struct partition whole = partition_whole(config);
    for (int32_t layer = 0; layer < whole.layers.count; layer++) {
        struct cache_spec spec = layer_cache(config, &whole, layer);
        if (spec.kind == CACHE_FULL || spec.kind == CACHE_WINDOW)
            add_rule(&groups, spec.window);
        struct entry_specs entries = layer_entry_caches(config, layer);
        for (int i = 0; i < LAYER_MAX_ENTRY_CACHES; i++)
            if (entries.items[i].layout.width > 0)
                add_rule(&groups, entries.items[i].window);
    }
    return groups;
}

/* The first shard of each stage stands for that stage. */
struct stages {
    const struct model_config *config;
    int32_t count;
    struct census *censuses;
};

/* Returns the largest page size of any stage, since that stage limits the page count of all. `*fullest_group`
 * is the group that causes this size. */
static uint64_t largest_page(struct stages stages, const struct cache_groups *groups, int32_t *fullest_group)
{
    uint64_t largest = 0;
    for (const struct census *census = stages.censuses; census < stages.censuses + stages.count; census++) {
        for (int32_t group = 0; group < groups->count; group++) {
            uint64_t bytes = census->layouts[0].bytes * (uint64_t)depth_of(census, groups, group);
            *fullest_group = bytes > largest ? group : *fullest_group;
            largest = MAX(largest, bytes);
        }
        struct entry_pages entries =
            entry_pages_of(stages.config, census->layers, groups, DTYPE_FLOAT16, NULL);
        *fullest_group = entries.bytes > largest ? entries.fullest_group : *fullest_group;
        largest = MAX(largest, entries.bytes);
    }
    return largest;
}

/* Adds one table at a time, each to the group that sets the page size, and keeps the cheapest arrangement.
 * Short and long sequences matter equally, so the cost is the product of the memory that each takes. */
static struct cache_groups choose_tables(struct stages stages, struct cache_groups groups, int32_t longest)
{
    struct cache_groups best = groups;
    double least_cost = 0;
    while (cache_groups_tables(&groups) <= MAX_MODEL_TABLES) {
        int32_t fullest = 0;
        double page = (double)largest_page(stages, &groups, &fullest);
        double cost =
            page * cache_groups_tables(&groups) * page * (double)cache_groups_most_pages(&groups, longest, 1);
        if (least_cost == 0 || cost < least_cost * (1 - LEAST_SAVING)) {
            best = groups;
            least_cost = cost;
        }
        groups.items[fullest].tables++;
    }
    return best;
}

static bool saves_memory(struct stages stages, const struct cache_groups *groups, int32_t context)
{
    uint64_t plain_page = 0;
    for (const struct census *census = stages.censuses; census < stages.censuses + stages.count; census++) {
        uint64_t bytes = 0;
        for (int32_t group = 0; group < groups->count; group++)
            bytes += bytes_of_group(census, group);
        plain_page = MAX(plain_page, bytes);
    }
    int32_t unused = 0;
    /* Caches of entries are not counted in a plain page. Those that have a window always need it. */
    return plain_page == 0 || largest_page(stages, groups, &unused) *
                                      (uint64_t)cache_groups_most_pages(groups, context, CACHE_CHUNK_ROWS) <
                                  plain_page * DIVIDE_UP((uint64_t)context, KV_PAGE_TOKENS);
}

struct cache_groups cache_groups_of(const struct model_config *config, const struct layout *layout,
                                    int32_t context)
{
    struct cache_groups groups = list_rules(config, layout_team_shards(layout, config));
    if (groups.count == 1) {
        groups.items[0].tables = 1;
        return groups;
    }
    struct stages stages = {config, layout->stages,
                            memory_new((size_t)layout->stages, sizeof(struct census))};
    for (int32_t stage = 0; stage < stages.count; stage++) {
        struct partition partition = partition_model(config, layout, stage * layout->tensor_shards);
        stages.censuses[stage] =
            take_census(config, &partition, &groups, (struct page_sizer){.bytes = count_elements});
    }
    /* The tables must not depend on `context`: a replica that restarts is given the context that fitted
     * before, and must fit it again. */
    groups = choose_tables(stages, groups, config->max_context);
    bool saves = groups.team_shards > 0 || saves_memory(stages, &groups, context);
    free(stages.censuses);
    return saves ? groups : cache_groups_plain();
}

/* The tables must be the same on any device, so a feature counts as float32. */
void cache_groups_add_drafter(struct cache_groups *groups, const struct model_config *target,
                              const struct layout *layout, const struct model_config *drafter,
                              enum dtype kv_dtype)
{
    int32_t first = (layout->stages - 1) * layout->tensor_shards;
    int32_t columns = 0;
    struct layout stage = layout_of_last_stage(layout, target);
    for (int32_t shard = 0; shard < stage.tensor_shards; shard++)
        columns = MAX(columns, partition_model(drafter, &stage, shard).feature_columns.count);
    int32_t values = columns * drafter->stack.streams.count;
    int32_t value_bytes = KV_PAGE_TOKENS * sizeof(float);
    uint64_t page =
        entry_pages_of(target, partition_model(target, layout, first).layers, groups, kv_dtype, NULL).bytes;
    int32_t tables = (int32_t)MIN(DIVIDE_UP((uint64_t)values * value_bytes, page),
                                  (uint64_t)(MAX_PAGE_TABLES - 1 - cache_groups_tables(groups)));
    /* The drafter's row for a sequence's last token is one position behind its target's. */
    groups->items[groups->count++] =
        (struct cache_group){CACHE_WINDOW, drafter->drafter.window + 1, .tables = 1 + tables};
    groups->drafter_page_bytes = DIVIDE_UP(values, tables) * value_bytes;
}

int32_t cache_groups_drafter_table(const struct cache_groups *groups)
{
    int32_t group = cache_groups_drafter_group(groups);
    return group > 0 ? cache_groups_tables(groups) - groups->items[group].tables : 0;
}

/* Placing a shard's layers */

/* The place of layer number `index` among the layers that have its head layout and group. */
static struct cache_place place_in_planes(const struct census *census, const struct cache_groups *groups,
                                          int32_t layout, int32_t group, int32_t index)
{
    int32_t side_by_side = layers_in_a_plane(census, layout);
    int32_t plane = planes_of(census, group, layout) + index / side_by_side;
    int32_t tables = groups->items[group].tables;
    struct cache_place place = {layout, plane / tables * side_by_side + index % side_by_side, plane % tables};
    for (int32_t earlier = 0; earlier < group; earlier++)
        place.table += groups->items[earlier].tables;
    return place;
}

struct cache_pools cache_pools_of(const struct model_config *config, const struct partition *partition,
                                  const struct cache_groups *groups, struct page_sizer sizer,
                                  struct cache_place *places)
{
    struct census census = take_census(config, partition, groups, sizer);
    /* With one table a page always serves the same layers, so each layout can have memory of its own. */
    struct cache_pools pools = {census.layout_count, .has_views = cache_groups_tables(groups) > 1};
    for (int32_t layout = 0; layout < census.layout_count; layout++) {
        int32_t layers = 0;
        for (int32_t group = 0; group < groups->count; group++) {
            if (!pools.has_views)
                layers += census.layouts[layout].layers[group];
            else if (layout == 0)
                layers = MAX(layers, depth_of(&census, groups, group));
        }
        pools.items[layout].heads = census.layouts[layout].heads;
        pools.items[layout].layers = layers;
        pools.page_bytes += census.layouts[layout].bytes * (uint64_t)layers;
    }

    int32_t placed[MAX_ATTENTION_KINDS][MAX_CACHE_GROUPS] = {0};
    for (int32_t i = 0; places && i < partition->layers.count; i++) {
        struct cache_spec spec = layer_cache(config, partition, partition->layers.first + i);
        places[i] = (struct cache_place){.pool = -1};
        if (spec.kind == CACHE_NONE || spec.kind == CACHE_STATE)
            continue;
        int32_t layout = layout_of(&census, &spec.heads);
        int32_t group = cache_groups_find(groups, spec.window);
        int32_t index = placed[layout][group]++;
        places[i] = pools.has_views ? place_in_planes(&census, groups, layout, group, index)
                                    : (struct cache_place){layout, .layer = index};
    }
    return pools;
}
