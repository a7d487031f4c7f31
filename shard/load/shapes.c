#include "shard/load/shapes.h"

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
                                 .activation = spec->activation};
    if (shape.format == WEIGHT_FP8)
        shape.scale_span = quantize_whole_row(shape.inputs);
    return shape;
}

uint64_t tensor_bytes(const struct tensor_spec *spec, const struct model_config *config, enum dtype dtype,
                      enum weight_format format)
{
    const struct quantization_config *saved = &config->quantization;
    struct weight_shape shape = tensor_shape(spec, format);
    if (spec->source == SOURCE_EMBEDDING)
        return 0;
    if (spec->kind != TENSOR_MATRIX)
        return weight_shape_bytes(shape, DTYPE_FLOAT32);
    if (saved->method && spec->precision == PRECISION_AS_ASKED) {
        shape.format = saved->format;
        shape.scale_span = quantize_whole_row(saved->group_size ? saved->group_size : shape.inputs);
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
