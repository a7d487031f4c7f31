/* A shard's slice of a model on its device, and the forward pass of a step. */
#pragma once

#include "shard/models/stack.h"
#include "shard/models/tower.h"

/* Where a drafter keeps its `feature_values` for each token. They fill the token's row in one page table
 * after the other. */
struct feature_pages {
    void *values; /* [KV rows, width]; NULL until the KV cache is made */
    int32_t width;
    int32_t first_table;
};

struct model {
    struct backend *backend;
    const struct model_slice *slice;
    struct device_tensor *tensors; /* by `tensor_id`; shard/load creates and fills them */
    void **buffers;                /* by `buffer_id` */
    struct buffer_limits limits;   /* that the buffers were sized for */
    struct stack stack;
    struct tower tower; /* all zeros on a shard that has none */

    /* A drafter that reads features and its target point to each other. */
    const struct model *drafter;
    const struct model *target;
    struct feature_pages features; /* of such a drafter */
};

/* Raises the limits in `options` to what the slice needs. `max_context` and `max_slots` are already set.
 * `max_rows` is then the least that the model needs, and `max_vectors` may be above the rows of a step. */
void model_raise_limits(const struct model_slice *slice, struct backend_options *options);

/* Takes no device memory. The slice and the back end must outlive the model. */
struct model model_create(const struct model_slice *slice, struct backend *backend);
/* These three calls complete a model, in this order. Each returns false if the device is out of memory.
 * Create the weights before `model_bind_weights`; they may be filled at any time after they are created. */
bool model_create_shared(struct model *model);
bool model_allocate_buffers(struct model *model, const struct buffer_limits *limits);
bool model_bind_weights(struct model *model);
/* Frees its host memory. All zeros is fine. */
void model_free(struct model *model);

/* The store of supplied input embeddings, [supplied rows, hidden], on the first stage's first shard. NULL on
 * the other shards, and if the server takes no such rows. Token id vocabulary_size + i stands for row i. */
float *model_supplied_rows(const struct model *model);

/* A `forward_function` of a `struct model`. */
void model_forward(void *model, const struct batch *batch);
