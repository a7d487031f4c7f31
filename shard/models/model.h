/* A shard's slice of a model on its device, and the forward pass of a step. */
#pragma once

#include "shard/models/stack.h"
#include "shard/models/tower.h"

struct model {
    struct backend *backend;
    const struct model_slice *slice;
    struct device_tensor *tensors; /* by `tensor_id`; shard/load creates and fills them */
    void **buffers;                /* by `buffer_id` */
    struct buffer_limits limits;   /* that the buffers were sized for */
    struct stack stack;
    struct tower tower; /* all zeros on a shard that has none */
};

/* Raises the limits in `options` to what the slice needs. `max_context` and `max_slots` are already set.
 * `max_vectors` may then be above the rows of a step. */
void model_raise_limits(const struct model_slice *slice, struct backend_options *options);

/* Takes no device memory. The slice and the back end must outlive the model. */
struct model model_create(const struct model_slice *slice, struct backend *backend);
/* These complete a model, in this order. Each returns false if the device is full. The weights are created
 * before the last, and may be filled at any time after they are created. */
bool model_create_shared(struct model *model);
bool model_allocate_buffers(struct model *model, const struct buffer_limits *limits);
bool model_bind_weights(struct model *model);
/* Frees its host memory. All zeros is fine. */
void model_free(struct model *model);

/* The input rows that are no token's embedding, [supplied rows, hidden], on the first shard of all. NULL on
 * the others, and if the server takes no such rows. The ids after the vocabulary's stand for them. */
float *model_supplied_rows(const struct model *model);

/* A `forward_function` of a `struct model`. */
void model_forward(void *model, const struct batch *batch);
