/* The seeded inputs of the operations that layer_times.c times. */
#include <math.h>

#include "base/memory.h"
#include "benchmarks/gpu/layer_bench.h"

enum {
    BEYOND_L2 = 256 << 20, /* bytes */
    DISTINCT_EXPERTS = 3,
};

void *layer_allocated(void *pointer)
{
    require(pointer, "the device has too little free memory");
    return pointer;
}

void *layer_seeded(uint64_t key, size_t first, size_t period, size_t count, enum dtype dtype, float scale)
{
    void *host = memory_new(count, dtype_size(dtype));
    for (size_t i = 0; i < count; i++)
        dtype_store(host, dtype, i, ((float)(random_at(key, (first + i) % period) % 17) - 8) / 8 * scale);
    return host;
}

void *layer_rows_from(struct layer_side *side, int32_t first_row, size_t rows, size_t width, enum dtype dtype,
                      float scale)
{
    struct backend *backend = side->backend;
    size_t row_bytes = width * dtype_size(dtype);
    size_t piece = MIN(rows, INPUT_PERIOD);
    char *device = layer_allocated(backend->ops->allocate(backend, rows * row_bytes));
    void *host =
        layer_seeded(++side->arrays, first_row * width, INPUT_PERIOD * width, piece * width, dtype, scale);
    for (size_t done = 0; done < rows; done += piece)
        backend->ops->upload(backend, device + done * row_bytes, host, MIN(rows - done, piece) * row_bytes);
    free(host);
    return device;
}

int32_t layer_step_rows(const struct layer_side *side)
{
    return side->step.runs * side->step.rows;
}

void *layer_matrix(struct layer_side *side, int32_t width, enum dtype dtype)
{
    return layer_rows_from(side, side->first_row, (size_t)layer_step_rows(side), (size_t)width, dtype, 1);
}

void *layer_activations(struct layer_side *side, int32_t width)
{
    return layer_matrix(side, width, side->backend->activation_dtype);
}

float *layer_vector(struct layer_side *side, int64_t count, float scale)
{
    return layer_rows_from(side, 0, 1, (size_t)count, DTYPE_FLOAT32, scale);
}

void layer_make_output(struct layer_side *side, int32_t width, enum dtype dtype)
{
    side->out = layer_matrix(side, width, dtype);
    side->out_width = width;
    side->out_dtype = dtype;
}

int32_t layer_copies_for(const struct layer_side *side, double bytes)
{
    return side->is_reference ? 1 : (int32_t)fmin(ceil(BEYOND_L2 / bytes), side->repeats);
}

/* A few distinct weights repeat; only on the GPU does each have memory of its own. */
void layer_make_weights(struct layer_side *side, struct weight_shape shape, int32_t count,
                        struct weight **weights)
{
    const struct ops *ops = side->backend->ops;
    size_t values = (size_t)shape.outputs * (size_t)shape.inputs;
    for (int32_t first = 0; first < MIN(count, DISTINCT_EXPERTS); first++) {
        void *host = layer_seeded(++side->arrays, 0, values, values, DTYPE_BFLOAT16, 0x1p-4F);
        for (int32_t i = first; i < count; i += DISTINCT_EXPERTS) {
            bool repeats = side->is_reference && i > first;
            weights[i] = repeats ? weights[first] : layer_allocated(ops->weight_create(side->backend, shape));
            if (!repeats)
                ops->weight_write(side->backend, weights[i], (struct range){0, shape.outputs}, host,
                                  DTYPE_BFLOAT16);
        }
        free(host);
    }
}
