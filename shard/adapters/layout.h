/* Which of a shard's weights take adapters, and where each has its room in a slot. */
#pragma once

#include "comm/link/link.h"
#include "shard/models/parameters.h"

/* A weight, seen as a product. So an embedding has the vocabulary for its columns. */
struct adapter_target {
    struct parameter parameter;
    /* NULL, or the whole name of a classifier's layer, which `parameter.layer` then numbers. */
    const char *classifier;
    int32_t classifier_outputs;
    struct lora_site site;
};

/* Those of a module's outputs that a shard computes. */
struct range adapter_target_outputs(const struct adapter_target *target, int part,
                                    const struct model_config *config, const struct partition *partition);

struct adapter_layout {
    ARRAY(struct adapter_target) targets; /* the owner frees the items */
    size_t state_bytes;                   /* a slot starts with every `struct lora_state` */
    size_t slot_bytes;
    int32_t max_rank;
    char *slots; /* device memory, once reserved */
};

/* Without --max-loras it is empty. */
struct adapter_layout adapter_layout_of(const struct model_config *config, const struct partition *partition,
                                        const struct engine_options *options, enum dtype weight_dtype);

/* What all the slots take. */
uint64_t adapter_layout_bytes(const struct model_config *config, const struct partition *partition,
                              const struct engine_options *options, enum dtype weight_dtype);

/* Allocates the slots, and gives each loaded weight its site. False if the device is full. */
bool adapter_layout_reserve(struct adapter_layout *layout, int32_t slots, struct decoder *model);
