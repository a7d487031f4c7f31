/* The Open Inference Protocol's input tensors, in JSON or in Triton's binary form. */
#pragma once

#include "coordinator/api/api.h"

/* Converts the body's `inputs` to an object that maps each tensor's name to its single element. */
cJSON *kserve_read_tensors(const struct api_input *input, struct error *error);
