#include "shard/models/head.h"

#include "base/memory.h"
#include "model/families/family.h"
#include "shard/models/blocks.h"

static void add_layer(struct head *head, const char *module, int32_t inputs, int32_t outputs,
                      enum dense_activation activation)
{
    head->layers[head->layer_count++] = (struct head_layer){
        .shape = {.inputs = inputs, .outputs = outputs, .activation = activation}, .module = module};
}

static void add_classifier(struct head *head, const struct model_config *config)
{
    static const struct classifier_names two_layers = {"score.0", DENSE_RELU, "score.2", "score.2"};
    const struct classifier_names *names = &family_of(config)->classifiers;
    names = config->two_layer_score ? &two_layers : names->sequences ? names : &family_llama.classifiers;
    bool per_token = config->task.kind == TASK_CLASSIFY_TOKENS;
    if (names->hidden && (!per_token || config->two_layer_score))
        add_layer(head, names->hidden, config->hidden_size, config->hidden_size, names->activation);
    add_layer(head, per_token ? names->tokens : names->sequences, config->hidden_size, config->task.outputs,
              DENSE_IDENTITY);
}

struct head head_of(const struct model_config *config, const struct partition *partition)
{
    const struct task_config *task = &config->task;
    struct head head = {0};
    if (task->kind == TASK_GENERATE || !partition->samples || partition->heads.queries.first > 0)
        return head;
    head.pooling_count = task_poolings(task, config->encoder, head.poolings);
    if (task->kind == TASK_COMPARE_TOKENS)
        add_layer(&head, NULL, config->hidden_size, task->outputs, DENSE_IDENTITY);
    else if (task->kind != TASK_EMBED)
        add_classifier(&head, config);
    for (int32_t i = 0; task->kind == TASK_EMBED && i < task->dense_count; i++)
        head.layers[head.layer_count++] = (struct head_layer){.shape = task->dense[i], .module = "linear"};

    int32_t width = head.widest = head.pooling_count * config->hidden_size;
    for (int32_t i = 0; i < head.layer_count; i++) {
        CHECK(head.layers[i].shape.inputs == width);
        width = head.layers[i].shape.outputs;
        head.widest = MAX(head.widest, width);
    }
    CHECK(width == task->outputs);
    return head;
}

uint64_t head_weight_bytes(const struct head *head, enum dtype dtype)
{
    uint64_t bytes = 0;
    for (const struct head_layer *layer = head->layers; layer < head->layers + head->layer_count; layer++)
        bytes += (uint64_t)layer->shape.outputs * layer->shape.inputs * dtype_size(dtype) *
                 (1 + layer->shape.residual);
    return bytes;
}

static int32_t most_vectors(const struct model_config *config, int32_t max_rows, int32_t max_slots)
{
    return task_takes_positions(&config->task) ? max_rows : MIN(max_rows, max_slots);
}

void head_describe(const struct model_config *config, const struct partition *partition,
                   struct backend_options *options)
{
    if (config->task.kind == TASK_GENERATE)
        return;
    struct head head = head_of(config, partition);
    options->max_linear_inputs = MAX(options->max_linear_inputs, head.widest);
    options->max_vectors = most_vectors(config, INT32_MAX, options->max_slots);
    options->vector_width = config->task.outputs;
}

bool head_allocate_scratch(struct decoder *model, int32_t max_rows, int32_t max_slots)
{
    struct backend *backend = model->backend;
    struct head *head = &model->head;
    *head = head_of(&model->config, &model->partition);
    if (head->pooling_count == 0)
        return true;
    head->slots = max_slots;
    head->totals = backend->ops->allocate(backend, sizeof(float) * head->pooling_count * max_slots *
                                                       model->config.hidden_size);
    size_t bytes = sizeof(float) * most_vectors(&model->config, max_rows, max_slots) * head->widest;
    bool ok = head->totals;
    for (size_t i = 0; ok && i < (head->layer_count ? COUNT_OF(head->values) : 1); i++) {
        head->values[i] = backend->ops->allocate(backend, bytes);
        ok = head->values[i];
    }
    return ok;
}

/* Of what enters layer `index`. What leaves the last is float32. */
static enum dtype dtype_before(const struct decoder *model, int32_t index)
{
    return index == model->head.layer_count ? DTYPE_FLOAT32 : model->backend->activation_dtype;
}

static void run_layer(const struct decoder *model, int32_t index, const struct batch *batch)
{
    static const enum activation activations[] = {[DENSE_TANH] = ACTIVATION_TANH,
                                                  [DENSE_RELU] = ACTIVATION_RELU,
                                                  [DENSE_GELU] = ACTIVATION_GELU,
                                                  [DENSE_SIGMOID] = ACTIVATION_SIGMOID};
    struct backend *backend = model->backend;
    const struct head *head = &model->head;
    const struct head_layer *layer = &head->layers[index];
    enum dtype dtype = dtype_before(model, index + 1);
    int32_t rows = batch->vector_count;
    const void *in = head->values[index % 2];
    void *out = head->values[1 - index % 2];

    block_multiply(model, rows, in, layer->weight, &layer->site,
                   layer->site.slots ? batch->draw_adapters : NULL, out, dtype);
    backend->ops->pointwise(backend, rows, layer->shape.outputs, out, dtype,
                            (struct pointwise){.bias = layer->bias,
                                               .function = layer->shape.activation == DENSE_IDENTITY
                                                               ? POINTWISE_KEEP
                                                               : POINTWISE_ACTIVATE,
                                               .activation = activations[layer->shape.activation]});
    if (layer->shortcut) {
        backend->ops->linear(backend, rows, in, layer->shortcut, head->values[2], dtype);
        backend->ops->add_rows(backend, rows, layer->shape.outputs, out, head->values[2], dtype, NULL);
    }
}

void head_forward(const struct decoder *model, const struct batch *batch)
{
    struct backend *backend = model->backend;
    const struct head *head = &model->head;
    int32_t hidden = model->config.hidden_size;
    if (batch->pool_count == 0)
        return;
    block_sum_and_normalize(model, &model->weights.final_norm, batch);
    for (int32_t i = 0; i < head->pooling_count; i++)
        backend->ops->pool(backend, batch, head->poolings[i], hidden, model->act.normalized,
                           head->totals + (size_t)i * head->slots * hidden,
                           (struct pooled_columns){head->values[0], dtype_before(model, 0),
                                                   head->pooling_count * hidden, i * hidden});
    if (head->pooling_count == 0 || batch->vector_count == 0)
        return;
    for (int32_t index = 0; index < head->layer_count; index++)
        run_layer(model, index, batch);
    float *vectors = head->values[head->layer_count % 2];
    if (model->config.task.kind == TASK_COMPARE_TOKENS && model->config.logit_cap > 0)
        backend->ops->pointwise(
            backend, batch->vector_count, model->config.task.outputs, vectors, DTYPE_FLOAT32,
            (struct pointwise){.function = POINTWISE_CAP, .amount = (float)model->config.logit_cap});
    backend->ops->return_vectors(backend, batch, vectors);
}
