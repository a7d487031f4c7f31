#include "shard/load/load.h"

#include <stdlib.h>

#include "base/activity.h"
#include "base/log.h"
#include "shard/load/pieces.h"
#include "shard/load/read_ahead.h"

/* Enough reads in flight to keep an NVMe drive or a network file system busy. */
#define GPU_READERS 8
/* On a CPU the readers take their time from the cores that pack the weights. */
#define CPU_READERS 2
/* Pieces that may wait, or be uploaded, while every reader is busy. */
#define SPARE_STAGINGS 2

static struct weight_shape shape_of(const struct model_config *config, const struct partition *partition,
                                    const struct parameter *parameter, enum weight_format format)
{
    enum module first = parameter->parts[0].module;
    struct weight_shape shape = {.inputs = pieces_stored_columns(config, partition, parameter, format),
                                 .gated = first == MODULE_GATE || first == MODULE_EXPERT_GATE,
                                 .experts = first > MODULE_EXPERTS ? config->experts : 0};
    if (shape.gated)
        shape.activation = config->activation;
    if (parameter->kind == PARAMETER_MATRIX)
        shape.format = format;
    if (parameter->kind == PARAMETER_SENSITIVE_MATRIX)
        shape.format = format == WEIGHT_INT8 || format == WEIGHT_INT4 ? WEIGHT_INT8 : WEIGHT_FLOAT;
    if (shape.format == WEIGHT_FP8)
        shape.scale_span = quantize_whole_row(shape.inputs);
    for (int part = 0; part < parameter_part_count(parameter); part++)
        shape.outputs += axis_slice(config, partition, parameter->parts[part].rows).count;
    return shape;
}

uint64_t load_weight_bytes(const struct model_config *config, const struct partition *partition,
                           enum dtype dtype, enum weight_format format)
{
    struct decoder_weights unused;
    parameter_list list = parameters_of(config, partition, &unused);
    struct head head = head_of(config, partition);
    uint64_t bytes = head_weight_bytes(&head, dtype);
    for (const struct parameter *parameter = list.items; parameter < list.items + list.count; parameter++) {
        struct weight_shape shape = shape_of(config, partition, parameter, format);
        if (parameter->kind == PARAMETER_MATRIX)
            shape = quantized_estimate(&config->quantization, shape);
        bytes += weight_shape_bytes(shape, parameter_is_weight(parameter) ? dtype : DTYPE_FLOAT32);
    }
    free(list.items);
    free(unused.layers);
    return bytes;
}

struct loader {
    struct decoder *model; /* NULL if the pieces are only hashed */
    struct pieces pieces;
    struct staging *stagings; /* one for each place of the read-ahead */
    bool has_widened;         /* a quantized tensor was loaded as floats */
    struct error *error;
};

static struct range slice(const struct loader *loader, enum axis axis)
{
    return axis_slice(&loader->model->config, &loader->model->partition, axis);
}

static int32_t stored_width(const struct loader *loader, const struct parameter *parameter)
{
    const struct decoder *model = loader->model;
    return pieces_stored_columns(&model->config, &model->partition, parameter, model->format);
}

/* The rows in `staging`, with zeros after each head if the weight has room for them. */
static const char *pad_heads(const struct loader *loader, const struct piece *piece, struct staging *staging)
{
    const struct decoder *model = loader->model;
    const struct parameter *parameter = piece->parameter;
    if (stored_width(loader, parameter) == slice(loader, parameter->columns).count)
        return staging->values;
    size_t bytes = model->config.head_size * dtype_size(staging->dtype);
    size_t padded =
        pieces_head_columns(&model->config, parameter, model->format) * dtype_size(staging->dtype);
    for (size_t head = 0; head < (size_t)piece->rows.count * model->partition.heads.queries.count; head++) {
        memcpy(staging->spare + head * padded, staging->values + head * bytes, bytes);
        memset(staging->spare + head * padded + bytes, 0, padded - bytes);
    }
    return staging->spare;
}

static void upload(const struct loader *loader, const struct piece *piece, struct staging *staging)
{
    struct backend *backend = loader->model->backend;
    const struct parameter *parameter = piece->parameter;
    struct range rows = {piece->rows_before, piece->rows.count};
    size_t width = (size_t)slice(loader, parameter->columns).count;
    size_t count = rows.count * width;
    if (count == 0)
        return;
    if (piece->is_coded) {
        struct weight_codes codes = {staging->coded.codes, staging->coded.scales, staging->coded.zeros};
        backend->ops->weight_write_codes(backend, *(struct weight **)parameter->field, rows, &codes);
        return;
    }
    if (parameter_is_weight(parameter)) {
        backend->ops->weight_write(backend, *(struct weight **)parameter->field, rows,
                                   pad_heads(loader, piece, staging), staging->dtype);
        return;
    }
    float *values = (float *)staging->spare;
    dtype_convert(values, DTYPE_FLOAT32, staging->values, staging->dtype, count);
    if (parameter->kind == PARAMETER_NORM_SCALE && loader->model->config.norms_from_one)
        for (size_t i = 0; i < count; i++)
            values[i] += 1;
    backend->ops->upload(backend, *(float **)parameter->field + rows.first * width, values,
                         count * sizeof *values);
}

static bool out_of_memory(const struct loader *loader, const struct parameter *parameter)
{
    const struct decoder *model = loader->model;
    return FAIL(loader->error, "too little memory on %s at tensor %s; this shard's weights need %s",
                model->backend->device, locate_name(&loader->pieces.locator, parameter, 0).text,
                size_text(load_weight_bytes(&model->config, &model->partition, model->backend->weight_dtype,
                                            model->format))
                    .text);
}

static bool create_array(struct loader *loader, const struct parameter *parameter)
{
    struct decoder *model = loader->model;
    struct weight_shape shape = shape_of(&model->config, &model->partition, parameter, WEIGHT_FLOAT);
    model->weight_bytes += weight_shape_bytes(shape, DTYPE_FLOAT32);
    float **array = parameter->field;
    *array = model->backend->ops->allocate(model->backend, sizeof(float) * shape.outputs * shape.inputs);
    return *array || out_of_memory(loader, parameter);
}

static void warn_if_widened(struct loader *loader, const struct parameter *parameter)
{
    const struct locator *locator = &loader->pieces.locator;
    if (!locator->checkpoint || loader->has_widened || locate_parts_alike(locator, parameter))
        return;
    log_warning("tensor %s is fused with a projection that is quantized differently; all such are kept in "
                "%s, which takes more memory",
                locate(locator, parameter, 0).tensor->name, dtype_name(loader->model->backend->weight_dtype));
    loader->has_widened = true;
}

/* `shape` comes as that of a float weight. */
static bool create_coded(struct loader *loader, const struct parameter *parameter, struct weight_shape shape,
                         const struct arrangement *order)
{
    struct backend *backend = loader->model->backend;
    const struct tensor *first = locate(&loader->pieces.locator, parameter, 0).tensor;
    if (order->reordered && shape.exact_block)
        return FAIL(
            loader->error,
            "--deterministic on a CPU does not support tensor %s, which has act-order or quantization "
            "groups that cut through heads; leave it out",
            first->name);
    shape.format = first->quantized->config.format;
    shape.inputs = order->places;
    shape.scale_span = order->span;
    loader->model->weight_bytes += weight_shape_bytes(shape, backend->weight_dtype);
    struct weight **weight = parameter->field;
    *weight = backend->ops->weight_create(backend, shape);
    bool ok = *weight &&
              (!order->reordered || backend->ops->weight_reorder(backend, *weight, order->sources,
                                                                 slice(loader, parameter->columns).count));
    return ok || out_of_memory(loader, parameter);
}

/* Tells the back end where a padded weight's inputs go. */
static bool skip_padding(struct loader *loader, const struct parameter *parameter, struct weight *weight)
{
    const struct decoder *model = loader->model;
    int32_t places = stored_width(loader, parameter);
    int32_t width = slice(loader, parameter->columns).count;
    if (places == width)
        return true;
    int32_t size = model->config.head_size;
    int32_t padded = pieces_head_columns(&model->config, parameter, model->format);
    int32_t *sources = memory_new((size_t)places, sizeof *sources);
    for (int32_t i = 0; i < places; i++)
        sources[i] = i % padded < size ? i / padded * size + i % padded : -1;
    bool ok = model->backend->ops->weight_reorder(model->backend, weight, sources, width);
    free(sources);
    return ok;
}

static bool create_matrix(struct loader *loader, const struct piece *piece, const struct staging *staging)
{
    const struct parameter *parameter = piece->parameter;
    struct decoder *model = loader->model;
    struct weight_shape shape = shape_of(&model->config, &model->partition, parameter, model->format);
    if (model->exact_sums && parameter->columns >= AXIS_QUERIES)
        shape.exact_block = parameter->columns == AXIS_QUERIES
                                ? pieces_head_columns(&model->config, parameter, model->format)
                                : PARTITION_BLOCK;
    if (piece->is_coded)
        return create_coded(loader, parameter, shape, &staging->coded.order);
    warn_if_widened(loader, parameter);
    model->weight_bytes += weight_shape_bytes(shape, model->backend->weight_dtype);
    struct weight **weight = parameter->field;
    *weight = model->backend->ops->weight_create(model->backend, shape);
    return (*weight && skip_padding(loader, parameter, *weight)) || out_of_memory(loader, parameter);
}

static bool join_experts(struct loader *loader)
{
    struct backend *backend = loader->model->backend;
    struct range layers = loader->model->partition.layers;
    for (int32_t index = layers.first; index < layers.first + layers.count; index++) {
        struct decoder_layer *layer = &loader->model->weights.layers[index];
        layer->mixture = backend->ops->mixture_create(
            backend, decoder_routing(&loader->model->config, &loader->model->partition), layer->router,
            layer->experts);
        if (!layer->mixture)
            return FAIL(loader->error, "too little memory on %s for the experts of layer %d", backend->device,
                        index);
    }
    return true;
}

static bool read_piece(void *context, size_t index, int32_t place, struct error *error)
{
    const struct loader *loader = context;
    return pieces_read(&loader->pieces, &loader->pieces.list.items[index], &loader->stagings[place], error);
}

static bool take_piece(void *context, size_t index, int32_t place)
{
    struct loader *loader = context;
    if (!loader->model)
        return true;
    const struct piece *piece = &loader->pieces.list.items[index];
    struct staging *staging = &loader->stagings[place];
    if (piece->is_first && !(parameter_is_weight(piece->parameter) ? create_matrix(loader, piece, staging)
                                                                   : create_array(loader, piece->parameter)))
        return false;
    upload(loader, piece, staging);
    activity_set_share_done((double)(index + 1) / (double)loader->pieces.list.count);
    return true;
}

static bool load_parameters(struct loader *loader, struct decoder_weights *weights, enum weight_format format,
                            int32_t readers)
{
    parameter_list list = parameters_of(loader->pieces.locator.config, loader->pieces.partition, weights);
    pieces_cut(&loader->pieces, &list, format);
    struct read_ahead work = {.items = loader->pieces.list.count,
                              .readers = readers,
                              .places = readers + SPARE_STAGINGS,
                              .read = read_piece,
                              .take = take_piece,
                              .context = loader};
    loader->stagings = memory_new((size_t)work.places, sizeof *loader->stagings);
    bool ok = read_ahead_run(&work, loader->error);
    for (int32_t place = 0; place < work.places; place++)
        staging_free(&loader->stagings[place]);
    free(loader->stagings);
    pieces_free(&loader->pieces);
    free(list.items);
    return ok;
}

bool load_weights(struct decoder *model, const struct checkpoint *checkpoint, enum dtype dummy_dtype,
                  struct identity *identity, struct error *error)
{
    const struct model_config *config = &model->config;
    struct loader loader = {.model = model,
                            .pieces = {locator_create(checkpoint, config), &model->partition, identity,
                                       .dummy_dtype = dummy_dtype},
                            .error = error};
    bool ok = load_parameters(&loader, &model->weights, model->format,
                              model->backend->host_memory ? CPU_READERS : GPU_READERS) &&
              (config->experts == 0 || join_experts(&loader));
    if (config->tied_embeddings)
        model->weights.head = model->weights.embedding;
    return ok;
}

bool load_hash_only(const struct checkpoint *checkpoint, const struct model_config *config,
                    struct identity *identity, struct error *error)
{
    struct partition whole = partition_whole(config);
    struct loader loader = {.pieces = {locator_create(checkpoint, config), &whole, .identity = identity},
                            .error = error};
    struct decoder_weights unused;
    bool ok = load_parameters(&loader, &unused, WEIGHT_FLOAT, CPU_READERS);
    free(unused.layers);
    return ok;
}
