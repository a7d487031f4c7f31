#include "model/blocks/kind.h"
#include "model/lister.h"

/* The products that do not touch the stream count by the share that their other side has of a usual hidden
 * size. */
#define USUAL_HIDDEN_SIZE 4096.0

struct compressor_names {
    const char *values;
    const char *gates;
    const char *biases;
    const char *norm;
};

#define COMPRESSOR_NAMES(module) \
    ((struct compressor_names){module ".wkv", module ".wgate", module ".ape", module ".norm"})

static double work(const struct block_spec *block)
{
    const struct compressed_spec *spec = &block->compressed;
    return spec->query_rank + spec->head_size + spec->groups * spec->output_rank +
           (double)spec->heads * spec->head_size * (spec->query_rank + spec->output_rank) /
               USUAL_HIDDEN_SIZE +
           (spec->period ? 2 * compressor_values(spec, spec->head_size) : 0);
}

/* With more shards than groups, some shards get no head. */
static struct block_share share(const struct block_spec *block, const struct stage_place *place)
{
    const struct compressed_spec *spec = &block->compressed;
    int32_t each = spec->heads / spec->groups;
    struct block_share own = {.groups = partition_items(spec->groups, place)};
    own.heads = (struct head_layout){{own.groups.first * each, own.groups.count * each},
                                     {0, 1},
                                     spec->heads,
                                     .head_size = spec->head_size};
    if (spec->period)
        own.team = partition_team(partition_items, spec->groups, each, place);
    return own;
}

static void list_compressor(struct lister *lister, const struct compressed_spec *spec, int32_t width,
                            struct compressor_names names, tensor_id *tensors)
{
    struct tensor_axis values = axis_whole(compressor_values(spec, width));
    tensors[COMPRESSOR_INPUTS] =
        list_in_layer(lister, (struct tensor_spec){.parts = {{names.values, values}, {names.gates, values}},
                                                   .columns = lister_hidden(lister),
                                                   .precision = PRECISION_FLOAT});
    tensors[COMPRESSOR_BIASES] =
        list_in_layer(lister, (struct tensor_spec){.kind = TENSOR_TABLE,
                                                   .parts = {{names.biases, axis_whole(spec->period)}},
                                                   .columns = values,
                                                   .has_bare_name = true});
    tensors[COMPRESSOR_NORM] = list_norm_scale(lister, names.norm, width);
    list_float_scratch(lister, 2 * values.size);
}

static void list_outputs(struct lister *lister, struct block_slice *block)
{
    const struct compressed_spec *spec = &block->spec->compressed;
    struct range groups = block->share->groups;
    int32_t group_width = spec->heads / spec->groups * spec->head_size;
    for (int32_t group = groups.first; group < groups.first + groups.count; group++) {
        struct tensor_axis rows = axis_in_heads(spec->groups, (struct range){group, 1}, spec->output_rank);
        tensor_id id = list_in_layer(lister, (struct tensor_spec){.parts = {{"self_attn.wo_a", rows}},
                                                                  .columns = axis_whole(group_width),
                                                                  .on_one_shard = true});
        if (group == groups.first)
            block->tensors[COMPRESSED_FIRST_GROUP] = id;
    }
    block->tensors[COMPRESSED_OUTPUT] = list_in_layer(
        lister, (struct tensor_spec){.parts = {{"self_attn.wo_b", lister_hidden(lister)}},
                                     .columns = axis_in_heads(spec->groups, groups, spec->output_rank)});
    list_scratch(lister, 0, groups.count * spec->output_rank);
    list_scratch(lister, 2, group_width);
    list_scratch(lister, 3, spec->output_rank);
}

static void list(struct lister *lister, struct block_slice *block)
{
    const struct compressed_spec *spec = &block->spec->compressed;
    struct range own = block->share->heads.queries;
    struct tensor_axis rank = axis_whole(spec->query_rank);
    struct tensor_axis queries = axis_in_heads(spec->heads, own, spec->head_size);
    tensor_id *tensors = block->tensors;

    tensors[COMPRESSED_INPUTS] =
        list_in_layer(lister, (struct tensor_spec){.parts = {{"self_attn.wq_a", rank},
                                                             {"self_attn.wkv", axis_whole(spec->head_size)}},
                                                   .columns = lister_hidden(lister)});
    tensors[COMPRESSED_QUERY_NORM] = list_norm_scale(lister, NAME_QUERY_NORM, spec->query_rank);
    tensors[COMPRESSED_KEY_NORM] = list_in_layer(
        lister, (struct tensor_spec){.kind = TENSOR_NORM_SCALE,
                                     .parts = {{"self_attn.kv_norm", axis_whole(spec->head_size),
                                                .alias = "self_attn.norm"}}});
    tensors[COMPRESSED_QUERIES] =
        list_in_layer(lister, (struct tensor_spec){.parts = {{"self_attn.wq_b", queries}}, .columns = rank});
    tensors[COMPRESSED_SINKS] =
        list_offsets(lister, "self_attn.attn_sink", axis_in_heads(spec->heads, own, 1));
    list_outputs(lister, block);
    if (spec->period)
        list_compressor(lister, spec, spec->head_size, COMPRESSOR_NAMES("self_attn.compressor"),
                        tensors + COMPRESSED_COMPRESSOR);
    if (spec->indexer.most_selected) {
        list_compressor(lister, spec, spec->indexer.head_size,
                        COMPRESSOR_NAMES("self_attn.indexer.compressor"),
                        tensors + COMPRESSED_INDEX_COMPRESSOR);
        list_indexer(lister, &spec->indexer, spec->query_rank, tensors + COMPRESSED_INDEXER);
    }
    list_scratch(lister, 0, MAX(spec->query_rank + spec->head_size, queries.own.count));
    list_scratch(lister, 1, MAX(spec->query_rank, queries.own.count));
    block->rotary = list_rotary(lister, spec->rope, spec->rotated);
}

/* The inputs of an unfinished period are cached like a window's keys. So a prefix hit, a fork and a rejected
 * draft need no state of their own. */
static void add_compressor_caches(const struct compressed_spec *spec, int32_t width,
                                  struct entry_spec *caches)
{
    int32_t values = compressor_values(spec, width);
    caches[0].layout = (struct entry_layout){width, .period = spec->period};
    caches[1] =
        (struct entry_spec){{2 * values, .period = 1, .is_fine = true}, values / width * spec->period};
}

static struct entry_specs entry_caches(const struct block_spec *block)
{
    const struct compressed_spec *spec = &block->compressed;
    struct entry_specs caches = {{[COMPRESSED_LATEST] = {{spec->head_size, .period = 1}, spec->window}}};
    if (spec->period)
        add_compressor_caches(spec, spec->head_size, caches.items + COMPRESSED_ENTRIES);
    if (spec->indexer.most_selected)
        add_compressor_caches(spec, spec->indexer.head_size, caches.items + COMPRESSED_INDEX_KEYS);
    return caches;
}

const struct block_kind block_kind_compressed = {
    .norm_before = NAME_NORM_BEFORE_ATTENTION,
    .norm_after = NAME_NORM_AFTER_ATTENTION,
    .work = work,
    .share = share,
    .list = list,
    .entry_caches = entry_caches,
};
