#include "shard/load/head_load.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "shard/load/locate.h"

struct head_loader {
    struct decoder *model;
    const struct checkpoint *checkpoint; /* the one with the layer in hand; NULL for dummy weights */
    float *row;                          /* [the head's widest] */
    struct identity *identity;
    int32_t layer; /* the one in hand; Dense modules all give their tensors the same names */
    struct error *error;
};

static struct tensor_name name_of(const char *module, const char *suffix)
{
    struct tensor_name name;
    snprintf(name.text, sizeof name.text, "%s.%s", module, suffix);
    return name;
}

static const struct tensor *find(const struct head_loader *loader, struct tensor_name name,
                                 const int64_t *shape, int32_t rank)
{
    const struct tensor *tensor = checkpoint_find(loader->checkpoint, name.text);
    if (!tensor)
        error_format(loader->error,
                     "tensor %s is missing from the checkpoint, so it has no head for this task", name.text);
    return tensor && locate_check_tensor(tensor, shape, rank, "its config implies", loader->error) ? tensor
                                                                                                   : NULL;
}

/* Reads one row of a matrix, or a whole vector, into `loader->row`. */
static bool read_row(const struct head_loader *loader, const struct tensor *tensor, int32_t row)
{
    int32_t width = (int32_t)tensor->shape[tensor->rank - 1];
    struct range rows = {row, 1};
    if (!checkpoint_read(loader->checkpoint, tensor, rows, (struct range){0, width}, loader->row,
                         loader->error))
        return false;
    identity_add_head(loader->identity, random_at(fingerprint_key(tensor), (uint64_t)loader->layer),
                      (struct byte_block){loader->row, 0, rows, 0, width * dtype_size(tensor->dtype)});
    return true;
}

static bool out_of_memory(const struct head_loader *loader)
{
    return FAIL(loader->error, "too little memory on %s for the model's head",
                loader->model->backend->device);
}

/* With no tensor, the weight is the identity, as far as it is square. `picked` is NULL, or the tensor's row
 * for each output. */
static bool make_weight(const struct head_loader *loader, struct dense_config shape,
                        const struct tensor *tensor, const int32_t *picked, struct weight **weight)
{
    struct backend *backend = loader->model->backend;
    *weight = backend->ops->weight_create(
        backend, (struct weight_shape){.outputs = shape.outputs, .inputs = shape.inputs});
    if (!*weight)
        return out_of_memory(loader);
    for (int32_t output = 0; output < shape.outputs; output++) {
        for (int32_t input = 0; !tensor && input < shape.inputs; input++)
            loader->row[input] = (float)(input == output);
        if (tensor && !read_row(loader, tensor, picked ? picked[output] : output))
            return false;
        backend->ops->weight_write(backend, *weight, (struct range){output, 1}, loader->row,
                                   tensor ? tensor->dtype : DTYPE_FLOAT32);
    }
    return true;
}

static bool load_matrix(const struct head_loader *loader, struct dense_config shape, const char *module,
                        struct weight **weight)
{
    const struct tensor *tensor =
        find(loader, name_of(module, "weight"), (int64_t[]){shape.outputs, shape.inputs}, 2);
    return tensor && make_weight(loader, shape, tensor, NULL, weight);
}

static bool load_bias(const struct head_loader *loader, struct head_layer *layer)
{
    struct backend *backend = loader->model->backend;
    size_t count = (size_t)layer->shape.outputs;
    const struct tensor *tensor =
        find(loader, name_of(layer->module, "bias"), &(int64_t){layer->shape.outputs}, 1);
    if (!tensor || !read_row(loader, tensor, 0))
        return false;
    layer->bias = backend->ops->allocate(backend, count * sizeof(float));
    if (!layer->bias)
        return out_of_memory(loader);
    float *values = memory_new(count, sizeof *values);
    dtype_convert(values, DTYPE_FLOAT32, loader->row, tensor->dtype, count);
    backend->ops->upload(backend, layer->bias, values, count * sizeof *values);
    free(values);
    return true;
}

static bool load_compared_rows(const struct head_loader *loader, struct head_layer *layer)
{
    const struct model_config *config = &loader->model->config;
    const int32_t *tokens = config->task.compared_tokens;
    if (config->encoder)
        return FAIL(loader->error, "an encoder has no output head to compare tokens with");
    CHECK(MIN(tokens[0], tokens[1]) >= 0 && MAX(tokens[0], tokens[1]) < config->vocabulary_size);
    struct locator locator = locator_create(loader->checkpoint, config);
    const struct tensor *tensor = find(loader, locate_output_head(&locator),
                                       (int64_t[]){config->vocabulary_size, config->hidden_size}, 2);
    return tensor && make_weight(loader, layer->shape, tensor, tokens, &layer->weight);
}

/* A sentence-transformers module, in a folder of its own. */
static bool load_dense(struct head_loader loader, const char *model_folder, struct head_layer *layer)
{
    struct dense_config shape = layer->shape;
    struct buffer folder = {0};
    buffer_printf(&folder, "%s/%s", model_folder, shape.folder);
    struct checkpoint own;
    loader.checkpoint = &own;
    bool ok = checkpoint_open(&own, folder.data, loader.error) &&
              load_matrix(&loader, shape, layer->module, &layer->weight) &&
              (!shape.bias || load_bias(&loader, layer));
    if (ok && shape.residual)
        ok = shape.inputs == shape.outputs ? make_weight(&loader, shape, NULL, NULL, &layer->shortcut)
                                           : load_matrix(&loader, shape, "residual", &layer->shortcut);
    if (!ok)
        error_prefix(loader.error, "the Dense module %s", shape.folder);
    checkpoint_close(&own);
    buffer_free(&folder);
    return ok;
}

static bool lacks_layer(const struct head_loader *loader, const struct head_layer *layer)
{
    const int64_t shape[] = {layer->shape.outputs, layer->shape.inputs};
    return !loader->checkpoint || !find(loader, name_of(layer->module, "weight"), shape, 2);
}

static bool load_layer(const struct head_loader *loader, const char *folder, struct head_layer *layer)
{
    layer->is_placeholder = loader->model->config.task.head_from_adapters && lacks_layer(loader, layer);
    if (!loader->checkpoint || layer->is_placeholder)
        return make_weight(loader, layer->shape, NULL, NULL, &layer->weight);
    if (!layer->module)
        return load_compared_rows(loader, layer);
    if (loader->model->config.task.kind == TASK_EMBED)
        return load_dense(*loader, folder, layer);
    return load_matrix(loader, layer->shape, layer->module, &layer->weight) &&
           (!checkpoint_find(loader->checkpoint, name_of(layer->module, "bias").text) ||
            load_bias(loader, layer));
}

bool head_load(struct decoder *model, const struct checkpoint *checkpoint, const char *folder,
               struct identity *identity, struct error *error)
{
    struct head *head = &model->head;
    struct head_loader loader = {model,    checkpoint, memory_new((size_t)head->widest, sizeof(float)),
                                 identity, 0,          error};
    bool ok = true;
    for (; ok && loader.layer < head->layer_count; loader.layer++)
        ok = load_layer(&loader, folder, &head->layers[loader.layer]);
    model->weight_bytes += head_weight_bytes(head, model->backend->weight_dtype);
    free(loader.row);
    return ok;
}

static bool hash_classifier_layer(const struct head_loader *loader, const struct head_layer *layer)
{
    const struct tensor *weight = checkpoint_find(loader->checkpoint, name_of(layer->module, "weight").text);
    for (int32_t row = 0; row < layer->shape.outputs; row++)
        if (!read_row(loader, weight, row))
            return false;
    return !layer->bias ||
           read_row(loader, checkpoint_find(loader->checkpoint, name_of(layer->module, "bias").text), 0);
}

bool head_has_classifier(const struct decoder *model)
{
    return model->head.layer_count > 0 && model->head.layers[0].module &&
           model->config.task.kind != TASK_EMBED;
}

bool head_hash_classifier(const struct decoder *model, const struct checkpoint *checkpoint,
                          struct identity *identity, struct error *error)
{
    const struct head *head = &model->head;
    struct head_loader loader = {NULL,     checkpoint, memory_new((size_t)head->widest, sizeof(float)),
                                 identity, 0,          error};
    bool ok = true;
    for (; ok && loader.layer < head->layer_count; loader.layer++)
        ok = head->layers[loader.layer].is_placeholder ||
             hash_classifier_layer(&loader, &head->layers[loader.layer]);
    free(loader.row);
    return ok;
}
