/* Any shard count covers a model exactly once. */
#include "tests/unit/unit.h"

#include "shard/partition.h"

static void assert_follows(struct range part, int32_t *covered)
{
    assert_int_equal(part.first, *covered);
    assert_true(part.count >= 0);
    *covered += part.count;
}

UNIT_TEST(shares_cover_the_model)
{
    for (uint64_t seed = 0; seed < 200; seed++) {
        struct model_config model = {.kv_heads = 1 + (int32_t)(random_at(seed, 0) % 6),
                                     .head_size = 8,
                                     .mlp_size = 1 + (int32_t)(random_at(seed, 1) % 900),
                                     .vocabulary_size = 1 + (int32_t)(random_at(seed, 2) % 5000)};
        int32_t group = 1 + (int32_t)(random_at(seed, 3) % 5);
        model.query_heads = model.kv_heads * group;
        for (int32_t shards = 1; shards <= model.query_heads; shards++) {
            int32_t heads = 0;
            int32_t mlp = 0;
            int32_t vocabulary = 0;
            for (int32_t rank = 0; rank < shards; rank++) {
                struct partition part = partition_model(&model, shards, rank);
                assert_in_range(part.heads.queries.count, model.query_heads / shards,
                                DIVIDE_UP(model.query_heads, shards));
                assert_int_equal(part.heads.kv.first, heads / group);
                assert_follows(part.heads.queries, &heads);
                assert_int_equal(part.heads.kv.first + part.heads.kv.count - 1, (heads - 1) / group);
                assert_int_equal(part.mlp.first % PARTITION_BLOCK, 0);
                assert_follows(part.mlp, &mlp);
                assert_follows(part.vocabulary, &vocabulary);
            }
            assert_int_equal(heads, model.query_heads);
            assert_int_equal(mlp, model.mlp_size);
            assert_int_equal(vocabulary, model.vocabulary_size);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(shares_cover_the_model)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
