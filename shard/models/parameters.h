/* The one list from which a checkpoint is checked, sized, split and loaded. A model's features say which
 * parameters it has, and its family what their tensors are called. */
#pragma once

#include "base/memory.h"
#include "model/families/family.h"
#include "shard/models/decoder.h"

/* A tensor's extent along one axis. */
enum axis {
    AXIS_NONE, /* the columns of a vector */
    AXIS_HIDDEN,
    AXIS_HEAD,
    AXIS_POSITIONS,
    AXIS_TOKEN_TYPES,
    AXIS_EXPERTS,
    AXIS_CONNECTOR_INPUTS,
    AXIS_CONNECTOR_OUTPUTS,
    /* These are split among shards. */
    AXIS_QUERIES,
    AXIS_KV,
    AXIS_MLP,
    AXIS_VOCABULARY,
};

enum parameter_kind {
    /* A `struct weight`. */
    PARAMETER_MATRIX,
    PARAMETER_SENSITIVE_MATRIX, /* never has fewer than eight bits */
    PARAMETER_FLOAT_MATRIX,     /* never quantized */
    /* An array of float32. */
    PARAMETER_TABLE,
    PARAMETER_NORM_SCALE,
    PARAMETER_BIAS,
};

enum {
    MAX_FUSED_TENSORS = 3
};

struct parameter_part {
    enum module module;
    enum axis rows;
};

/* Its rows are those of its parts, one under the other. */
struct parameter {
    enum parameter_kind kind;
    struct parameter_part parts[MAX_FUSED_TENSORS];
    enum axis columns;
    int32_t layer; /* these two where the modules are in one */
    int32_t expert;
    void *field; /* the pointer in `struct decoder_weights` that it fills */
};

typedef ARRAY(struct parameter) parameter_list;

/* Those that a shard holds. Makes `weights` empty, with `layers` for the caller to free. */
parameter_list parameters_of(const struct model_config *config, const struct partition *partition,
                             struct decoder_weights *weights);

int parameter_part_count(const struct parameter *parameter);
struct range axis_slice(const struct model_config *config, const struct partition *partition, enum axis axis);

static inline bool parameter_is_weight(const struct parameter *parameter)
{
    return parameter->kind <= PARAMETER_FLOAT_MATRIX;
}

static inline bool axis_is_split(enum axis axis)
{
    return axis == AXIS_QUERIES || axis == AXIS_KV || axis == AXIS_MLP || axis == AXIS_VOCABULARY;
}
