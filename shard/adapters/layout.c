#include "shard/adapters/layout.h"

#include <stdlib.h>

#define ALIGNMENT 64
/* Slots get room for a whole embedding and head even without --lora-saved-modules, if that takes at most this
 * much in all slots together. */
#define CHEAP_WHOLE_BYTES (256 * MIB)

static struct adapter_target target_of(const struct tensor_spec *spec)
{
    if (spec->is_embedding)
        return (struct adapter_target){spec, .inputs = spec->parts[0].rows, .outputs = {spec->columns}};
    struct adapter_target target = {spec, .inputs = spec->columns};
    for (int part = 0; part < tensor_part_count(spec); part++)
        target.outputs[part] = spec->parts[part].rows;
    return target;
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
    if (target_is_classifier(target))
        site->parts[0].shifts = take(layout, sizeof(float) * site->parts[0].outputs.count);
    if (target_is_classifier(target) || (saves && target_may_be_saved(target)))
        site->parts[0].whole = take(layout, size * site->inputs * site->parts[0].outputs.count);
}

struct adapter_layout adapter_layout_of(const struct model_slice *slice, const struct engine_options *options,
                                        enum dtype weight_dtype)
{
    struct adapter_layout layout = {.max_rank = options->max_lora_rank};
    if (options->max_loras == 0)
        return layout;
    const struct model_config *config = slice->config;
    FOR_EACH_TENSOR (spec, slice)
        if (spec->takes_adapters)
            ARRAY_PUSH(&layout.targets, target_of(spec));
    enum dtype dtype = lora_dtype(options->compute.dtype, weight_dtype);
    size_t whole_bytes = 2 * dtype_size(dtype) * config->vocabulary_size * config->stack.hidden_size;
    bool saves = options->lora_saved_modules || whole_bytes <= CHEAP_WHOLE_BYTES / options->max_loras;
    layout.state_bytes = layout.targets.count * LORA_MAX_PARTS * sizeof(struct lora_state);
    take(&layout, layout.state_bytes);

    for (size_t i = 0; i < layout.targets.count; i++) {
        struct adapter_target *target = &layout.targets.items[i];
        struct lora_site *site = &target->site;
        *site = (struct lora_site){.dtype = dtype,
                                   .inputs = target->inputs.own.count,
                                   .block = target->inputs.split == SPLIT_HEADS ? target->inputs.unit
                                                                                : PARTITION_BLOCK,
                                   .part_count = tensor_part_count(target->spec)};
        for (int32_t part = 0, first = 0; part < site->part_count; first += site->parts[part++].outputs.count)
            site->parts[part] =
                (struct lora_part){.outputs = {first, target->outputs[part].own.count},
                                   .state = (i * LORA_MAX_PARTS + part) * sizeof(struct lora_state)};
        place_matrices(&layout, target, saves);
    }
    return layout;
}

uint64_t adapter_layout_bytes(const struct model_slice *slice, const struct engine_options *options,
                              enum dtype weight_dtype)
{
    struct adapter_layout layout = adapter_layout_of(slice, options, weight_dtype);
    free(layout.targets.items);
    return (uint64_t)layout.slot_bytes * options->max_loras;
}

bool adapter_layout_reserve(struct adapter_layout *layout, int32_t slots, struct model *model)
{
    layout->slots = model->backend->ops->allocate(model->backend, layout->slot_bytes * slots);
    for (size_t i = 0; i < layout->targets.count; i++) {
        struct adapter_target *target = &layout->targets.items[i];
        target->site.slots = layout->slots;
        target->site.slot_bytes = layout->slot_bytes;
        model->tensors[tensor_id_of(model->slice, target->spec)].site = target->site;
    }
    return layout->slots;
}
