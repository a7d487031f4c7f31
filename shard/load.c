#include "shard/load.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/activity.h"
#include "common/buffer.h"
#include "common/log.h"
#include "shard/models/family.h"

/* Slices pass through a buffer of about this size, which a CPU's cache can hold. */
#define STAGING_BYTES (2 * MIB)
/* Dummy rows are windows into a table of random values, and start at one of this many places. */
#define DUMMY_STARTS (1 << 20)

static const struct family *const family = &family_llama;

/* A parameter of the model, or of one layer. */
struct entry {
    const struct parameter *parameter;
    int32_t layer; /* -1 outside the layers */
};

static size_t entry_count(const struct model_config *config)
{
    return config->layers * family->layer_parameters + (config->tied_embeddings ? 2 : 3);
}

static struct entry entry_at(const struct model_config *config, size_t index)
{
    size_t in_layers = config->layers * family->layer_parameters;
    if (index < in_layers)
        return (struct entry){&family->layer[index % family->layer_parameters],
                              (int32_t)(index / family->layer_parameters)};
    const struct parameter *const others[] = {&family->final_norm, &family->embedding, &family->head};
    return (struct entry){others[index - in_layers], -1};
}

/* A tied embedding is the output head too. */
static bool is_held(const struct model_config *config, const struct partition *partition, struct entry entry)
{
    if (entry.layer >= 0)
        return entry.layer >= partition->layers.first &&
               entry.layer < partition->layers.first + partition->layers.count;
    if (entry.parameter == &family->embedding)
        return partition->embeds || (partition->samples && config->tied_embeddings);
    return partition->samples;
}

static int tensor_count(const struct parameter *parameter)
{
    int count = 0;
    while (count < MAX_FUSED_TENSORS && parameter->tensors[count].name)
        count++;
    return count;
}

static bool is_vector(const struct parameter *parameter)
{
    return parameter->tensors[0].rows == AXIS_NONE;
}

static struct range slice(const struct model_config *config, const struct partition *partition,
                          enum axis axis)
{
    const struct head_layout *heads = &partition->heads;
    switch (axis) {
    case AXIS_HIDDEN:
        return (struct range){0, config->hidden_size};
    case AXIS_QUERIES:
        return (struct range){heads->queries.first * heads->head_size,
                              heads->queries.count * heads->head_size};
    case AXIS_KV:
        return (struct range){heads->kv.first * heads->head_size, heads->kv.count * heads->head_size};
    case AXIS_MLP:
        return partition->mlp;
    case AXIS_VOCABULARY:
        return partition->vocabulary;
    default:
        return (struct range){0, 1};
    }
}

static struct weight_shape shape_of(const struct model_config *config, const struct partition *partition,
                                    const struct parameter *parameter, enum weight_format format)
{
    struct weight_shape shape = {.inputs = slice(config, partition, parameter->columns).count,
                                 .gated = parameter->gated};
    if (!is_vector(parameter))
        shape.format = parameter->sensitive && format == WEIGHT_INT4 ? WEIGHT_INT8 : format;
    for (int part = 0; part < tensor_count(parameter); part++)
        shape.outputs += slice(config, partition, parameter->tensors[part].rows).count;
    return shape;
}

uint64_t load_weight_bytes(const struct model_config *config, const struct partition *partition,
                           enum dtype dtype, enum weight_format format)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < entry_count(config); i++) {
        if (!is_held(config, partition, entry_at(config, i)))
            continue;
        const struct parameter *parameter = entry_at(config, i).parameter;
        struct weight_shape shape = shape_of(config, partition, parameter, format);
        if (shape.format == WEIGHT_FLOAT)
            bytes += (uint64_t)shape.outputs * shape.inputs *
                     dtype_size(is_vector(parameter) ? DTYPE_FLOAT32 : dtype);
        else
            bytes += (uint64_t)shape.outputs * DIVIDE_UP(shape.inputs, QUANTIZE_GROUP) *
                     quantize_group_bytes(shape.format);
    }
    return bytes;
}

struct tensor_name {
    char text[160];
};

static struct tensor_name name_of(struct entry entry, int part)
{
    struct tensor_name name;
    if (entry.layer < 0)
        snprintf(name.text, sizeof name.text, "%s", entry.parameter->tensors[part].name);
    else
        snprintf(name.text, sizeof name.text, "%s%d.%s", family->layer_prefix, entry.layer,
                 entry.parameter->tensors[part].name);
    return name;
}

static const struct tensor *find_tensor(const struct checkpoint *checkpoint,
                                        const struct model_config *config, struct entry entry, int part)
{
    const struct tensor *tensor = checkpoint_find(checkpoint, name_of(entry, part).text);
    /* Of two tied tensors, either may be the one that was saved. */
    if (!tensor && config->tied_embeddings && entry.parameter == &family->embedding)
        return checkpoint_find(checkpoint, family->head.tensors[0].name);
    return tensor;
}

static void write_shape(struct buffer *out, const int64_t *shape, int32_t rank)
{
    buffer_append_byte(out, '[');
    for (int32_t i = 0; i < rank; i++)
        buffer_printf(out, "%s%" PRId64, i ? ", " : "", shape[i]);
    buffer_append_byte(out, ']');
}

static bool check_tensor(const struct tensor *tensor, const struct model_config *config,
                         const struct parameter *parameter, int part, struct error *error)
{
    struct partition whole = partition_whole(config);
    const int64_t matrix[] = {slice(config, &whole, parameter->tensors[part].rows).count,
                              slice(config, &whole, parameter->columns).count};
    int32_t rank = is_vector(parameter) ? 1 : 2;
    const int64_t *wanted = matrix + 2 - rank;
    if (tensor->rank != rank || memcmp(tensor->shape, wanted, rank * sizeof *wanted) != 0) {
        struct buffer text = {0};
        write_shape(&text, tensor->shape, tensor->rank);
        buffer_append_string(&text, ", but config.json implies ");
        write_shape(&text, wanted, rank);
        error_format(error, "tensor %s has shape %s; the weights and the config do not match", tensor->name,
                     text.data);
        buffer_free(&text);
        return false;
    }
    if (tensor->dtype == DTYPE_AUTO)
        return FAIL(error, "tensor %s has dtype %s; supported: BF16, F16, F32", tensor->name,
                    tensor->stored_type);
    return true;
}

static bool is_ignored(const char *name)
{
    size_t length = strlen(name);
    size_t suffix = strlen(family->ignored_suffix);
    return strcmp(name, family->head.tensors[0].name) == 0 ||
           (length >= suffix && strcmp(name + length - suffix, family->ignored_suffix) == 0);
}

bool load_check(const struct checkpoint *checkpoint, const struct model_config *config, enum dtype *dtype,
                struct error *error)
{
    bool *used = memory_new(checkpoint->tensors.count, sizeof *used);
    bool ok = true;
    *dtype = DTYPE_AUTO;
    for (size_t i = 0; ok && i < entry_count(config); i++) {
        struct entry entry = entry_at(config, i);
        for (int part = 0; ok && part < tensor_count(entry.parameter); part++) {
            const struct tensor *tensor = find_tensor(checkpoint, config, entry, part);
            ok = tensor ? check_tensor(tensor, config, entry.parameter, part, error)
                        : FAIL(error,
                               "tensor %s is missing from the checkpoint; the weights and config.json do not "
                               "match",
                               name_of(entry, part).text);
            if (ok)
                used[tensor - checkpoint->tensors.items] = true;
            if (ok && !is_vector(entry.parameter))
                *dtype = *dtype == DTYPE_AUTO || *dtype == tensor->dtype ? tensor->dtype : DTYPE_FLOAT32;
        }
    }
    for (size_t i = 0; ok && i < checkpoint->tensors.count; i++)
        if (!used[i] && !is_ignored(checkpoint->tensors.items[i].name))
            ok = FAIL(error, "tensor %s is unexpected: config.json describes no place for it",
                      checkpoint->tensors.items[i].name);
    free(used);
    return ok;
}

struct loader {
    struct decoder *model;
    const struct checkpoint *checkpoint; /* NULL for dummy weights */
    enum dtype dummy_dtype;
    char *dummy_values;
    char *staging;
    struct error *error;
};

static void make_dummy_values(struct loader *loader, size_t widest)
{
    /* Uniform, with the variance that keeps a product's outputs the size of its inputs. */
    float bound = sqrtf(3.0F / (float)loader->model->config.hidden_size);
    loader->dummy_values = memory_new(DUMMY_STARTS + widest, dtype_size(loader->dummy_dtype));
    for (size_t i = 0; i < DUMMY_STARTS + widest; i++)
        dtype_store(loader->dummy_values, loader->dummy_dtype, i,
                    ((float)(random_at(0, i) >> 40) * 0x1p-23F - 1) * bound);
}

/* Fills `staging`, and gives the type of what is in it. */
static bool fetch(struct loader *loader, size_t index, int part, struct range rows, struct range columns,
                  enum dtype *dtype)
{
    const struct model_config *config = &loader->model->config;
    struct entry entry = entry_at(config, index);
    if (loader->checkpoint) {
        const struct tensor *tensor = find_tensor(loader->checkpoint, config, entry, part);
        *dtype = tensor->dtype;
        return checkpoint_read(loader->checkpoint, tensor, rows, columns, loader->staging, loader->error);
    }
    *dtype = loader->dummy_dtype;
    size_t size = dtype_size(*dtype);
    for (int32_t row = 0; row < rows.count; row++) {
        size_t start = random_at(index * MAX_FUSED_TENSORS + part, (uint64_t)rows.first + row) % DUMMY_STARTS;
        memcpy(loader->staging + row * size * columns.count,
               loader->dummy_values + (start + columns.first) * size, columns.count * size);
    }
    for (int32_t i = 0; is_vector(entry.parameter) && i < columns.count; i++)
        dtype_store(loader->staging, *dtype, (size_t)i, 1);
    return true;
}

static bool out_of_memory(const struct loader *loader, size_t index)
{
    const struct decoder *model = loader->model;
    return FAIL(loader->error, "too little memory on %s at tensor %s; this shard's weights need %s",
                model->backend->device, name_of(entry_at(&model->config, index), 0).text,
                size_text(load_weight_bytes(&model->config, &model->partition, model->backend->weight_dtype,
                                            model->format))
                    .text);
}

static bool load_vector(struct loader *loader, size_t index, struct range columns, float **vector)
{
    struct backend *backend = loader->model->backend;
    enum dtype dtype;
    *vector = backend->ops->allocate(backend, columns.count * sizeof(float));
    if (!*vector)
        return out_of_memory(loader, index);
    if (!fetch(loader, index, 0, (struct range){0, 1}, columns, &dtype))
        return false;
    float *values = memory_new((size_t)columns.count, sizeof *values);
    dtype_convert(values, DTYPE_FLOAT32, loader->staging, dtype, (size_t)columns.count);
    backend->ops->upload(backend, *vector, values, columns.count * sizeof(float));
    free(values);
    return true;
}

static bool load_matrix(struct loader *loader, size_t index, struct range columns, struct weight **weight)
{
    const struct decoder *model = loader->model;
    struct backend *backend = model->backend;
    const struct parameter *parameter = entry_at(&model->config, index).parameter;
    struct weight_shape shape = shape_of(&model->config, &model->partition, parameter, model->format);
    if (model->exact_sums && parameter->columns != AXIS_HIDDEN)
        shape.exact_block = parameter->columns == AXIS_QUERIES ? model->config.head_size : PARTITION_BLOCK;
    *weight = backend->ops->weight_create(backend, shape);
    if (!*weight)
        return out_of_memory(loader, index);
    if (columns.count == 0)
        return true;

    int32_t at_once = (int32_t)MAX(STAGING_BYTES / (columns.count * sizeof(float)), (size_t)1);
    int32_t written = 0;
    for (int part = 0; part < tensor_count(parameter); part++) {
        struct range rows = slice(&model->config, &model->partition, parameter->tensors[part].rows);
        for (int32_t done = 0; done < rows.count; done += at_once) {
            struct range some = {rows.first + done, MIN(at_once, rows.count - done)};
            enum dtype dtype;
            if (!fetch(loader, index, part, some, columns, &dtype))
                return false;
            backend->ops->weight_write(backend, *weight, (struct range){written, some.count}, loader->staging,
                                       dtype);
            written += some.count;
            activity_note();
        }
    }
    return true;
}

bool load_weights(struct decoder *model, const struct checkpoint *checkpoint, enum dtype dummy_dtype,
                  struct error *error)
{
    const struct model_config *config = &model->config;
    struct decoder_weights *weights = &model->weights;
    size_t widest =
        (size_t)MAX(config->hidden_size, MAX(config->mlp_size, config->query_heads * config->head_size));
    struct loader loader = {
        model, checkpoint, dummy_dtype, NULL, memory_new(MAX(STAGING_BYTES, widest * sizeof(float)), 1),
        error};
    if (!checkpoint)
        make_dummy_values(&loader, widest);
    weights->layers = memory_new((size_t)config->layers, sizeof *weights->layers);

    bool ok = true;
    for (size_t index = 0; ok && index < entry_count(config); index++) {
        struct entry entry = entry_at(config, index);
        if (!is_held(config, &model->partition, entry))
            continue;
        void *field = (entry.layer < 0 ? (char *)weights : (char *)&weights->layers[entry.layer]) +
                      entry.parameter->field;
        struct range columns = slice(config, &model->partition, entry.parameter->columns);
        ok = is_vector(entry.parameter) ? load_vector(&loader, index, columns, field)
                                        : load_matrix(&loader, index, columns, field);
        activity_set_share_done((double)(index + 1) / (double)entry_count(config));
    }
    if (config->tied_embeddings)
        weights->head = weights->embedding;
    free(loader.dummy_values);
    free(loader.staging);
    return ok;
}
