/* A LoRA adapter's tensors, matched with the modules of the base model. */
#pragma once

#include "checkpoint/adapter_config.h"
#include "shard/adapters/layout.h"
#include "shard/load/locate.h"

#define PEFT_PREFIX "base_model.model."

struct adapter_files {
    struct adapter_config config;
    struct checkpoint tensors;
    struct locator base; /* its checkpoint is empty with dummy weights */
};

/* What an adapter has for one part of a target. Any tensor may be NULL. */
struct adapted_module {
    struct tensor_name path;        /* as PEFT's patterns see it */
    const struct tensor *a;         /* [rank, inputs] */
    const struct tensor *b;         /* [outputs, rank] */
    const struct tensor *magnitude; /* [outputs] */
    const struct tensor *whole;     /* in place of the base's, and stored like it */
    const struct tensor *bias;      /* of a classifier */
    struct location base;
};

struct adapted_module adapter_find_module(const struct adapter_files *files,
                                          const struct adapter_target *target, int part);

/* The base checkpoint's bias for a classifier's layer, or NULL. */
const struct tensor *adapter_find_base_bias(const struct adapter_files *files,
                                            const struct adapter_target *target);
