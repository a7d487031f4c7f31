/* A quick way to tell two checkpoints apart. */
#pragma once

#include "common/safetensors.h"

/* A hash of each tensor's name and shape, and of its first, middle and last bytes. Any fine-tune changes it;
 * how the tensors are spread over files does not, and nor does damage that misses those bytes. */
uint64_t fingerprint_checkpoint(const struct checkpoint *checkpoint);
