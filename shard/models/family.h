/* A model family's tensors: the one list from which a checkpoint is checked, sized, split and loaded. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* A tensor's extent along one axis. All but the first two are split among shards. */
enum axis {
    AXIS_NONE, /* the rows of a vector */
    AXIS_HIDDEN,
    AXIS_QUERIES,
    AXIS_KV,
    AXIS_MLP,
    AXIS_VOCABULARY,
};

enum {
    MAX_FUSED_TENSORS = 3
};

/* One field of `struct decoder_weights` or `struct decoder_layer`: a float32 vector, or a weight whose rows
 * are those of several tensors, one under the other. */
struct parameter {
    size_t field; /* offsetof */
    struct {
        const char *name;
        enum axis rows;
    } tensors[MAX_FUSED_TENSORS];
    enum axis columns;
    bool gated;
    bool sensitive; /* never has fewer than eight bits */
};

struct family {
    struct parameter embedding;
    struct parameter final_norm;
    struct parameter head;    /* unless tied to the embedding */
    const char *layer_prefix; /* a layer's tensor is named PREFIX + number + "." + name */
    const struct parameter *layer;
    size_t layer_parameters;
    const char *ignored_suffix; /* of buffers that old checkpoints saved */
};

extern const struct family family_llama;
