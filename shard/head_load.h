/* Reads the weights of a forward-only task's head. They are small, and are never split or quantized. */
#pragma once

#include "shard/checkpoint.h"
#include "shard/models/decoder.h"

/* After `head_allocate_scratch`. `folder` is the model's; it and `checkpoint` are NULL for dummy weights. */
bool head_load(struct decoder *model, const struct checkpoint *checkpoint, const char *folder,
               struct error *error);
