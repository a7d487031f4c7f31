#include "model/blocks/kind.h"
#include "model/lister.h"

static double work(const struct block_spec *block)
{
    const struct attention_spec *spec = &block->attention;
    return 2.0 * (spec->query_heads + spec->kv_heads) * spec->head_size;
}

/* A shard gets whole query heads, and every KV head that one of them uses. */
static struct block_share share(const struct block_spec *block, const struct stage_place *place)
{
    const struct attention_spec *spec = &block->attention;
    int32_t group_size = spec->query_heads / spec->kv_heads;
    struct range queries = partition_heads(spec->query_heads, place);
    int32_t first_kv = queries.first / group_size;
    struct range kv = {first_kv, (queries.first + queries.count - 1) / group_size - first_kv + 1};
    return (struct block_share){.heads = {queries, kv, group_size, spec->head_size}};
}

static struct tensor_axis axis_of_heads(int32_t heads, struct range own, int32_t head_size,
                                        enum axis_split split)
{
    return (struct tensor_axis){
        heads * head_size, {own.first * head_size, own.count * head_size}, split, head_size};
}

static void list(struct lister *lister, struct block_slice *block)
{
    const struct attention_spec *spec = &block->spec->attention;
    const struct head_layout *heads = &block->share->heads;
    struct tensor_axis hidden = lister_hidden(lister);
    struct tensor_axis queries =
        axis_of_heads(spec->query_heads, heads->queries, spec->head_size, SPLIT_HEADS);
    struct tensor_axis kv = axis_of_heads(spec->kv_heads, heads->kv, spec->head_size,
                                          heads->group_size > 1 ? SPLIT_SHARED_HEADS : SPLIT_HEADS);
    struct tensor_spec qkv = {.parts = {{NAME_QUERY, queries}, {NAME_KEY, kv}, {NAME_VALUE, kv}},
                              .columns = hidden};
    struct tensor_spec output = {.parts = {{NAME_ATTENTION_OUTPUT, hidden}}, .columns = queries};

    block->tensors[ATTENTION_QKV] = list_projection(lister, qkv);
    if (spec->qkv_bias)
        block->tensors[ATTENTION_QKV_BIAS] = list_bias(lister, qkv);
    if (spec->head_norms) {
        block->tensors[ATTENTION_QUERY_NORM] = list_norm_scale(lister, NAME_QUERY_NORM, spec->head_size);
        block->tensors[ATTENTION_KEY_NORM] = list_norm_scale(lister, NAME_KEY_NORM, spec->head_size);
    }
    block->tensors[ATTENTION_OUTPUT] = list_projection(lister, output);
    if (spec->output_bias)
        block->tensors[ATTENTION_OUTPUT_BIAS] = list_bias(lister, output);

    list_scratch(lister, 0, qkv_width(heads));
    list_scratch(lister, 1, queries.own.count);
    if (spec->unrotated < spec->head_size)
        block->rotary = list_rotary(lister, spec->rope, spec->head_size - spec->unrotated);
}

static struct cache_spec cache(const struct block_spec *block, const struct block_share *own)
{
    const struct attention_spec *spec = &block->attention;
    if (spec->reach == REACH_WHOLE_RUN)
        return (struct cache_spec){CACHE_NONE};
    return (struct cache_spec){spec->window ? CACHE_WINDOW : CACHE_FULL, spec->window, own->heads};
}

const struct block_kind block_kind_attention = {
    .norm_before = NAME_NORM_BEFORE_ATTENTION,
    .norm_after = NAME_NORM_AFTER_ATTENTION,
    .work = work,
    .share = share,
    .list = list,
    .cache = cache,
};
