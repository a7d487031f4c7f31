#include "model/blocks/kind.h"
#include "model/lister.h"

static double work(const struct block_spec *block)
{
    const struct attention_spec *spec = &block->attention;
    return (double)(spec->query_heads + spec->kv_heads) * (2 * spec->head_size - spec->value_shortfall) +
           (spec->gated_output ? spec->query_heads * spec->head_size : 0);
}

/* A shard gets whole query heads, and every KV head that one of them uses, or one of its team's. Only a
 * vision tower may have fewer heads than there are shards, and then some shards get none. */
static struct block_share share(const struct block_spec *block, const struct stage_place *place)
{
    const struct attention_spec *spec = &block->attention;
    int32_t group_size = spec->query_heads / spec->kv_heads;
    struct range queries =
        (place->shards > spec->query_heads ? partition_items : partition_heads)(spec->query_heads, place);
    struct block_share own = {0};
    if (spec->reach == REACH_CAUSAL && !spec->window)
        own.team = partition_team(partition_heads, spec->query_heads, 1, place);
    struct range served = team_divides(&own.team) ? team_all_heads(&own.team) : queries;
    int32_t first_kv = served.first / group_size;
    struct range kv = {first_kv, (served.first + served.count - 1) / group_size - first_kv + 1};
    own.heads = (struct head_layout){queries, kv, group_size, spec->head_size, spec->value_shortfall};
    return own;
}

static struct tensor_axis axis_of_kv(const struct block_slice *block, int32_t size)
{
    const struct head_layout *heads = &block->share->heads;
    struct tensor_axis axis = axis_in_heads(block->spec->attention.kv_heads, heads->kv, size);
    axis.split =
        heads->group_size > 1 || team_divides(&block->share->team) ? SPLIT_SHARED_HEADS : SPLIT_HEADS;
    return axis;
}

static void list_inputs(struct lister *lister, struct block_slice *block, struct tensor_axis queries)
{
    const struct attention_spec *spec = &block->spec->attention;
    struct tensor_axis keys = axis_of_kv(block, spec->head_size);
    struct tensor_axis values = axis_of_kv(block, head_value_size(&block->share->heads));
    struct tensor_spec qkv = {.parts = {{NAME_QUERY, queries}, {NAME_KEY, keys}, {NAME_VALUE, values}},
                              .columns = lister_hidden(lister)};
    if (spec->keys_are_values)
        qkv.parts[1] = qkv.parts[2] = (struct tensor_part){NAME_KEY, keys, .saved = {.total = keys.size}};
    if (spec->gated_output)
        qkv.parts[0].saved = (struct saved_rows){2 * queries.size, 0, 2 * spec->head_size};
    block->tensors[ATTENTION_QKV] = list_projection(lister, qkv);
    if (spec->qkv_bias)
        block->tensors[ATTENTION_QKV_BIAS] = list_bias(lister, qkv);
    if (!spec->gated_output)
        return;

    struct tensor_spec gate = {.parts = {qkv.parts[0]}, .columns = qkv.columns};
    gate.parts[0].saved.first = spec->head_size;
    block->tensors[ATTENTION_GATE] = list_projection(lister, gate);
    if (spec->qkv_bias)
        block->tensors[ATTENTION_GATE_BIAS] = list_bias(lister, gate);
    list_scratch(lister, 2, queries.own.count);
}

static tensor_id list_ones(struct lister *lister, const char *module, int32_t width)
{
    return list_in_layer(lister, (struct tensor_spec){.kind = TENSOR_NORM_SCALE,
                                                      .parts = {{module, axis_whole(width)}},
                                                      .source = SOURCE_IDENTITY});
}

static tensor_id list_head_norm(struct lister *lister, const struct attention_spec *spec, const char *module,
                                struct tensor_axis heads)
{
    if (spec->norm_form == NORM_WITHOUT_WEIGHTS)
        return list_ones(lister, module, spec->head_size);
    if (spec->norm_form == NORM_OF_EACH_HEAD)
        return list_norm_scale(lister, module, spec->head_size);
    list_float_scratch(lister, spec->query_heads + spec->kv_heads);
    return list_in_layer(lister, (struct tensor_spec){.kind = TENSOR_NORM_SCALE, .parts = {{module, heads}}});
}

/* ModelOpt and compressed-tensors each have a name for it. */
static tensor_id list_kv_scale(struct lister *lister, const char *name, const char *alias)
{
    return list_in_layer(lister, (struct tensor_spec){.kind = TENSOR_NORM_SCALE,
                                                      .parts = {{name, axis_whole(1), .alias = alias}},
                                                      .source = SOURCE_IF_SAVED,
                                                      .has_bare_name = true});
}

static void list(struct lister *lister, struct block_slice *block)
{
    const struct attention_spec *spec = &block->spec->attention;
    const struct head_layout *heads = &block->share->heads;
    struct tensor_axis queries = axis_in_heads(spec->query_heads, heads->queries, spec->head_size);
    struct tensor_axis results = axis_in_heads(spec->query_heads, heads->queries, head_value_size(heads));
    struct tensor_spec output = {.parts = {{NAME_ATTENTION_OUTPUT, lister_hidden(lister)}},
                                 .columns = results};

    list_inputs(lister, block, queries);
    if (spec->head_norms) {
        block->tensors[ATTENTION_QUERY_NORM] = list_head_norm(lister, spec, NAME_QUERY_NORM, queries);
        block->tensors[ATTENTION_KEY_NORM] =
            list_head_norm(lister, spec, NAME_KEY_NORM, axis_of_kv(block, spec->head_size));
    }
    if (spec->value_norm)
        block->tensors[ATTENTION_VALUE_NORM] = list_ones(lister, NAME_VALUE_NORM, head_value_size(heads));
    if (spec->sinks)
        block->tensors[ATTENTION_SINKS] =
            list_offsets(lister, NAME_SINKS, axis_in_heads(spec->query_heads, heads->queries, 1));
    if (spec->reach == REACH_CAUSAL && lister->slice->config->quantization.method) {
        block->tensors[ATTENTION_KEY_SCALE] =
            list_kv_scale(lister, "self_attn.k_proj.k_scale", "self_attn.k_scale");
        block->tensors[ATTENTION_VALUE_SCALE] =
            list_kv_scale(lister, "self_attn.v_proj.v_scale", "self_attn.v_scale");
    }
    block->tensors[ATTENTION_OUTPUT] = list_projection(lister, output);
    if (spec->output_bias)
        block->tensors[ATTENTION_OUTPUT_BIAS] = list_bias(lister, output);

    list_scratch(lister, 0, qkv_width(heads));
    list_scratch(lister, 1, results.own.count);
    if (spec->unrotated < spec->head_size)
        block->rotary = list_rotary(lister, spec->rope, spec->head_size - spec->unrotated);
}

static struct cache_spec cache(const struct block_spec *block, const struct block_share *own)
{
    const struct attention_spec *spec = &block->attention;
    if (spec->reach == REACH_WHOLE_RUN)
        return (struct cache_spec){CACHE_NONE};
    /* A chunk lies within a sliding window of its size. */
    return (struct cache_spec){spec->window ? CACHE_WINDOW : CACHE_FULL, spec->window, .heads = own->heads};
}

const struct block_kind block_kind_attention = {
    .norm_before = NAME_NORM_BEFORE_ATTENTION,
    .norm_after = NAME_NORM_AFTER_ATTENTION,
    .work = work,
    .share = share,
    .list = list,
    .cache = cache,
};
