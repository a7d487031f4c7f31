#include "kernels/cpu/host_vectors.h"

#include <string.h>

#include "kernels/cpu/host_backend.h"
#include "kernels/pooling.h"

void host_add_rows(struct backend *backend, int32_t rows, int32_t width, void *values, const void *table,
                   enum dtype dtype, const int32_t *indexes)
{
    (void)backend;
    CHECK(dtype == DTYPE_FLOAT32);
    for (int32_t row = 0; row < rows; row++) {
        float *restrict sums = (float *)values + (size_t)row * width;
        const float *restrict added = (const float *)table + (size_t)(indexes ? indexes[row] : row) * width;
        for (int32_t i = 0; i < width; i++)
            sums[i] += added[i];
    }
}

void host_move_rows(struct backend *backend, int32_t rows, const struct row_move *move)
{
    (void)backend;
    CHECK(move->out.dtype == DTYPE_FLOAT32 && (!move->in.values || move->in.dtype == DTYPE_FLOAT32));
    size_t columns = (size_t)move->columns;
    for (int32_t row = 0; columns > 0 && row < rows; row++) {
        int64_t from = move->in.rows ? move->in.rows[row] : row;
        int64_t to = move->out.rows ? move->out.rows[row] : row;
        if (from < 0 || to < 0)
            continue;
        const float *in = move->in.values;
        in = in ? in + from * move->in.width + move->in.first : NULL;
        float *out = (float *)move->out.values + to * move->out.width;
        if (move->shifts) {
            for (int32_t i = 0; i < move->columns; i++) {
                int32_t column = move->out.first + i + (int32_t)move->shifts[i];
                if (column >= 0 && column < move->out.width)
                    out[column] = in ? in[i] : move->fill;
            }
        } else if (in) {
            memcpy(out + move->out.first, in, columns * sizeof *out);
        } else {
            for (size_t i = 0; i < columns; i++)
                out[move->out.first + i] = move->fill;
        }
    }
}

static void add_pool(enum pooling pooling, const struct batch_pool *pool, const float *restrict rows,
                     size_t hidden, float *restrict totals)
{
    for (int32_t row = 0; row < pool->row_count; row++, rows += hidden) {
        int32_t position = pool->first_position + row;
        bool starts = pool->earlier + row == 0;
        for (size_t i = 0; i < hidden; i++)
            totals[i] = starts ? pooling_start(pooling, rows[i], position)
                               : pooling_add(pooling, totals[i], rows[i], position);
    }
}

void host_pool(struct backend *backend, const struct batch *batch, enum pooling pooling, int32_t width,
               const void *in, float *totals, struct pooled_columns out)
{
    CHECK(out.dtype == DTYPE_FLOAT32);
    (void)backend;
    size_t hidden = (size_t)width;
    for (const struct batch_pool *pool = batch->pools; pool < batch->pools + batch->pool_count; pool++) {
        const float *rows = (const float *)in + pool->first_row * hidden;
        float *kept = totals + pool->slot * hidden;
        if (pool->vector < 0) {
            add_pool(pooling, pool, rows, hidden, kept);
            continue;
        }
        float *vector = (float *)out.values + (size_t)pool->vector * out.width + out.first;
        if (pool->earlier > 0)
            memcpy(vector, kept, hidden * sizeof *vector);
        add_pool(pooling, pool, rows, hidden, vector);
        float divisor = pooling_divisor(pooling, *pool);
        for (size_t i = 0; i < hidden; i++)
            vector[i] /= divisor;
    }
}

void host_return_vectors(struct backend *backend, const struct batch *batch, const float *vectors)
{
    (void)batch;
    backend->vectors = vectors;
}
