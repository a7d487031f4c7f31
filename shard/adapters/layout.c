#include "shard/adapters/layout.h"

#include <stdlib.h>

#define ALIGNMENT 64
/* Room for whole embeddings and heads is given unasked if all slots together take no more. */
#define CHEAP_WHOLE_BYTES (256 * MIB)

static bool is_adapted(const struct parameter *parameter)
{
    enum module module = parameter->parts[0].module;
    return parameter->kind == PARAMETER_MATRIX && module > MODULE_LAYERS && module < MODULE_EXPERTS;
}

static void add_target(struct adapter_layout *layout, struct parameter parameter)
{
    parameter.field = NULL;
    ARRAY_PUSH(&layout->targets, (struct adapter_target){.parameter = parameter});
}

static void list_classifier(struct adapter_layout *layout, const struct model_config *config,
                            const struct partition *partition)
{
    struct head head = head_of(config, partition);
    for (int32_t i = 0; i < head.layer_count; i++)
        ARRAY_PUSH(&layout->targets,
                   (struct adapter_target){
                       .parameter = {.parts = {{MODULE_HEAD, AXIS_NONE}}, .columns = AXIS_HIDDEN, .layer = i},
                       .classifier = head.layers[i].module,
                       .classifier_outputs = head.layers[i].shape.outputs});
}

static void list_targets(struct adapter_layout *layout, const struct model_config *config,
                         const struct partition *partition)
{
    if (partition->embeds)
        add_target(layout, (struct parameter){.parts = {{MODULE_EMBEDDING, AXIS_HIDDEN}},
                                              .columns = AXIS_VOCABULARY});
    struct decoder_weights unused;
    parameter_list list = parameters_of(config, partition, &unused);
    for (size_t i = 0; i < list.count; i++)
        if (is_adapted(&list.items[i]))
            add_target(layout, list.items[i]);
    free(list.items);
    free(unused.layers);
    if (partition->samples && config->task.kind == TASK_GENERATE)
        add_target(layout,
                   (struct parameter){.parts = {{MODULE_HEAD, AXIS_VOCABULARY}}, .columns = AXIS_HIDDEN});
    if (config->task.kind == TASK_CLASSIFY || config->task.kind == TASK_CLASSIFY_TOKENS)
        list_classifier(layout, config, partition);
}

struct range adapter_target_outputs(const struct adapter_target *target, int part,
                                    const struct model_config *config, const struct partition *partition)
{
    return target->classifier ? (struct range){0, target->classifier_outputs}
                              : axis_slice(config, partition, target->parameter.parts[part].rows);
}

static size_t take(struct adapter_layout *layout, size_t bytes)
{
    size_t offset = layout->slot_bytes;
    layout->slot_bytes += ROUND_UP(bytes, ALIGNMENT);
    return offset;
}

/* In the order in which a step reads them. */
static void place_matrices(struct adapter_layout *layout, struct adapter_target *target, bool saves)
{
    struct lora_site *site = &target->site;
    size_t size = dtype_size(site->dtype);
    struct lora_part *end = site->parts + site->part_count;
    for (struct lora_part *part = site->parts; part < end; part++)
        part->a = take(layout, size * layout->max_rank * site->inputs);
    for (struct lora_part *part = site->parts; part < end; part++)
        part->b = take(layout, size * layout->max_rank * part->outputs.count);
    for (struct lora_part *part = site->parts; part < end; part++)
        part->factors = take(layout, sizeof(float) * part->outputs.count);
    if (target->classifier)
        site->parts[0].shifts = take(layout, sizeof(float) * target->classifier_outputs);
    if (target->classifier || (saves && target->parameter.parts[0].module < MODULE_LAYERS))
        site->parts[0].whole = take(layout, size * site->inputs * site->parts[0].outputs.count);
}

struct adapter_layout adapter_layout_of(const struct model_config *config, const struct partition *partition,
                                        const struct engine_options *options, enum dtype weight_dtype)
{
    struct adapter_layout layout = {.max_rank = options->max_lora_rank};
    if (options->max_loras == 0)
        return layout;
    list_targets(&layout, config, partition);
    enum dtype dtype = lora_dtype(options->compute.dtype, weight_dtype);
    size_t whole_bytes = 2 * dtype_size(dtype) * config->vocabulary_size * config->hidden_size;
    bool saves = options->lora_saved_modules || whole_bytes <= CHEAP_WHOLE_BYTES / options->max_loras;
    layout.state_bytes = layout.targets.count * LORA_MAX_PARTS * sizeof(struct lora_state);
    take(&layout, layout.state_bytes);

    for (size_t i = 0; i < layout.targets.count; i++) {
        struct adapter_target *target = &layout.targets.items[i];
        const struct parameter *parameter = &target->parameter;
        struct lora_site *site = &target->site;
        *site = (struct lora_site){.dtype = dtype,
                                   .inputs = axis_slice(config, partition, parameter->columns).count,
                                   .block = parameter->columns == AXIS_QUERIES ? config->head_size
                                                                               : PARTITION_BLOCK,
                                   .part_count = parameter_part_count(parameter)};
        for (int32_t part = 0, first = 0; part < site->part_count; first += site->parts[part++].outputs.count)
            site->parts[part] = (struct lora_part){
                .outputs = {first, adapter_target_outputs(target, part, config, partition).count},
                .state = (i * LORA_MAX_PARTS + part) * sizeof(struct lora_state)};
        place_matrices(&layout, target, saves);
    }
    return layout;
}

uint64_t adapter_layout_bytes(const struct model_config *config, const struct partition *partition,
                              const struct engine_options *options, enum dtype weight_dtype)
{
    struct adapter_layout layout = adapter_layout_of(config, partition, options, weight_dtype);
    free(layout.targets.items);
    return (uint64_t)layout.slot_bytes * options->max_loras;
}

static struct lora_site *site_in(struct decoder *model, const struct adapter_target *target)
{
    const struct parameter *parameter = &target->parameter;
    if (target->classifier)
        return &model->head.layers[parameter->layer].site;
    struct decoder_weights *weights = &model->weights;
    struct layer_sites *sites = &weights->layers[parameter->layer].sites;
    switch (parameter->parts[0].module) {
    case MODULE_EMBEDDING:
        return &weights->embedding_site;
    case MODULE_HEAD:
        return &weights->head_site;
    case MODULE_QUERY:
        return &sites->qkv;
    case MODULE_ATTENTION_OUTPUT:
        return &sites->attention_output;
    case MODULE_DOWN:
        return &sites->down;
    default:
        return &sites->up;
    }
}

bool adapter_layout_reserve(struct adapter_layout *layout, int32_t slots, struct decoder *model)
{
    layout->slots = model->backend->ops->allocate(model->backend, layout->slot_bytes * slots);
    for (size_t i = 0; i < layout->targets.count; i++) {
        struct adapter_target *target = &layout->targets.items[i];
        target->site.slots = layout->slots;
        target->site.slot_bytes = layout->slot_bytes;
        *site_in(model, target) = target->site;
    }
    return layout->slots;
}
