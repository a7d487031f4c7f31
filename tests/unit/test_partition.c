/* Any shard count covers a model exactly once. */
#include "tests/unit/unit.h"

#include "model/families/family.h"
#include "model/partition.h"

/* Places in `partition.blocks`. */
enum {
    ATTENTION,
    MLP,
};

struct shape {
    int32_t layers;
    int32_t query_heads;
    int32_t kv_heads;
    int32_t mlp_size;
    int32_t vocabulary_size;
};

static struct model_config model_of(struct shape shape)
{
    struct family_settings settings = {
        .layers = shape.layers,
        .hidden_size = 576,
        .attention = {.query_heads = shape.query_heads, .kv_heads = shape.kv_heads, .head_size = 64},
        .mlp.width = shape.mlp_size};
    struct model_config model = {.vocabulary_size = shape.vocabulary_size};
    struct error error;
    assert_true(family_list_layers(NULL, &settings, &model.stack, &error));
    return model;
}

static void assert_follows(struct range part, int32_t *covered)
{
    assert_int_equal(part.first, *covered);
    assert_true(part.count >= 0);
    *covered += part.count;
}

UNIT_TEST(shares_cover_the_model)
{
    for (uint64_t seed = 0; seed < 200; seed++) {
        struct shape model = {.layers = 1,
                              .kv_heads = 1 + (int32_t)(random_at(seed, 0) % 6),
                              .mlp_size = 1 + (int32_t)(random_at(seed, 1) % 900),
                              .vocabulary_size = 1 + (int32_t)(random_at(seed, 2) % 5000)};
        int32_t group = 1 + (int32_t)(random_at(seed, 3) % 5);
        model.query_heads = model.kv_heads * group;
        struct model_config config = model_of(model);
        for (int32_t shards = 1; shards <= model.query_heads; shards++) {
            struct layout layout = layout_even(shards, 1);
            int32_t heads = 0;
            int32_t mlp = 0;
            int32_t vocabulary = 0;
            for (int32_t rank = 0; rank < shards; rank++) {
                struct partition part = partition_model(&config, &layout, rank);
                assert_in_range(part.blocks[ATTENTION].heads.queries.count, model.query_heads / shards,
                                DIVIDE_UP(model.query_heads, shards));
                assert_int_equal(part.blocks[ATTENTION].heads.kv.first, heads / group);
                assert_follows(part.blocks[ATTENTION].heads.queries, &heads);
                assert_int_equal(part.blocks[ATTENTION].heads.kv.first +
                                     part.blocks[ATTENTION].heads.kv.count - 1,
                                 (heads - 1) / group);
                assert_int_equal(part.blocks[MLP].columns.first % PARTITION_BLOCK, 0);
                assert_follows(part.blocks[MLP].columns, &mlp);
                assert_follows(part.vocabulary, &vocabulary);
            }
            assert_int_equal(heads, model.query_heads);
            assert_int_equal(mlp, model.mlp_size);
            assert_int_equal(vocabulary, model.vocabulary_size);
        }
    }
}

static const struct shape smol = {
    .layers = 30, .mlp_size = 1536, .query_heads = 9, .kv_heads = 3, .vocabulary_size = 49152};

UNIT_TEST(unequal_shares_cover_the_model)
{
    struct model_config config = model_of(smol);
    for (uint64_t seed = 0; seed < 300; seed++) {
        struct layout layout =
            layout_even(1 + (int32_t)(random_at(seed, 0) % 9), 1 + (int32_t)(random_at(seed, 1) % 8));
        layout.shares.count = seed % 2 ? layout.tensor_shards : layout_shards(&layout);
        for (int32_t i = 0; i < layout.shares.count; i++)
            layout.shares.items[i] = (float)(1 << random_at(seed, 2 + (uint64_t)i) % 10) / 7;
        int32_t layers = 0;
        for (int32_t first = 0; first < layout_shards(&layout); first += layout.tensor_shards) {
            int32_t heads = 0;
            int32_t mlp = 0;
            int32_t vocabulary = 0;
            struct partition part = {0};
            for (int32_t place = 0; place < layout.tensor_shards; place++) {
                part = partition_model(&config, &layout, first + place);
                assert_true(part.blocks[ATTENTION].heads.queries.count > 0 && part.layers.count > 0 &&
                            part.layers.first == layers);
                assert_follows(part.blocks[ATTENTION].heads.queries, &heads);
                assert_follows(part.blocks[MLP].columns, &mlp);
                assert_follows(part.vocabulary, &vocabulary);
            }
            assert_true(heads == smol.query_heads && mlp == smol.mlp_size &&
                        vocabulary == smol.vocabulary_size);
            assert_follows(part.layers, &layers);
        }
        assert_int_equal(layers, smol.layers);
    }
}

UNIT_TEST(shares_set_the_sizes)
{
    struct model_config config = model_of(smol);
    struct layout layout = {3, 1, {3, {3, 2, 2}}, 0};
    assert_int_equal(partition_model(&config, &layout, 0).blocks[ATTENTION].heads.queries.count, 4);
    assert_int_equal(partition_model(&config, &layout, 0).blocks[MLP].columns.count, 10 * PARTITION_BLOCK);
    assert_int_equal(partition_model(&config, &layout, 2).blocks[MLP].columns.count, 7 * PARTITION_BLOCK);
}

UNIT_TEST(the_output_head_counts_against_the_last_stage)
{
    struct model_config config = model_of(smol);
    /* The head is as large as eight layers. */
    struct layout layout = layout_even(1, 2);
    assert_int_equal(partition_model(&config, &layout, 0).layers.count, 19);
    assert_int_equal(partition_model(&config, &layout, 1).layers.count, 11);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shares_cover_the_model),
        cmocka_unit_test(unequal_shares_cover_the_model),
        cmocka_unit_test(shares_set_the_sizes),
        cmocka_unit_test(the_output_head_counts_against_the_last_stage),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
