/* The Open Inference Protocol's input tensors, in JSON or in Triton's binary form. */
#pragma once

#include "coordinator/api/api.h"

/* Makes an object of the body's `inputs`, with each tensor's one element under its name. */
cJSON *kserve_read_tensors(const struct api_input *input, struct error *error);
