/* Reads the weights of a forward-only task's head. They are small, and are never split or quantized. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "shard/load/identity.h"
#include "shard/models/decoder.h"

/* After `head_allocate_scratch`. `folder` is the model's; it and `checkpoint` are NULL for dummy weights. */
bool head_load(struct decoder *model, const struct checkpoint *checkpoint, const char *folder,
               struct identity *identity, struct error *error);

/* Whether this shard's loaded head is a classifier from the model's own checkpoint. */
bool head_has_classifier(const struct decoder *model);
/* Reads that classifier again, for no other end than `identity`. */
bool head_hash_classifier(const struct decoder *model, const struct checkpoint *checkpoint,
                          struct identity *identity, struct error *error);
