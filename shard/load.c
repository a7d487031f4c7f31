#include "shard/load.h"

#include <math.h>
#include <stdlib.h>

#include "common/activity.h"
#include "common/log.h"
#include "shard/quantized_load.h"

/* Slices pass through a buffer of about this size, which a CPU's cache can hold. */
#define STAGING_BYTES (2 * MIB)
/* Dummy rows are windows into a table of random values, and start at one of this many places. */
#define DUMMY_STARTS (1 << 20)

/* The columns that a head takes in a weight. Padding keeps each group of integers inside one head, so that it
 * is the same group however the heads are split. */
static int32_t head_columns(const struct model_config *config, const struct parameter *parameter,
                            enum weight_format format)
{
    bool grouped = parameter->kind == PARAMETER_MATRIX && (format == WEIGHT_INT8 || format == WEIGHT_INT4);
    return grouped ? ROUND_UP(config->head_size, QUANTIZE_GROUP) : config->head_size;
}

/* Of this shard's slice, with that padding. */
static int32_t stored_columns(const struct model_config *config, const struct partition *partition,
                              const struct parameter *parameter, enum weight_format format)
{
    if (parameter->columns == AXIS_QUERIES)
        return partition->heads.queries.count * head_columns(config, parameter, format);
    return axis_slice(config, partition, parameter->columns).count;
}

static struct weight_shape shape_of(const struct model_config *config, const struct partition *partition,
                                    const struct parameter *parameter, enum weight_format format)
{
    enum module first = parameter->parts[0].module;
    struct weight_shape shape = {.inputs = stored_columns(config, partition, parameter, format),
                                 .gated = first == MODULE_GATE || first == MODULE_EXPERT_GATE,
                                 .of_expert = first > MODULE_EXPERTS};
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
    struct decoder *model;
    struct locator locator; /* without a checkpoint for dummy weights */
    enum dtype dummy_dtype;
    char *dummy_values;
    char *staging;
    char *spare;      /* as large, for transposing, padding and converting */
    bool has_widened; /* a quantized tensor was loaded as floats */
    struct error *error;
};

static struct range slice(const struct loader *loader, enum axis axis)
{
    return axis_slice(&loader->model->config, &loader->model->partition, axis);
}

static void make_dummy_values(struct loader *loader, size_t widest)
{
    /* Uniform, with the variance that keeps a product's outputs the size of its inputs. */
    float bound = sqrtf(3.0F / (float)loader->model->config.hidden_size);
    loader->dummy_values = memory_new(DUMMY_STARTS + widest, dtype_size(loader->dummy_dtype));
    for (size_t i = 0; i < DUMMY_STARTS + widest; i++)
        dtype_store(loader->dummy_values, loader->dummy_dtype, i,
                    ((float)(random_at(0, i) >> 40) * 0x1p-23F - 1) * bound);
}

static void invent(struct loader *loader, const struct parameter *parameter, int part, struct range rows,
                   struct range columns)
{
    size_t size = dtype_size(loader->dummy_dtype);
    uint64_t key = random_at(random_at(parameter->parts[part].module, (uint64_t)parameter->layer),
                             (uint64_t)parameter->expert);
    for (int32_t row = 0; row < rows.count; row++) {
        size_t start = random_at(key, (uint64_t)rows.first + row) % DUMMY_STARTS;
        memcpy(loader->staging + row * size * columns.count,
               loader->dummy_values + (start + columns.first) * size, columns.count * size);
    }
    for (int32_t row = 0; parameter->kind == PARAMETER_NORM_SCALE && row < rows.count; row++)
        dtype_store(loader->staging, loader->dummy_dtype, (size_t)row, !loader->model->config.norms_from_one);
}

static void transpose(char *out, const char *in, size_t out_rows, size_t out_columns, size_t size)
{
    for (size_t row = 0; row < out_rows; row++)
        for (size_t column = 0; column < out_columns; column++)
            memcpy(out + (row * out_columns + column) * size, in + (column * out_rows + row) * size, size);
}

/* Fills `staging` with some rows of a part, and gives the type of what is in it. */
static bool fetch(struct loader *loader, const struct parameter *parameter, int part, struct range rows,
                  enum dtype *dtype)
{
    const struct checkpoint *checkpoint = loader->locator.checkpoint;
    struct range columns = slice(loader, parameter->columns);
    if (loader->dummy_values) {
        *dtype = loader->dummy_dtype;
        invent(loader, parameter, part, rows, columns);
        return true;
    }
    struct location location = locate(&loader->locator, parameter, part);
    *dtype = location.tensor->dtype;
    rows.first += location.first_row;
    if (!location.transposed && parameter->columns != AXIS_NONE)
        return checkpoint_read(checkpoint, location.tensor, rows, columns, loader->staging, loader->error);
    /* A vector is stored as one row. NOLINTNEXTLINE(readability-suspicious-call-argument) */
    if (!checkpoint_read(checkpoint, location.tensor, columns, rows, loader->spare, loader->error))
        return false;
    transpose(loader->staging, loader->spare, (size_t)rows.count, (size_t)columns.count, dtype_size(*dtype));
    return true;
}

static int32_t stored_width(const struct loader *loader, const struct parameter *parameter)
{
    const struct decoder *model = loader->model;
    return stored_columns(&model->config, &model->partition, parameter, model->format);
}

/* The rows in `staging`, with zeros after each head if the weight has room for them. */
static const char *pad_heads(struct loader *loader, const struct parameter *parameter, int32_t rows,
                             enum dtype dtype)
{
    const struct decoder *model = loader->model;
    if (stored_width(loader, parameter) == slice(loader, parameter->columns).count)
        return loader->staging;
    size_t bytes = model->config.head_size * dtype_size(dtype);
    size_t padded = head_columns(&model->config, parameter, model->format) * dtype_size(dtype);
    for (size_t head = 0; head < (size_t)rows * model->partition.heads.queries.count; head++) {
        memcpy(loader->spare + head * padded, loader->staging + head * bytes, bytes);
        memset(loader->spare + head * padded + bytes, 0, padded - bytes);
    }
    return loader->spare;
}

/* Moves `staging` to these rows of the parameter. */
static void store(struct loader *loader, const struct parameter *parameter, struct range rows,
                  enum dtype dtype)
{
    struct backend *backend = loader->model->backend;
    if (parameter_is_weight(parameter)) {
        backend->ops->weight_write(backend, *(struct weight **)parameter->field, rows,
                                   pad_heads(loader, parameter, rows.count, dtype), dtype);
        return;
    }
    size_t width = (size_t)slice(loader, parameter->columns).count;
    size_t count = rows.count * width;
    float *values = (float *)loader->spare;
    dtype_convert(values, DTYPE_FLOAT32, loader->staging, dtype, count);
    if (parameter->kind == PARAMETER_NORM_SCALE && loader->model->config.norms_from_one)
        for (size_t i = 0; i < count; i++)
            values[i] += 1;
    backend->ops->upload(backend, *(float **)parameter->field + rows.first * width, values,
                         count * sizeof *values);
}

static bool fill(struct loader *loader, const struct parameter *parameter)
{
    size_t width = (size_t)stored_width(loader, parameter);
    if (width == 0)
        return true;
    int32_t at_once = (int32_t)MAX(STAGING_BYTES / (width * sizeof(float)), (size_t)1);
    int32_t written = 0;
    for (int part = 0; part < parameter_part_count(parameter); part++) {
        struct range rows = slice(loader, parameter->parts[part].rows);
        for (int32_t done = 0; done < rows.count; done += at_once) {
            struct range some = {rows.first + done, MIN(at_once, rows.count - done)};
            enum dtype dtype;
            if (!fetch(loader, parameter, part, some, &dtype))
                return false;
            store(loader, parameter, (struct range){written, some.count}, dtype);
            written += some.count;
            activity_note();
        }
    }
    return true;
}

static bool out_of_memory(const struct loader *loader, const struct parameter *parameter)
{
    const struct decoder *model = loader->model;
    return FAIL(loader->error, "too little memory on %s at tensor %s; this shard's weights need %s",
                model->backend->device, locate_name(&loader->locator, parameter, 0).text,
                size_text(load_weight_bytes(&model->config, &model->partition, model->backend->weight_dtype,
                                            model->format))
                    .text);
}

static bool load_array(struct loader *loader, const struct parameter *parameter)
{
    struct decoder *model = loader->model;
    struct weight_shape shape = shape_of(&model->config, &model->partition, parameter, WEIGHT_FLOAT);
    model->weight_bytes += weight_shape_bytes(shape, DTYPE_FLOAT32);
    float **array = parameter->field;
    *array = model->backend->ops->allocate(model->backend, sizeof(float) * shape.outputs * shape.inputs);
    return *array ? fill(loader, parameter) : out_of_memory(loader, parameter);
}

static bool keeps_codes(struct loader *loader, const struct parameter *parameter)
{
    if (!loader->locator.checkpoint || parameter->kind == PARAMETER_FLOAT_MATRIX)
        return false;
    const struct tensor *first = locate(&loader->locator, parameter, 0).tensor;
    if (locate_parts_alike(&loader->locator, parameter))
        return first->quantized;
    if (!loader->has_widened)
        log_warning(
            "tensor %s is fused with a projection that is quantized differently; all such are kept in "
            "%s, which takes more memory",
            first->name, dtype_name(loader->model->backend->weight_dtype));
    loader->has_widened = true;
    return false;
}

static bool load_codes(struct loader *loader, const struct parameter *parameter, struct weight_shape shape)
{
    struct decoder *model = loader->model;
    struct weight_part parts[MAX_FUSED_TENSORS];
    struct quantized_slice wanted = {parts, parameter_part_count(parameter),
                                     slice(loader, parameter->columns)};
    for (int part = 0; part < wanted.part_count; part++) {
        struct location location = locate(&loader->locator, parameter, part);
        parts[part] = (struct weight_part){location.tensor, slice(loader, parameter->parts[part].rows)};
        parts[part].rows.first += location.first_row;
    }
    enum quantized_outcome outcome = quantized_load(loader->locator.checkpoint, model->backend, wanted,
                                                    &shape, parameter->field, loader->error);
    model->weight_bytes += weight_shape_bytes(shape, model->backend->weight_dtype);
    return outcome == QUANTIZED_NO_MEMORY ? out_of_memory(loader, parameter) : outcome == QUANTIZED_LOADED;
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
    int32_t padded = head_columns(&model->config, parameter, model->format);
    int32_t *sources = memory_new((size_t)places, sizeof *sources);
    for (int32_t i = 0; i < places; i++)
        sources[i] = i % padded < size ? i / padded * size + i % padded : -1;
    bool ok = model->backend->ops->weight_reorder(model->backend, weight, sources, width);
    free(sources);
    return ok;
}

static bool load_matrix(struct loader *loader, const struct parameter *parameter)
{
    struct decoder *model = loader->model;
    struct weight_shape shape = shape_of(&model->config, &model->partition, parameter, model->format);
    if (model->exact_sums && parameter->columns >= AXIS_QUERIES)
        shape.exact_block = parameter->columns == AXIS_QUERIES
                                ? head_columns(&model->config, parameter, model->format)
                                : PARTITION_BLOCK;
    if (keeps_codes(loader, parameter))
        return load_codes(loader, parameter, shape);
    model->weight_bytes += weight_shape_bytes(shape, model->backend->weight_dtype);
    struct weight **weight = parameter->field;
    *weight = model->backend->ops->weight_create(model->backend, shape);
    return *weight && skip_padding(loader, parameter, *weight) ? fill(loader, parameter)
                                                               : out_of_memory(loader, parameter);
}

static bool join_experts(struct loader *loader)
{
    struct backend *backend = loader->model->backend;
    struct range layers = loader->model->partition.layers;
    for (int32_t index = layers.first; index < layers.first + layers.count; index++) {
        struct decoder_layer *layer = &loader->model->weights.layers[index];
        layer->mixture = backend->ops->mixture_create(backend, layer->router, layer->experts);
        if (!layer->mixture)
            return FAIL(loader->error, "too little memory on %s for the experts of layer %d", backend->device,
                        index);
    }
    return true;
}

bool load_weights(struct decoder *model, const struct checkpoint *checkpoint, enum dtype dummy_dtype,
                  struct error *error)
{
    const struct model_config *config = &model->config;
    size_t widest =
        (size_t)MAX(config->hidden_size,
                    MAX(config->mlp_size, config->query_heads * ROUND_UP(config->head_size, QUANTIZE_GROUP)));
    if (config->is_tower)
        widest = MAX(widest, (size_t)MAX(config->vocabulary_size, tower_group_size(&config->tower)));
    size_t staging_bytes = MAX(STAGING_BYTES, widest * sizeof(float));
    struct loader loader = {.model = model,
                            .locator = locator_create(checkpoint, config),
                            .dummy_dtype = dummy_dtype,
                            .staging = memory_new(staging_bytes, 1),
                            .spare = memory_new(staging_bytes, 1),
                            .error = error};
    if (!checkpoint)
        make_dummy_values(&loader, widest);

    parameter_list list = parameters_of(config, &model->partition, &model->weights);
    bool ok = true;
    for (size_t i = 0; ok && i < list.count; i++) {
        ok = (parameter_is_weight(&list.items[i]) ? load_matrix : load_array)(&loader, &list.items[i]);
        activity_set_share_done((double)(i + 1) / (double)list.count);
    }
    ok = ok && (config->experts == 0 || join_experts(&loader));
    if (config->tied_embeddings)
        model->weights.head = model->weights.embedding;
    free(list.items);
    free(loader.dummy_values);
    free(loader.staging);
    free(loader.spare);
    return ok;
}
