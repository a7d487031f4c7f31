#include "shard/partition.h"

/* The last shards get the spare blocks, because the first ones get the spare heads. */
static struct range split_blocks(int32_t total, int32_t shards, int32_t rank)
{
    int32_t blocks = DIVIDE_UP(total, PARTITION_BLOCK);
    struct range mirrored = range_split(blocks, shards, shards - 1 - rank);
    int32_t first = (blocks - mirrored.first - mirrored.count) * PARTITION_BLOCK;
    return (struct range){first, MIN(mirrored.count * PARTITION_BLOCK, total - first)};
}

struct partition partition_model(const struct model_config *model, int32_t shards, int32_t rank)
{
    CHECK(shards <= model->query_heads);
    int32_t group_size = model->query_heads / model->kv_heads;
    struct range queries = range_split(model->query_heads, shards, rank);
    int32_t first_kv = queries.first / group_size;
    struct range kv = {first_kv, (queries.first + queries.count - 1) / group_size - first_kv + 1};
    return (struct partition){
        .heads = {queries, kv, group_size, model->head_size},
        .mlp = split_blocks(model->mlp_size, shards, rank),
        .vocabulary = split_blocks(model->vocabulary_size, shards, rank),
    };
}
