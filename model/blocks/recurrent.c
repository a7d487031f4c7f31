#include "model/blocks/kind.h"
#include "model/lister.h"

static double work(const struct block_spec *block)
{
    const struct recurrence_shape *shape = &block->recurrent.shape;
    return recurrence_channels(shape) + 2.0 * recurrence_heads(shape) * shape->value_size +
           recurrence_rates(shape);
}

static struct block_share share(const struct block_spec *block, const struct stage_place *place)
{
    return (struct block_share){.groups = partition_items(block->recurrent.shape.groups, place)};
}

/* The saved rows of each input, as the spec's `order` has them. */
struct recurrent_parts {
    struct tensor_part queries;
    struct tensor_part keys;
    struct tensor_part values;
    struct tensor_part gates;
    struct tensor_part rates;
    struct tensor_part strengths;
};

/* Puts parts one after another into the module's tensor: whole, or with `by_group` a group at a time. */
static void lay_out(const char *module, bool by_group, struct tensor_part *const *parts)
{
    int32_t total = 0;
    int32_t group_rows = 0;
    for (int i = 0; parts[i]; i++) {
        parts[i]->module = module;
        parts[i]->saved.first = by_group ? group_rows : total;
        total += parts[i]->rows.size;
        group_rows += parts[i]->rows.unit;
    }
    for (int i = 0; parts[i]; i++) {
        parts[i]->saved.total = total;
        parts[i]->saved.stride = by_group ? group_rows : 0;
    }
}

#define LAY_OUT(module, by_group, ...) \
    lay_out(NAME_RECURRENT module, by_group, (struct tensor_part *const[]){__VA_ARGS__, NULL})

static struct recurrent_parts parts_of(const struct block_slice *block)
{
    const struct recurrence_shape *shape = &block->spec->recurrent.shape;
    struct range own = block->share->groups;
    struct tensor_part key = {.rows = axis_in_heads(shape->groups, own, shape->key_size)};
    struct tensor_part value = {
        .rows = axis_in_heads(shape->groups, own, shape->group_heads * shape->value_size)};
    struct tensor_part rate = {.rows = axis_in_heads(shape->groups, own, shape->group_heads)};
    struct recurrent_parts parts = {key, key, value, value, rate, rate};
    switch (block->spec->recurrent.order) {
    case ORDER_APART:
        LAY_OUT("in_proj_qkv", false, &parts.queries, &parts.keys, &parts.values);
        LAY_OUT("in_proj_z", false, &parts.gates);
        LAY_OUT("in_proj_a", false, &parts.rates);
        LAY_OUT("in_proj_b", false, &parts.strengths);
        break;
    case ORDER_BY_GROUP:
        LAY_OUT("in_proj_qkvz", true, &parts.queries, &parts.keys, &parts.values, &parts.gates);
        LAY_OUT("in_proj_ba", true, &parts.strengths, &parts.rates);
        break;
    case ORDER_MAMBA:
        LAY_OUT("in_proj", false, &parts.gates, &parts.values, &parts.keys, &parts.queries, &parts.rates);
        parts.strengths = (struct tensor_part){0};
        break;
    }
    return parts;
}

static void list_convolution(struct lister *lister, struct block_slice *block, struct recurrent_parts parts)
{
    const struct recurrent_spec *spec = &block->spec->recurrent;
    if (spec->order == ORDER_MAMBA)
        LAY_OUT("conv1d", false, &parts.values, &parts.keys, &parts.queries);
    else
        LAY_OUT("conv1d", false, &parts.queries, &parts.keys, &parts.values);
    struct tensor_spec taps = {.parts = {parts.queries, parts.keys, parts.values}};
    if (spec->biases == BIASES_IN_CONVOLUTION)
        block->tensors[RECURRENT_TAP_BIASES] = list_bias(lister, taps);
    taps.kind = TENSOR_TABLE;
    taps.columns = axis_whole(spec->shape.taps);
    taps.flattened[0] = 1;
    taps.flattened[1] = spec->shape.taps;
    taps.is_kept_transposed = true;
    block->tensors[RECURRENT_TAPS] = list_in_layer(lister, taps);
}

static void list(struct lister *lister, struct block_slice *block)
{
    struct recurrence_shape own = recurrent_shape_of(&block->spec->recurrent, block->share->groups.count);
    struct recurrent_parts parts = parts_of(block);
    struct tensor_axis hidden = lister_hidden(lister);
    struct tensor_axis values = parts.values.rows;
    bool is_mamba = own.rule == RECURRENCE_MAMBA;
    tensor_id *tensors = block->tensors;

    tensors[RECURRENT_CHANNELS] = list_projection(
        lister, (struct tensor_spec){.parts = {parts.queries, parts.keys, parts.values}, .columns = hidden});
    tensors[RECURRENT_GATES] =
        list_projection(lister, (struct tensor_spec){.parts = {parts.gates}, .columns = hidden});
    /* An error in a rate lasts as long as the state, and these rows are few. */
    tensors[RECURRENT_RATES] =
        list_projection(lister, (struct tensor_spec){.parts = {parts.rates, parts.strengths},
                                                     .columns = hidden,
                                                     .precision = PRECISION_FLOAT});
    list_convolution(lister, block, parts);
    tensors[RECURRENT_LOG_DECAYS] = list_offsets(lister, NAME_RECURRENT "A_log", parts.rates.rows);
    tensors[RECURRENT_STEP_BIASES] = list_offsets(lister, NAME_RECURRENT "dt_bias", parts.rates.rows);
    if (is_mamba)
        tensors[RECURRENT_SKIPS] = list_offsets(lister, NAME_RECURRENT "D", parts.rates.rows);
    /* This scale never counts from one, even where the model's other norms do. */
    tensors[RECURRENT_NORM] = list_in_layer(
        lister, (struct tensor_spec){
                    .kind = TENSOR_NORM_SCALE,
                    .parts = {{NAME_RECURRENT "norm", is_mamba ? values : axis_whole(own.value_size)}}});
    tensors[RECURRENT_OUTPUT] = list_projection(
        lister, (struct tensor_spec){.parts = {{NAME_RECURRENT "out_proj", hidden}}, .columns = values});

    list_scratch(lister, 0, recurrence_channels(&own));
    list_scratch(lister, 1, values.own.count);
    list_scratch(lister, 2, values.own.count);
    list_float_scratch(lister, recurrence_rates(&own));
}

static struct cache_spec cache(const struct block_spec *block, const struct block_share *own)
{
    struct recurrence_shape shape = recurrent_shape_of(&block->recurrent, own->groups.count);
    return (struct cache_spec){CACHE_STATE, .state_floats = recurrence_state_floats(&shape)};
}

const struct block_kind block_kind_recurrent = {
    .norm_before = NAME_NORM_BEFORE_ATTENTION,
    .norm_after = NAME_NORM_AFTER_ATTENTION,
    .work = work,
    .share = share,
    .list = list,
    .cache = cache,
};
