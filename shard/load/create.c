/* Creates a slice's tensors on the device, without their values. */
#include <stdlib.h>

#include "base/activity.h"
#include "base/log.h"
#include "shard/load/load.h"
#include "shard/load/quantized_load.h"
#include "shard/load/shapes.h"

struct creator {
    const struct model *model;
    const struct weight_source *source;
    struct locator locator;
    uint64_t bytes;
    bool has_widened; /* a quantized tensor will be loaded as floats */
    struct error *error;
};

static bool out_of_memory(const struct creator *creator, const struct tensor_spec *spec)
{
    const struct model *model = creator->model;
    return FAIL(
        creator->error, "too little memory on %s at tensor %s; this shard's weights need %s",
        model->backend->device, locate_name(&creator->locator, spec, 0).text,
        size_text(slice_weight_bytes(model->slice, model->backend->weight_dtype, creator->source->format))
            .text);
}

static bool create_array(struct creator *creator, const struct tensor_spec *spec,
                         struct device_tensor *tensor)
{
    struct backend *backend = creator->model->backend;
    size_t bytes = weight_shape_bytes(tensor_shape(spec, WEIGHT_FLOAT), DTYPE_FLOAT32);
    creator->bytes += bytes;
    tensor->values = backend->ops->allocate(backend, bytes);
    return tensor->values || out_of_memory(creator, spec);
}

/* `sources` is NULL, or what `weight_reorder` takes. */
static bool create_weight(struct creator *creator, const struct tensor_spec *spec, struct weight_shape shape,
                          const int32_t *sources, struct device_tensor *tensor)
{
    struct backend *backend = creator->model->backend;
    creator->bytes += weight_shape_bytes(shape, backend->weight_dtype);
    tensor->weight = backend->ops->weight_create(backend, shape);
    return (tensor->weight && (!sources || backend->ops->weight_reorder(backend, tensor->weight, sources,
                                                                        spec->columns.own.count))) ||
           out_of_memory(creator, spec);
}

/* `shape` comes in as the shape that the weight would have in floats. */
static bool create_coded(struct creator *creator, const struct tensor_spec *spec, struct weight_shape shape,
                         struct device_tensor *tensor)
{
    const struct tensor *first = locate(&creator->locator, spec, 0).tensor;
    struct arrangement order = {0};
    bool ok = arrangement_read(creator->source->checkpoint, first, spec->columns.own, &order, creator->error);
    if (ok && order.reordered && shape.exact_block)
        ok = FAIL(creator->error,
                  "--deterministic on a CPU does not support tensor %s, which has act-order or quantization "
                  "groups that cut through heads; leave it out",
                  first->name);
    if (ok) {
        shape.format = order.format;
        shape.inputs = order.places;
        shape.scale_span = order.span;
        tensor->arrangement = arrangement_hash(&order);
        ok = create_weight(creator, spec, shape, order.reordered ? order.sources : NULL, tensor);
    }
    arrangement_free(&order);
    return ok;
}

/* Returns where the inputs of a weight with padded heads go, or NULL if it has no padding. */
static int32_t *skip_padding(const struct tensor_spec *spec, enum weight_format format)
{
    int32_t places = tensor_stored_columns(spec, format);
    if (places == spec->columns.own.count)
        return NULL;
    int32_t size = spec->columns.unit;
    int32_t padded = tensor_head_columns(spec, format);
    int32_t *sources = memory_new((size_t)places, sizeof *sources);
    for (int32_t i = 0; i < places; i++)
        sources[i] = i % padded < size ? i / padded * size + i % padded : -1;
    return sources;
}

static void warn_if_widened(struct creator *creator, const struct tensor_spec *spec)
{
    const struct locator *locator = &creator->locator;
    if (!locator->checkpoint || creator->has_widened || locate_parts_alike(locator, spec))
        return;
    log_warning("tensor %s is fused with a projection that is quantized differently; all such are kept in "
                "%s, which takes more memory",
                locate(locator, spec, 0).tensor->name, dtype_name(creator->model->backend->weight_dtype));
    creator->has_widened = true;
}

static bool create_matrix(struct creator *creator, const struct tensor_spec *spec,
                          struct device_tensor *tensor)
{
    enum weight_format format = creator->source->format;
    struct weight_shape shape = tensor_shape(spec, format);
    if (creator->source->exact_sums && spec->columns.split != SPLIT_NONE)
        shape.exact_block =
            spec->columns.split == SPLIT_HEADS ? tensor_head_columns(spec, format) : spec->columns.unit;
    if (locate_keeps_codes(&creator->locator, spec))
        return create_coded(creator, spec, shape, tensor);
    warn_if_widened(creator, spec);
    int32_t *sources = skip_padding(spec, format);
    bool ok = create_weight(creator, spec, shape, sources, tensor);
    free(sources);
    return ok;
}

bool load_has_same_tensors(const struct model *model, const struct weight_source *source)
{
    const struct model_slice *slice = model->slice;
    struct locator locator = locator_create(source->checkpoint, slice->config);
    FOR_EACH_TENSOR (spec, slice) {
        const struct device_tensor *tensor = &model->tensors[tensor_id_of(slice, spec)];
        enum tensor_content content = locate_content(&locator, slice, spec);
        if (spec->source != SOURCE_EMBEDDING &&
            ((content != CONTENT_NONE) != (tensor->weight || tensor->values) ||
             tensor->is_placeholder != (spec->may_be_placeholder && content == CONTENT_IDENTITY)))
            return false;
    }
    return true;
}

bool load_create_weights(struct model *model, const struct weight_source *source, uint64_t *bytes,
                         struct error *error)
{
    const struct model_slice *slice = model->slice;
    struct creator creator = {model, source, locator_create(source->checkpoint, slice->config),
                              .error = error};
    FOR_EACH_TENSOR (spec, slice) {
        struct device_tensor *tensor = &model->tensors[tensor_id_of(slice, spec)];
        enum tensor_content content = locate_content(&creator.locator, slice, spec);
        tensor->is_placeholder = spec->may_be_placeholder && content == CONTENT_IDENTITY;
        if (spec->source == SOURCE_EMBEDDING)
            tensor->weight = model->tensors[slice->embedding.tokens].weight;
        if (content != CONTENT_NONE &&
            !(spec->kind == TENSOR_MATRIX ? create_matrix : create_array)(&creator, spec, tensor))
            return false;
        activity_note();
    }
    *bytes += creator.bytes;
    return true;
}
