#include "shard/adapters/floats.h"

#include <stdlib.h>

#define READ_BYTES MIB

float *adapter_read_floats(const struct checkpoint *checkpoint, const struct tensor *tensor,
                           struct range rows, struct range columns, struct error *error)
{
    size_t count = (size_t)rows.count * columns.count;
    void *stored = memory_new(count, dtype_size(tensor->dtype));
    float *values = NULL;
    if (count == 0 || checkpoint_read(checkpoint, tensor, rows, columns, stored, error)) {
        values = memory_new(count, sizeof *values);
        dtype_convert(values, DTYPE_FLOAT32, stored, tensor->dtype, count);
    }
    free(stored);
    return values;
}

int32_t adapter_rows_at_once(int32_t width)
{
    return (int32_t)DIVIDE_UP(READ_BYTES, sizeof(float) * MAX(width, 1));
}

float *adapter_transpose(float *values, int32_t rows, int32_t columns)
{
    float *transposed = memory_new((size_t)rows * columns, sizeof *transposed);
    for (size_t row = 0; row < (size_t)rows; row++)
        for (size_t column = 0; column < (size_t)columns; column++)
            transposed[column * rows + row] = values[row * columns + column];
    free(values);
    return transposed;
}
