/* Tensors as float32 in host memory, a piece at a time. */
#pragma once

#include "checkpoint/checkpoint.h"

/* Part of a matrix, or of a vector as one row, as float32. The caller frees it. NULL after a failure. */
float *adapter_read_floats(const struct checkpoint *checkpoint, const struct tensor *tensor,
                           struct range rows, struct range columns, struct error *error);
/* How many rows of this width to read at a time. */
int32_t adapter_rows_at_once(int32_t width);
/* Frees values[rows, columns], and returns them as [columns, rows]. */
float *adapter_transpose(float *values, int32_t rows, int32_t columns);
