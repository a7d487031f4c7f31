/* What follows the last layer in a forward-only task: poolings, and then small dense layers. The last stage's
 * first shard does all of it, since the final hidden states are whole on each. Pointers to numbers are device
 * memory. */
#pragma once

#include "kernels/ops.h"
#include "model/model_config.h"
#include "model/partition.h"

struct head_layer {
    struct dense_config shape; /* only a Dense module's has a folder, and tells of the bias */
    const char *module;        /* NULL for the compared tokens' rows of the output head */
    struct weight *weight;     /* [outputs, inputs] */
    float *bias;               /* NULL, or [outputs] */
    struct weight *shortcut;   /* NULL, or [outputs, inputs]: the residual path, which may be the identity */
    bool is_placeholder;       /* see `task_config.head_from_adapters` */
    struct lora_site site;     /* of a classifier's layer */
};

struct head {
    int32_t pooling_count; /* 0 on a shard that has no head */
    enum pooling poolings[TASK_MAX_POOLINGS];
    int32_t layer_count;
    struct head_layer layers[TASK_MAX_DENSE_LAYERS];
    int32_t widest; /* of its vectors, at any layer */

    float *totals; /* [poolings, slots, hidden] of the sequences that take several steps */
    int32_t slots;
    void *values[3]; /* [vectors, widest] each: a layer's inputs, outputs and shortcut */
};

struct decoder;

/* Without weights or scratch. */
struct head head_of(const struct model_config *config, const struct partition *partition);
uint64_t head_weight_bytes(const struct head *head, enum dtype dtype);

/* Raises `options` to what the task needs. Its `max_vectors` may pass the rows of a step. */
void head_describe(const struct model_config *config, const struct partition *partition,
                   struct backend_options *options);

/* Sets `model->head`, but for its weights; false if the device is full. */
bool head_allocate_scratch(struct decoder *model, int32_t max_rows, int32_t max_slots);

/* From the last layer's output to the step's vectors. Collective over the stage. */
void head_forward(const struct decoder *model, const struct batch *batch);
