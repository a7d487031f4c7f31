/* Which of a shard's weights take adapters, and where each has its room in a slot. */
#pragma once

#include "comm/link/link.h"
#include "shard/models/model.h"

/* A weight that adapters may change, seen as a matrix product. So an embedding's inputs are the
 * vocabulary. */
struct adapter_target {
    const struct tensor_spec *spec;
    struct tensor_axis inputs;
    struct tensor_axis outputs[TENSOR_MAX_PARTS];
    struct lora_site site;
};

static inline bool target_is_classifier(const struct adapter_target *target)
{
    return target->spec->owner == OWNER_TASK_HEAD;
}

/* Whether an adapter may have saved a whole matrix in its place: the embedding and the heads. */
static inline bool target_may_be_saved(const struct adapter_target *target)
{
    return target->spec->has_token_rows || target_is_classifier(target);
}

struct adapter_layout {
    ARRAY(struct adapter_target) targets; /* the owner frees the items */
    size_t state_bytes;                   /* a slot starts with every `struct lora_state` */
    size_t slot_bytes;
    int32_t max_rank;
    char *slots; /* device memory, once reserved */
};

/* Without --max-loras it is empty. The slice must outlive it. */
struct adapter_layout adapter_layout_of(const struct model_slice *slice, const struct engine_options *options,
                                        enum dtype weight_dtype);

/* The bytes of all slots together. */
uint64_t adapter_layout_bytes(const struct model_slice *slice, const struct engine_options *options,
                              enum dtype weight_dtype);

/* Allocates the slots, and gives each weight its site. False if the device is full. */
bool adapter_layout_reserve(struct adapter_layout *layout, int32_t slots, struct model *model);
