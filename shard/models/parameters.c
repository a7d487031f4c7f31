#include "shard/models/parameters.h"

struct lister {
    const struct model_config *config;
    parameter_list list;
    int32_t layer;
    int32_t expert;
};

static void add(struct lister *lister, void *field, struct parameter parameter)
{
    parameter.field = field;
    parameter.layer = lister->layer;
    parameter.expert = lister->expert;
    ARRAY_PUSH(&lister->list, parameter);
}

#define ADD(lister, field, what, inputs, ...) \
    add(lister, (void *)(field),              \
        (struct parameter){.kind = (what), .columns = (inputs), .parts = {__VA_ARGS__}})

static void add_norm(struct lister *lister, struct norm *norm, enum module module)
{
    norm->epsilon = (float)lister->config->norm_epsilon;
    norm->width = lister->config->hidden_size;
    norm->replaces_residual = lister->config->post_norms;
    ADD(lister, &norm->scale, PARAMETER_NORM_SCALE, AXIS_NONE, {module, AXIS_HIDDEN});
    if (lister->config->layer_norms)
        ADD(lister, &norm->bias, PARAMETER_BIAS, AXIS_NONE, {module, AXIS_HIDDEN});
}

/* The norm of an MLP's output needs the sum over shards, so it goes with the norm that follows the layer,
 * even in another stage. With `post_norms` it is that norm. */
static void add_norm_after_layer(struct lister *lister, struct norm *norm, int32_t layer)
{
    lister->layer = MAX(layer, 0);
    if (lister->config->post_norms)
        add_norm(lister, norm, layer >= 0 ? MODULE_MLP_OUTPUT_NORM : MODULE_EMBEDDING_NORM);
    if (lister->config->output_norms && layer >= 0)
        ADD(lister, &norm->sum_scale, PARAMETER_NORM_SCALE, AXIS_NONE, {MODULE_MLP_OUTPUT_NORM, AXIS_HIDDEN});
}

static void add_attention(struct lister *lister, struct decoder_layer *layer)
{
    const struct model_config *config = lister->config;
    ADD(lister, &layer->qkv, PARAMETER_MATRIX, AXIS_HIDDEN, {MODULE_QUERY, AXIS_QUERIES},
        {MODULE_KEY, AXIS_KV}, {MODULE_VALUE, AXIS_KV});
    if (config->qkv_bias)
        ADD(lister, &layer->qkv_bias, PARAMETER_BIAS, AXIS_NONE, {MODULE_QUERY, AXIS_QUERIES},
            {MODULE_KEY, AXIS_KV}, {MODULE_VALUE, AXIS_KV});
    if (config->head_norms) {
        layer->head_norms.epsilon = (float)config->norm_epsilon;
        ADD(lister, &layer->head_norms.query_scale, PARAMETER_NORM_SCALE, AXIS_NONE,
            {MODULE_QUERY_NORM, AXIS_HEAD});
        ADD(lister, &layer->head_norms.key_scale, PARAMETER_NORM_SCALE, AXIS_NONE,
            {MODULE_KEY_NORM, AXIS_HEAD});
    }
    ADD(lister, &layer->attention_output, PARAMETER_MATRIX, AXIS_QUERIES,
        {MODULE_ATTENTION_OUTPUT, AXIS_HIDDEN});
    if (config->attention_output_bias)
        ADD(lister, &layer->attention_output_bias, PARAMETER_BIAS, AXIS_NONE,
            {MODULE_ATTENTION_OUTPUT, AXIS_HIDDEN});
    if (config->output_norms)
        ADD(lister, &layer->mlp_norm.sum_scale, PARAMETER_NORM_SCALE, AXIS_NONE,
            {MODULE_ATTENTION_OUTPUT_NORM, AXIS_HIDDEN});
}

static void add_experts(struct lister *lister, struct decoder_layer *layer)
{
    ADD(lister, &layer->router, PARAMETER_FLOAT_MATRIX, AXIS_HIDDEN, {MODULE_ROUTER, AXIS_EXPERTS});
    for (lister->expert = 0; lister->expert < lister->config->experts; lister->expert++) {
        struct expert *expert = &layer->experts[lister->expert];
        ADD(lister, &expert->gate_up, PARAMETER_MATRIX, AXIS_HIDDEN, {MODULE_EXPERT_GATE, AXIS_MLP},
            {MODULE_EXPERT_UP, AXIS_MLP});
        ADD(lister, &expert->down, PARAMETER_MATRIX, AXIS_MLP, {MODULE_EXPERT_DOWN, AXIS_HIDDEN});
    }
    lister->expert = 0;
}

static void add_mlp(struct lister *lister, struct decoder_layer *layer)
{
    if (lister->config->plain_mlp) {
        ADD(lister, &layer->up, PARAMETER_MATRIX, AXIS_HIDDEN, {MODULE_UP, AXIS_MLP});
        ADD(lister, &layer->up_bias, PARAMETER_BIAS, AXIS_NONE, {MODULE_UP, AXIS_MLP});
        ADD(lister, &layer->down_bias, PARAMETER_BIAS, AXIS_NONE, {MODULE_DOWN, AXIS_HIDDEN});
    } else {
        ADD(lister, &layer->up, PARAMETER_MATRIX, AXIS_HIDDEN, {MODULE_GATE, AXIS_MLP},
            {MODULE_UP, AXIS_MLP});
    }
    ADD(lister, &layer->down, PARAMETER_MATRIX, AXIS_MLP, {MODULE_DOWN, AXIS_HIDDEN});
}

static void add_layer(struct lister *lister, struct decoder_layer *layer, int32_t index)
{
    add_norm_after_layer(lister, &layer->attention_norm, index - 1);
    lister->layer = index;
    if (!lister->config->post_norms)
        add_norm(lister, &layer->attention_norm, MODULE_ATTENTION_NORM);
    add_attention(lister, layer);
    add_norm(lister, &layer->mlp_norm,
             lister->config->post_norms ? MODULE_ATTENTION_OUTPUT_NORM : MODULE_MLP_NORM);
    (lister->config->experts ? add_experts : add_mlp)(lister, layer);
}

/* The connector is small, and only the shard that has the store needs what it gives. */
static void add_tower_ends(struct lister *lister, const struct partition *partition,
                           struct decoder_weights *weights)
{
    ADD(lister, &weights->embedding, PARAMETER_SENSITIVE_MATRIX, AXIS_VOCABULARY,
        {MODULE_EMBEDDING, AXIS_HIDDEN});
    ADD(lister, &weights->embedding_bias, PARAMETER_BIAS, AXIS_NONE, {MODULE_EMBEDDING, AXIS_HIDDEN});
    if (partition->heads.queries.first == 0)
        ADD(lister, &weights->head, PARAMETER_SENSITIVE_MATRIX, AXIS_CONNECTOR_INPUTS,
            {MODULE_HEAD, AXIS_CONNECTOR_OUTPUTS});
}

/* One block: the layers, and then their experts. */
static struct decoder_layer *create_layers(const struct model_config *config)
{
    struct decoder_layer *layers =
        memory_new((size_t)config->layers, sizeof *layers + config->experts * sizeof(struct expert));
    for (int32_t index = 0; index < config->layers; index++)
        layers[index].experts = (struct expert *)(layers + config->layers) + (size_t)index * config->experts;
    return layers;
}

parameter_list parameters_of(const struct model_config *config, const struct partition *partition,
                             struct decoder_weights *weights)
{
    struct lister lister = {.config = config};
    *weights = (struct decoder_weights){.layers = create_layers(config)};
    struct range layers = partition->layers;
    for (int32_t index = layers.first; index < layers.first + layers.count; index++)
        add_layer(&lister, &weights->layers[index], index);
    if (partition->samples)
        add_norm_after_layer(&lister, &weights->final_norm, config->layers - 1);

    lister.layer = 0;
    bool draws = partition->samples && config->task.kind == TASK_GENERATE && !config->encoder;
    if (partition->samples && !config->post_norms)
        add_norm(&lister, &weights->final_norm, MODULE_FINAL_NORM);
    if (config->is_tower)
        add_tower_ends(&lister, partition, weights);
    else if (partition->embeds || (draws && config->tied_embeddings))
        ADD(&lister, &weights->embedding, PARAMETER_SENSITIVE_MATRIX, AXIS_HIDDEN,
            {MODULE_EMBEDDING, AXIS_VOCABULARY});
    if (partition->embeds && config->learned_positions)
        ADD(&lister, &weights->positions, PARAMETER_TABLE, AXIS_HIDDEN, {MODULE_POSITIONS, AXIS_POSITIONS});
    if (partition->embeds && config->token_types)
        ADD(&lister, &weights->token_types, PARAMETER_TABLE, AXIS_HIDDEN,
            {MODULE_TOKEN_TYPES, AXIS_TOKEN_TYPES});
    if (draws && !config->tied_embeddings)
        ADD(&lister, &weights->head, PARAMETER_SENSITIVE_MATRIX, AXIS_HIDDEN, {MODULE_HEAD, AXIS_VOCABULARY});
    return lister.list;
}

int parameter_part_count(const struct parameter *parameter)
{
    int count = 0;
    while (count < MAX_FUSED_TENSORS && parameter->parts[count].module != MODULE_NONE)
        count++;
    return count;
}

struct range axis_slice(const struct model_config *config, const struct partition *partition, enum axis axis)
{
    const struct head_layout *heads = &partition->heads;
    switch (axis) {
    case AXIS_HIDDEN:
        return (struct range){0, config->hidden_size};
    case AXIS_HEAD:
        return (struct range){0, config->head_size};
    case AXIS_POSITIONS:
        return (struct range){0, config->first_position + config->max_context};
    case AXIS_TOKEN_TYPES:
        return (struct range){0, config->token_types};
    case AXIS_EXPERTS:
        return (struct range){0, config->experts};
    case AXIS_CONNECTOR_INPUTS:
        return (struct range){0, tower_group_size(&config->tower)};
    case AXIS_CONNECTOR_OUTPUTS:
        return (struct range){0, config->tower.output_size};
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
