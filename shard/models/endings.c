#include "shard/models/endings.h"

#include "shard/models/drafter.h"

static void adjust_logits(const struct model *model, int32_t rows, int32_t width, float *logits)
{
    struct backend *backend = model->backend;
    struct logit_spec spec = model->slice->config->logits;
    if (spec.scale > 0)
        backend->ops->pointwise(backend, rows, width, logits, DTYPE_FLOAT32,
                                (struct pointwise){.function = POINTWISE_SCALE, .amount = spec.scale});
    if (spec.cap > 0)
        backend->ops->pointwise(backend, rows, width, logits, DTYPE_FLOAT32,
                                (struct pointwise){.function = POINTWISE_CAP, .amount = spec.cap});
}

static void sample(const struct model *model, const struct batch *batch)
{
    struct backend *backend = model->backend;
    const struct model_slice *slice = model->slice;
    void *drawn = model->buffers[slice->ending.drawn];
    float *logits = model->buffers[slice->ending.logits];
    if (batch->draw_count > 0 || model->drafter)
        stack_finish(&model->stack, batch);
    if (model->drafter)
        drafter_keep_features(model->drafter, batch);
    if (batch->draw_count == 0)
        return;

    backend->ops->select_draw_rows(backend, batch, slice->config->stack.hidden_size, model->stack.normalized,
                                   drawn);
    block_multiply(backend, batch->draw_count, drawn, &model->tensors[slice->ending.output_head],
                   batch->draw_adapters, logits, DTYPE_FLOAT32);
    adjust_logits(model, batch->draw_count, slice->partition.vocabulary.count, logits);
    backend->ops->sample(backend, batch, logits);
}

void ending_sample_deferred(const struct model *model, const struct batch *batch)
{
    model->backend->ops->sample(model->backend, batch, model->buffers[model->slice->ending.logits]);
}

/* The type of the input to the head's layer `index`. The last layer's output is float32. */
static enum dtype dtype_before(const struct model *model, int32_t index)
{
    return index == model->slice->ending.spec.layer_count ? DTYPE_FLOAT32 : model->backend->activation_dtype;
}

static void run_head_layer(const struct model *model, int32_t index, const struct batch *batch)
{
    static const enum activation activations[] = {[DENSE_TANH] = ACTIVATION_TANH,
                                                  [DENSE_RELU] = ACTIVATION_RELU,
                                                  [DENSE_GELU] = ACTIVATION_GELU,
                                                  [DENSE_SIGMOID] = ACTIVATION_SIGMOID};
    struct backend *backend = model->backend;
    const struct ending_slice *ending = &model->slice->ending;
    const struct head_layer_slice *layer = &ending->layers[index];
    const struct dense_config *shape = &ending->spec.layers[index].shape;
    const struct device_tensor *matrix = &model->tensors[layer->weight];
    enum dtype dtype = dtype_before(model, index + 1);
    int32_t rows = batch->vector_count;
    const void *in = model->buffers[ending->values[index % 2]];
    void *out = model->buffers[ending->values[1 - index % 2]];

    block_multiply(backend, rows, in, matrix, matrix->site.slots ? batch->draw_adapters : NULL, out, dtype);
    backend->ops->pointwise(backend, rows, shape->outputs, out, dtype,
                            (struct pointwise){.bias = model->tensors[layer->bias].values,
                                               .function = shape->activation == DENSE_IDENTITY
                                                               ? POINTWISE_KEEP
                                                               : POINTWISE_ACTIVATE,
                                               .activation = activations[shape->activation]});
    if (layer->shortcut) {
        void *shortcut = model->buffers[ending->values[2]];
        backend->ops->linear(backend, rows, in, model->tensors[layer->shortcut].weight, shortcut, dtype);
        backend->ops->add_rows(backend, rows, shape->outputs, out, shortcut, dtype, NULL);
    }
}

/* The final hidden states are whole on every shard, so the stage's first shard does the rest alone. */
static void pool(const struct model *model, const struct batch *batch)
{
    struct backend *backend = model->backend;
    const struct ending_slice *ending = &model->slice->ending;
    const struct ending *spec = &ending->spec;
    int32_t hidden = model->slice->config->stack.hidden_size;
    if (batch->pool_count == 0)
        return;
    stack_finish(&model->stack, batch);
    if (!model->slice->partition.leads_stage)
        return;

    for (int32_t i = 0; i < spec->pooling_count; i++)
        backend->ops->pool(backend, batch, spec->poolings[i], hidden, model->stack.normalized,
                           model->buffers[ending->totals[i]],
                           (struct pooled_columns){model->buffers[ending->values[0]], dtype_before(model, 0),
                                                   spec->pooling_count * hidden, i * hidden});
    if (batch->vector_count == 0)
        return;
    for (int32_t index = 0; index < spec->layer_count; index++)
        run_head_layer(model, index, batch);
    float *vectors = model->buffers[ending->values[spec->layer_count % 2]];
    if (spec->reads_output_head)
        adjust_logits(model, batch->vector_count, spec->vector_width, vectors);
    backend->ops->return_vectors(backend, batch, vectors);
}

void ending_forward(const struct model *model, const struct batch *batch)
{
    if (model->slice->ending.spec.kind == ENDING_SAMPLE)
        sample(model, batch);
    else
        pool(model, batch);
}
