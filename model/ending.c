#include "model/ending.h"

#include "model/families/family.h"
#include "model/lister.h"

static void add_layer(struct ending *ending, enum head_layer_source source, const char *module,
                      struct dense_config shape)
{
    ending->layers[ending->layer_count++] = (struct head_layer_spec){source, module, shape};
}

static void add_classifier(struct ending *ending, const struct model_config *config, bool per_token)
{
    static const struct classifier_names usual = {.sequences = "score", .tokens = "score"};
    static const struct classifier_names two_layers = {"score.0", DENSE_RELU, "score.2", "score.2"};
    const struct classifier_names *names = &family_of(config)->classifiers;
    names = config->two_layer_score ? &two_layers : names->sequences ? names : &usual;
    int32_t hidden = config->stack.hidden_size;
    if (names->hidden && (!per_token || config->two_layer_score))
        add_layer(
            ending, HEAD_CLASSIFIER, names->hidden,
            (struct dense_config){.inputs = hidden, .outputs = hidden, .activation = names->activation});
    add_layer(ending, HEAD_CLASSIFIER, per_token ? names->tokens : names->sequences,
              (struct dense_config){.inputs = hidden, .outputs = config->task.outputs});
}

struct ending ending_of(const struct model_config *config)
{
    static const char *const no_heads[] = {NULL};
    static const char *const classifiers[] = {"score.*", "classifier.*", "pre_classifier.*", NULL};
    const struct task_config *task = &config->task;
    struct ending ending = {.kind = ENDING_POOL,
                            .other_heads = classifiers,
                            .vector_width = task->outputs,
                            .vector_per_token = task_takes_positions(task)};
    switch (task->kind) {
    case TASK_GENERATE:
        return (struct ending){.kind = ENDING_SAMPLE,
                               .reads_output_head = true,
                               .logit_count = config->vocabulary_size,
                               .other_heads = no_heads};
    case TASK_EMBED:
        for (int32_t i = 0; i < task->dense_count; i++)
            add_layer(&ending, HEAD_DENSE_MODULE, "linear", task->dense[i]);
        break;
    case TASK_CLASSIFY:
    case TASK_CLASSIFY_TOKENS:
        add_classifier(&ending, config, ending.vector_per_token);
        break;
    case TASK_COMPARE_TOKENS:
        ending.reads_output_head = true;
        add_layer(&ending, HEAD_COMPARED_ROWS, NAME_OUTPUT_HEAD,
                  (struct dense_config){.inputs = config->stack.hidden_size, .outputs = task->outputs});
        break;
    }
    ending.pooling_count = task_poolings(task, config->encoder, ending.poolings);
    return ending;
}

static void list_sampling(struct lister *lister)
{
    struct model_slice *slice = lister->slice;
    struct tensor_spec head = vocabulary_matrix(slice, NAME_OUTPUT_HEAD);
    head.scope = SCOPE_OUTPUT_HEAD;
    head.source = slice->config->embedding.tied ? SOURCE_EMBEDDING : SOURCE_CHECKPOINT;
    slice->ending.output_head = list_tensor(lister, head);
    slice->ending.drawn = list_buffer(lister, ROW_PER_DRAW, slice->config->stack.hidden_size, DTYPE_AUTO);
    slice->ending.logits =
        list_buffer(lister, ROW_PER_DRAW, slice->partition.vocabulary.count, DTYPE_FLOAT32);
}

static struct tensor_spec pick_compared_rows(const struct model_config *config, struct tensor_spec weight)
{
    weight.scope = SCOPE_OUTPUT_HEAD;
    weight.source = SOURCE_PICKED_ROWS;
    for (size_t i = 0; i < COUNT_OF(config->task.compared_tokens); i++) {
        int32_t token = config->task.compared_tokens[i];
        CHECK(token >= 0 && token < config->vocabulary_size);
        weight.parts[i] = (struct tensor_part){NAME_OUTPUT_HEAD,
                                               .rows = {config->vocabulary_size, {token, 1}, SPLIT_NONE, 1}};
    }
    return weight;
}

/* A head's layers are small, so they are neither split nor quantized. */
static struct head_layer_slice list_head_layer(struct lister *lister, const struct head_layer_spec *layer)
{
    const struct model_config *config = lister->slice->config;
    const struct dense_config *shape = &layer->shape;
    bool classifies = layer->source == HEAD_CLASSIFIER;
    struct tensor_spec weight = {.parts = {{layer->module, axis_whole(shape->outputs)}},
                                 .columns = axis_whole(shape->inputs),
                                 .scope = SCOPE_ROOT,
                                 .folder = layer->source == HEAD_DENSE_MODULE ? shape->folder : NULL,
                                 .precision = PRECISION_FLOAT,
                                 .on_one_shard = true};
    struct tensor_spec bias = weight;
    bias.kind = TENSOR_BIAS;
    bias.source = classifies ? SOURCE_IF_SAVED : SOURCE_CHECKPOINT;
    struct tensor_spec shortcut = weight;
    shortcut.parts[0].module = "residual";
    shortcut.source = shape->inputs == shape->outputs ? SOURCE_IDENTITY : SOURCE_CHECKPOINT;
    weight.takes_adapters = classifies;
    weight.may_be_placeholder = classifies && config->task.head_from_adapters;

    struct head_layer_slice listed = {.weight = list_tensor(lister, layer->source == HEAD_COMPARED_ROWS
                                                                        ? pick_compared_rows(config, weight)
                                                                        : weight)};
    bias.bias_of = listed.weight;
    if (classifies || shape->bias)
        listed.bias = list_tensor(lister, bias);
    if (shape->residual)
        listed.shortcut = list_tensor(lister, shortcut);
    return listed;
}

static void list_pooling(struct lister *lister)
{
    struct ending_slice *ending = &lister->slice->ending;
    const struct ending *spec = &ending->spec;
    int32_t hidden = lister->slice->config->stack.hidden_size;
    int32_t width = spec->pooling_count * hidden;
    int32_t widest = width;
    lister->owner = OWNER_TASK_HEAD;
    for (int32_t i = 0; i < spec->layer_count; i++) {
        CHECK(spec->layers[i].shape.inputs == width);
        width = spec->layers[i].shape.outputs;
        widest = MAX(widest, width);
        ending->layers[i] = list_head_layer(lister, &spec->layers[i]);
    }
    CHECK(width == spec->vector_width);
    for (int32_t i = 0; i < spec->pooling_count; i++)
        ending->totals[i] = list_buffer(lister, ROW_PER_SLOT, hidden, DTYPE_FLOAT32);
    for (size_t i = 0; i < (spec->layer_count ? COUNT_OF(ending->values) : 1); i++)
        ending->values[i] = list_buffer(lister, ROW_PER_VECTOR, widest, DTYPE_FLOAT32);
}

void list_ending(struct lister *lister)
{
    if (lister->slice->ending.spec.kind == ENDING_SAMPLE)
        list_sampling(lister);
    else if (lister->slice->partition.leads_stage)
        list_pooling(lister);
}
