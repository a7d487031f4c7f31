/* The grouping of layers and their places in the pools. It learns of a model only through the six functions
 * that this file defines in place of the real ones, so a model here is just a list of caches. */
#include "tests/unit/unit.h"

#include <string.h>

#include "model/cache_groups.h"
#include "model/partition.h"

enum {
    MOST_LAYERS = 64,
    LONG_CONTEXT = 128 * 1024,
};

static const struct model_config long_model = {.max_context = LONG_CONTEXT};
static struct cache_spec layers[MOST_LAYERS];
static int32_t layer_count;

struct cache_spec layer_cache(const struct model_config *config, const struct partition *partition,
                              int32_t layer)
{
    (void)config, (void)partition;
    return layers[layer];
}

struct entry_specs layer_entry_caches(const struct model_config *config, int32_t layer)
{
    (void)config, (void)layer;
    return (struct entry_specs){0};
}

int32_t layout_team_shards(const struct layout *layout, const struct model_config *model)
{
    (void)model;
    return MAX(layout->team_shards, 1);
}

struct layout layout_of_last_stage(const struct layout *layout, const struct model_config *model)
{
    (void)model;
    return layout_even(layout->tensor_shards, 1);
}

struct partition partition_model(const struct model_config *model, const struct layout *layout, int32_t shard)
{
    (void)model;
    return (struct partition){.layers =
                                  range_split(layer_count, layout->stages, shard / layout->tensor_shards)};
}

struct partition partition_whole(const struct model_config *model)
{
    (void)model;
    return (struct partition){.layers = {0, layer_count}};
}

static struct cache_spec attention(int32_t window, int32_t kv_heads, int32_t head_size)
{
    return (struct cache_spec){window ? CACHE_WINDOW : CACHE_FULL, window,
                               .heads = {{0, 32}, {0, kv_heads}, 1, head_size, 0}};
}

/* Every `period`th layer is the second. */
static void alternate(int32_t count, int32_t period, struct cache_spec usual, struct cache_spec other)
{
    for (layer_count = 0; layer_count < count; layer_count++)
        layers[layer_count] = (layer_count + 1) % period ? usual : other;
}

static size_t in_16_bits(void *unused, const struct head_layout *heads)
{
    (void)unused;
    return (size_t)heads->kv.count * (size_t)heads->head_size * 2 * KV_PAGE_TOKENS * 2;
}

static struct cache_groups groups_for(int32_t stages, int32_t context)
{
    struct layout layout = layout_even(1, stages);
    return cache_groups_of(&long_model, &layout, context);
}

static double gibibytes_for(int32_t length)
{
    struct cache_groups groups = groups_for(1, LONG_CONTEXT);
    struct partition whole = partition_whole(&long_model);
    uint64_t page =
        cache_pools_of(&long_model, &whole, &groups, (struct page_sizer){in_16_bits, NULL}, NULL).page_bytes;
    return (double)page * (double)cache_groups_most_pages(&groups, length, 1) / GIB;
}

static bool is_plain(struct cache_groups groups)
{
    struct cache_groups plain = cache_groups_plain();
    return memcmp(&groups, &plain, sizeof plain) == 0;
}

/* Gemma-4-31B: 50 layers of 16 KiB a token that see 1,024 positions, and 10 of 8 KiB that see all. */
UNIT_TEST(two_head_layouts_share_pages_without_waste)
{
    alternate(60, 6, attention(1024, 16, 256), attention(0, 4, 512));
    assert_float_equal(gibibytes_for(LONG_CONTEXT), 10 + 50 * 16.0 * (1024 + 32) / MIB, 1e-4);
    assert_float_equal(gibibytes_for(1024), (50 * 16.0 + 10 * 8) * 1024 / MIB, 1e-4);
}

UNIT_TEST(groups_that_would_save_nothing_are_not_made)
{
    alternate(8, 2, attention(0, 2, 64), attention(0, 1, 96));
    assert_true(is_plain(groups_for(1, LONG_CONTEXT)));

    alternate(8, 2, attention(1024, 2, 64), attention(0, 2, 64));
    assert_true(is_plain(groups_for(1, 1024)));
    assert_false(is_plain(groups_for(1, 2048)));

    /* One stage would have all the full layers, and its pages would be spent on the other's windows too. */
    alternate(2, 2, attention(1024, 2, 64), attention(0, 2, 64));
    assert_true(is_plain(groups_for(2, LONG_CONTEXT)));
}

UNIT_TEST(the_longest_context_is_the_last_that_fits)
{
    struct cache_groups plain = cache_groups_plain();
    assert_int_equal(cache_groups_longest_context(&plain, 7, 1000), 7 * KV_PAGE_TOKENS);
    assert_int_equal(cache_groups_longest_context(&plain, 63, 1000), 1000);
    /* The window takes four blocks behind a row, the row's own, and eight for a chunk. */
    struct cache_groups mixed = {2, .items = {{CACHE_FULL, .tables = 1}, {CACHE_WINDOW, 64, 2}}};
    assert_int_equal(cache_groups_longest_context(&mixed, 100 + 2 * 13, LONG_CONTEXT), 100 * KV_PAGE_TOKENS);
    assert_int_equal(cache_groups_longest_context(&mixed, (int64_t)3 * 5, LONG_CONTEXT), 5 * KV_PAGE_TOKENS);
}

/* The bytes of a page that a layer has, by the contract of `kv_pool_view`. */
static struct range bytes_in_page(const struct cache_pools *pools, struct cache_place place)
{
    int32_t own = (int32_t)in_16_bits(NULL, &pools->items[place.pool].heads);
    int32_t plane = (int32_t)in_16_bits(NULL, &pools->items[0].heads);
    if (pools->has_views)
        return (struct range){place.layer / (plane / own) * plane + place.layer % (plane / own) * own, own};
    assert_in_range(place.layer, 0, pools->items[place.pool].layers - 1);
    int32_t start = 0;
    for (int32_t pool = 0; pool < place.pool; pool++)
        start += pools->items[pool].layers * (int32_t)in_16_bits(NULL, &pools->items[pool].heads);
    return (struct range){start + place.layer * own, own};
}

static const struct cache_group *group_with(const struct cache_groups *groups, int32_t table)
{
    const struct cache_group *group = groups->items;
    for (; table >= group->tables; group++)
        table -= group->tables;
    return group;
}

static void check_stage(const struct cache_groups *groups, struct partition stage)
{
    struct cache_place places[MOST_LAYERS];
    struct cache_pools pools =
        cache_pools_of(&long_model, &stage, groups, (struct page_sizer){in_16_bits, NULL}, places);
    for (int32_t i = 0; i < stage.layers.count; i++) {
        struct cache_spec spec = layers[stage.layers.first + i];
        assert_int_equal(places[i].pool < 0, spec.kind == CACHE_NONE);
        if (places[i].pool < 0)
            continue;
        assert_memory_equal(&pools.items[places[i].pool].heads, &spec.heads, sizeof spec.heads);
        assert_in_range(places[i].table, 0, cache_groups_tables(groups) - 1);
        const struct cache_group *group = group_with(groups, places[i].table);
        assert_true(group->kind == CACHE_FULL || group->window == spec.window);
        struct range own = bytes_in_page(&pools, places[i]);
        assert_in_range(own.first + own.count, 1, pools.page_bytes);
        for (int32_t other = 0; other < i; other++) {
            if (places[other].pool < 0 || places[other].table != places[i].table)
                continue;
            struct range theirs = bytes_in_page(&pools, places[other]);
            assert_true(own.first >= theirs.first + theirs.count || theirs.first >= own.first + own.count);
        }
    }
}

UNIT_TEST(in_random_models_no_two_layers_share_a_byte_and_each_keeps_what_it_sees)
{
    int32_t grouped = 0;
    for (uint64_t seed = 0; seed < 500; seed++) {
        layer_count = 4 + (int32_t)(random_at(seed, 0) % (MOST_LAYERS - 3));
        for (int32_t i = 0; i < layer_count; i++) {
            uint64_t bits = random_at(seed, 1 + (uint64_t)i);
            int32_t window = (int32_t)(bits % (1 + seed % 6) + seed / 6 % 2) * 100;
            int32_t layout = (int32_t)((bits >> 16) % (1 + seed / 12 % MAX_ATTENTION_KINDS));
            layers[i] = attention(window, 1 + layout, 64 + layout % 2 * 32);
            layers[i].kind = bits >> 60 ? layers[i].kind : CACHE_NONE;
        }
        struct layout layout = layout_even(1, 1 + (int32_t)(seed / 48 % 4));
        struct cache_groups groups = cache_groups_of(&long_model, &layout, LONG_CONTEXT);
        assert_in_range(cache_groups_tables(&groups), 1, MAX_MODEL_TABLES);
        grouped += groups.count > 1;
        for (int32_t stage = 0; stage < layout.stages; stage++)
            check_stage(&groups, partition_model(&long_model, &layout, stage));
    }
    assert_in_range(grouped, 300, 480);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(two_head_layouts_share_pages_without_waste),
        cmocka_unit_test(groups_that_would_save_nothing_are_not_made),
        cmocka_unit_test(the_longest_context_is_the_last_that_fits),
        cmocka_unit_test(in_random_models_no_two_layers_share_a_byte_and_each_keeps_what_it_sees),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
