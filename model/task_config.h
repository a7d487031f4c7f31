/* What a model is served for, and what follows its last layer when that is not generation. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/types/pooling.h"

enum {
    TASK_MAX_POOLINGS = 6,
    TASK_MAX_DENSE_LAYERS = 4,
    TASK_FOLDER_BYTES = 64,
};

/* What the shards return for a sequence. Normalization and activations are left to the coordinator. */
enum task_kind {
    TASK_GENERATE,
    TASK_EMBED,           /* the poolings of the final hidden states, joined, then the dense layers */
    TASK_CLASSIFY,        /* [labels] logits of the checkpoint's sequence classification head */
    TASK_CLASSIFY_TOKENS, /* [labels] logits of its token head, at each position that a request names */
    TASK_COMPARE_TOKENS,  /* the output head's logits for two tokens, at the last position */
};

enum dense_activation {
    DENSE_IDENTITY,
    DENSE_TANH,
    DENSE_RELU,
    DENSE_GELU,
    DENSE_SIGMOID,
};

/* activation(linear(x)), from FOLDER/model.safetensors: linear.weight [outputs, inputs] and linear.bias. */
struct dense_config {
    char folder[TASK_FOLDER_BYTES]; /* inside the model's */
    int32_t inputs;
    int32_t outputs;
    bool bias;
    enum dense_activation activation;
    bool residual; /* then x is added, through residual.weight if the widths differ */
};

/* Plain data, like the `struct model_config` that holds it. All zeros is generation. */
struct task_config {
    enum task_kind kind;
    int32_t outputs; /* values in a vector: the embedding's width, the labels, or 2; 0 for generation */
    /* The checkpoint has no classifier for this task, so every request needs an adapter that saved one. */
    bool head_from_adapters;

    int32_t compared_tokens[2]; /* of TASK_COMPARE_TOKENS */

    /* For TASK_EMBED. A request may leave its leading instruction tokens out of the poolings. With no
     * pooling, there is a vector for each position that the request names. */
    int32_t pooling_count;
    enum pooling poolings[TASK_MAX_POOLINGS];
    int32_t dense_count;
    struct dense_config dense[TASK_MAX_DENSE_LAYERS];
};

static inline bool task_takes_positions(const struct task_config *task)
{
    return task->kind == TASK_CLASSIFY_TOKENS || (task->kind == TASK_EMBED && task->pooling_count == 0);
}

/* The poolings whose results, joined, enter the task's head. Returns how many there are. */
static inline int32_t task_poolings(const struct task_config *task, bool encoder,
                                    enum pooling poolings[TASK_MAX_POOLINGS])
{
    int32_t count = task->kind == TASK_EMBED ? task->pooling_count : 0;
    poolings[0] = task->kind == TASK_CLASSIFY && encoder ? POOLING_FIRST : POOLING_LAST;
    for (int32_t i = 0; i < count; i++)
        poolings[i] = task->poolings[i];
    return count > 0 ? count : 1;
}

/* What an adapter's config says about its task, if MODEL is an adapter. All zeros otherwise. */
struct adapter_task {
    const char *folder;
    char type[32];  /* PEFT's `task_type`, or empty */
    int32_t labels; /* of the classifier that it saved, or 0 */
};

/* One sequence's own settings for a forward-only task. */
struct pooling_request {
    int32_t skipped;          /* leading tokens that the poolings leave out; the last token always counts */
    int32_t second_type_from; /* 0, or the first position whose token type is 1 */
    /* If `task_takes_positions`: at least one, in ascending order and without repeats. */
    const int32_t *positions;
    int32_t position_count;
};
