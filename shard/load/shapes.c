#include "shard/load/shapes.h"

#include "checkpoint/module_formats.h"
#include "shard/load/locate.h"

static bool is_integer(enum weight_format format)
{
    return format == WEIGHT_INT8 || format == WEIGHT_INT4;
}

static enum weight_format format_of(const struct tensor_spec *spec, enum weight_format asked)
{
    if (spec->kind == TENSOR_MATRIX && spec->precision == PRECISION_AS_ASKED)
        return asked;
    if (spec->kind == TENSOR_MATRIX && spec->precision == PRECISION_EIGHT_BITS && is_integer(asked))
        return WEIGHT_INT8;
    return WEIGHT_FLOAT;
}

int32_t tensor_head_columns(const struct tensor_spec *spec, enum weight_format format)
{
    return is_integer(format_of(spec, format)) ? ROUND_UP(spec->columns.unit, QUANTIZE_GROUP)
                                               : spec->columns.unit;
}

int32_t tensor_stored_columns(const struct tensor_spec *spec, enum weight_format format)
{
    const struct tensor_axis *columns = &spec->columns;
    if (columns->split == SPLIT_HEADS)
        return columns->own.count / columns->unit * tensor_head_columns(spec, format);
    return columns->own.count;
}

struct weight_shape tensor_shape(const struct tensor_spec *spec, enum weight_format format)
{
    struct weight_shape shape = {.outputs = tensor_own_rows(spec),
                                 .inputs = tensor_stored_columns(spec, format),
                                 .gated = spec->gated,
                                 .format = format_of(spec, format),
                                 .experts = spec->experts,
                                 .activation = spec->activation,
                                 .read_by_heads = spec->read_by_heads,
                                 .gate_limit = spec->gate_limit};
    if (shape.format == WEIGHT_FP8)
        shape.scale_span = quantize_whole_row(shape.inputs);
    return shape;
}

/* Only a checkpoint would show which of its family's prefixes it has, so the config may use any. A layer's
 * experts are taken to be alike. */
static enum weight_format saved_part_format(const struct tensor_spec *spec, int part,
                                            const struct model_config *config)
{
    const struct module_rules *rules = &config->quantization.modules;
    enum weight_format otherwise = spec->precision == PRECISION_AS_ASKED ? rules->others : WEIGHT_FLOAT;
    if (rules->count == 0)
        return otherwise;
    struct tensor_spec first_expert = *spec;
    first_expert.expert = 0;
    struct locator locator = locator_create(NULL, config);
    const struct name_prefixes *prefixes =
        locator.family->names.prefixes[0].body ? locator.family->names.prefixes : locate_usual_prefixes;
    struct tensor_name names[FAMILY_MAX_PREFIXES];
    const char *modules[FAMILY_MAX_PREFIXES];
    int count = 0;
    for (; count < FAMILY_MAX_PREFIXES && prefixes[count].body; count++) {
        locator.prefixes = prefixes[count];
        names[count] = locate_name(&locator, &first_expert, part);
        char *leaf = strrchr(names[count].text, '.');
        if (leaf && strcmp(leaf, ".weight") == 0)
            *leaf = '\0';
        modules[count] = names[count].text;
    }
    return module_format(rules, modules, count, otherwise);
}

/* What the config says of a matrix. Parts in different formats are fused as floats. */
static enum weight_format saved_format(const struct tensor_spec *spec, const struct model_config *config)
{
    if (!config->quantization.method || !tensor_may_be_quantized(spec) || spec->is_embedding ||
        spec->owner == OWNER_TOWER)
        return WEIGHT_FLOAT;
    enum weight_format format = saved_part_format(spec, 0, config);
    for (int part = 1; spec->scope != SCOPE_EXPERT && part < tensor_part_count(spec); part++)
        if (saved_part_format(spec, part, config) != format)
            return WEIGHT_FLOAT;
    return format;
}

uint64_t tensor_bytes(const struct tensor_spec *spec, const struct model_config *config, enum dtype dtype,
                      enum weight_format format)
{
    struct weight_shape shape = tensor_shape(spec, format);
    if (spec->source == SOURCE_EMBEDDING)
        return 0;
    if (spec->kind != TENSOR_MATRIX)
        return weight_shape_bytes(shape, DTYPE_FLOAT32);
    enum weight_format saved = saved_format(spec, config);
    if (saved != WEIGHT_FLOAT) {
        int32_t group_size = config->quantization.schemes[saved].group_size;
        shape.format = saved;
        shape.scale_span = quantize_byte_scale_span(saved)
                               ? group_size
                               : quantize_whole_row(group_size ? group_size : shape.inputs);
    }
    return weight_shape_bytes(shape, dtype);
}

uint64_t slice_weight_bytes(const struct model_slice *slice, enum dtype dtype, enum weight_format format)
{
    uint64_t bytes = 0;
    FOR_EACH_TENSOR (spec, slice)
        bytes += tensor_bytes(spec, slice->config, dtype, format);
    return bytes;
}
