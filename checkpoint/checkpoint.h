/* A model folder's weights: one safetensors file, or those that an index names. */
#pragma once

#include "checkpoint/safetensors.h"

/* Reads the headers. Close it even after a failure. */
bool checkpoint_open(struct checkpoint *checkpoint, const char *folder, struct error *error);
/* Adds the checkpoint in the subfolder `inner` of `folder`, unless it has been added before. Its tensors are
 * named "INNER/NAME", and are marked `spare`. */
bool checkpoint_add_folder(struct checkpoint *checkpoint, const char *folder, const char *inner,
                           struct error *error);
void checkpoint_close(struct checkpoint *checkpoint);

/* As `safetensors_read`, but a quantized module reads as float32. */
bool checkpoint_read(const struct checkpoint *checkpoint, const struct tensor *tensor, struct range rows,
                     struct range columns, void *out, struct error *error);
