/* Brings a shard's slices of a checkpoint onto its device, as the model's parameter list directs. */
#pragma once

#include "shard/load/identity.h"
#include "shard/load/locate.h"

/* What one shard's weights take, with matrices of `format`, or of `dtype` if that is WEIGHT_FLOAT. */
uint64_t load_weight_bytes(const struct model_config *config, const struct partition *partition,
                           enum dtype dtype, enum weight_format format);

/* Fills `model->weights`, whose `layers` the caller frees, and adds what it reads to `identity`. With no
 * checkpoint the weights are random, in `dummy_dtype`, and the same however they are split. */
bool load_weights(struct decoder *model, const struct checkpoint *checkpoint, enum dtype dummy_dtype,
                  struct identity *identity, struct error *error);

/* Reads all of a model's parameters, as its only shard would, for no other end than `identity`. */
bool load_hash_only(const struct checkpoint *checkpoint, const struct model_config *config,
                    struct identity *identity, struct error *error);
