/* Brings a shard's slice of a checkpoint onto its device, as the slice's tensor list directs. Creating the
 * weights and filling them are separate steps, so that they can be filled again. */
#pragma once

#include "shard/load/identity.h"
#include "shard/load/locate.h"
#include "shard/models/model.h"

struct weight_source {
    /* A checkpoint that has passed `load_check`. With NULL the weights are random, and the same however they
     * are split. */
    const struct checkpoint *checkpoint;
    enum dtype dummy_dtype;    /* of random weights */
    enum weight_format format; /* --quantization */
    bool exact_sums;           /* --deterministic on a host: see `weight_shape.exact_block` */
};

/* Creates `model->tensors`, in the form that the source's tensors need, and adds their size to `*bytes`. */
bool load_create_weights(struct model *model, const struct weight_source *source, uint64_t *bytes,
                         struct error *error);

/* Whether `load_create_weights` would create the same tensors from this source as the model has. */
bool load_has_same_tensors(const struct model *model, const struct weight_source *source);

/* Writes the weights' values, and adds what it reads to `identity`. The source's checkpoint need not be the
 * one that the weights were created for. If it is quantized differently, the call fails, perhaps with some
 * weights already overwritten. */
bool load_fill_weights(const struct model *model, const struct weight_source *source,
                       struct identity *identity, struct error *error);

/* Reads a slice's tensors only to hash them into `identity`. */
bool load_hash_only(const struct checkpoint *checkpoint, const struct model_slice *slice,
                    struct identity *identity, struct error *error);
