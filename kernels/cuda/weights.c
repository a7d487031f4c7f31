/* Creates weights in the layout of weight_layout.h, and fills them a slice of rows at a time. */
#include "kernels/cuda/backend.h"

struct weight *cuda_weight_create(struct backend *backend, struct weight_shape shape)
{
    struct cuda_backend *cuda = cuda_of(backend);
    CHECK(shape.format == WEIGHT_FLOAT || cuda->options.quantized);
    bool is_float = shape.format == WEIGHT_FLOAT;
    size_t data_bytes = is_float ? weight_shape_bytes(shape, backend->weight_dtype)
                                 : (size_t)shape.outputs * (size_t)weight_row_bytes(shape);
    size_t scales = is_float ? 0 : (size_t)weight_spans(shape) * (size_t)weight_scale_stride(shape);
    size_t scale_bytes = scales * (size_t)weight_scale_bytes(shape);
    size_t factors_at = data_bytes + scale_bytes + (weight_has_zeros(shape) ? scales : 0);
    size_t shift_at = factors_at + (size_t)weight_scale_stride(shape) * quantize_factor_bytes(shape.format);
    size_t bytes = shift_at + (is_float ? 0 : sizeof(int32_t));
    char *data = shape.experts > 0 ? cuda_allocate_expert(cuda, shape, bytes) : cuda_allocate(backend, bytes);
    if (!data)
        return NULL;
    struct weight *weight = memory_new(1, sizeof *weight);
    weight->matrix = (struct device_weight){
        .data = data,
        .scales = is_float ? NULL : data + data_bytes,
        .zeros = weight_has_zeros(shape) ? (uint8_t *)data + data_bytes + scale_bytes : NULL,
        .factors = quantize_factor_bytes(shape.format) ? (float *)(data + factors_at) : NULL,
        .scale_shift = is_float ? NULL : (int32_t *)(data + shift_at),
        .shape = shape,
        .dtype = backend->weight_dtype};
    if (!is_float)
        CUDA_TRY(cuda, cudaMemsetAsync(weight->matrix.scale_shift, 0, sizeof(int32_t), cuda->stream));
    weight->plans = cuda_linear_plans(cuda, shape);
    ARRAY_PUSH(&cuda->weights, weight);
    return weight;
}

static char *float_row(const struct device_weight *matrix, int32_t row)
{
    return (char *)matrix->data + (size_t)row * (size_t)matrix->shape.inputs * dtype_size(matrix->dtype);
}

/* Follows every write of scales. */
static void fit_scale_shift(struct cuda_backend *cuda, const struct device_weight *matrix, struct range rows)
{
    struct quantize_arguments arguments = {.weight = *matrix, .rows = rows};
    CUDA_TRY(cuda, launch_fit_scale_shift(&arguments, cuda_queue(cuda)));
}

/* Each row gets one scale. The rows lie within one half of a gated weight. */
static void round_slice(struct cuda_backend *cuda, const struct device_weight *matrix, struct range rows,
                        enum dtype source_dtype)
{
    struct weight_shape shape = matrix->shape;
    CHECK(shape.format == WEIGHT_FP8 && shape.scale_span >= shape.inputs);
    struct rounded_rows target = {
        ROUNDING_FP8_ROWS, rows.count,
        (uint8_t *)matrix->data + (size_t)rows.first * (size_t)weight_row_bytes(shape),
        .scales = (float *)matrix->scales + weight_scale_index(shape, rows.first, 0)};
    struct rounding_arguments arguments = {cuda->unconverted_slice, target, source_dtype, shape.inputs};
    CUDA_TRY(cuda, launch_rounding(&arguments, cuda_queue(cuda)));
}

/* Converts or quantizes the rows that `unconverted_slice` holds. */
static void store_slice(struct cuda_backend *cuda, const struct device_weight *matrix, struct range rows,
                        enum dtype source_dtype)
{
    if (matrix->shape.scale_span > 0) {
        round_slice(cuda, matrix, rows, source_dtype);
        return;
    }
    if (matrix->shape.format != WEIGHT_FLOAT) {
        struct quantize_arguments arguments = {*matrix, rows, cuda->unconverted_slice, source_dtype};
        CUDA_TRY(cuda, launch_quantize(&arguments, cuda_queue(cuda)));
        return;
    }
    struct convert_arguments arguments = {.target = float_row(matrix, rows.first),
                                          .source = cuda->unconverted_slice,
                                          .target_dtype = matrix->dtype,
                                          .source_dtype = source_dtype,
                                          .count = (int64_t)rows.count * matrix->shape.inputs};
    CUDA_TRY(cuda, launch_convert(&arguments, cuda_queue(cuda)));
}

void cuda_weight_write(struct backend *backend, struct weight *weight, struct range rows, const void *source,
                       enum dtype source_dtype)
{
    struct cuda_backend *cuda = cuda_of(backend);
    const struct device_weight *matrix = &weight->matrix;
    size_t row_bytes = (size_t)matrix->shape.inputs * dtype_size(source_dtype);
    CHECK(rows.first >= 0 && rows.first + rows.count <= matrix->shape.outputs &&
          row_bytes <= CUDA_SLICE_BYTES);
    if (row_bytes == 0)
        return;
    if (matrix->shape.format == WEIGHT_FLOAT && source_dtype == matrix->dtype) {
        cuda_upload(backend, float_row(matrix, rows.first), source, (size_t)rows.count * row_bytes);
        return;
    }
    int32_t slice_rows = (int32_t)(CUDA_SLICE_BYTES / row_bytes);
    int32_t width = weight_width(matrix->shape);
    for (int32_t done = 0; done < rows.count;) {
        int32_t first = rows.first + done;
        struct range slice = {first, MIN(MIN(rows.count - done, slice_rows), width - first % width)};
        cuda_upload(&cuda->base, cuda->unconverted_slice, (const char *)source + (size_t)done * row_bytes,
                    (size_t)slice.count * row_bytes);
        store_slice(cuda, matrix, slice, source_dtype);
        done += slice.count;
    }
    if (matrix->shape.format != WEIGHT_FLOAT)
        fit_scale_shift(cuda, matrix, rows);
}

/* Sends some rows of an array to `*place`, which it moves past them, and returns where they will be. */
static void *send_rows(struct cuda_backend *cuda, char **place, const void *array, size_t row_bytes,
                       struct range rows)
{
    char *start = *place;
    *place += (size_t)rows.count * row_bytes;
    cuda_upload(&cuda->base, start, (const char *)array + (size_t)rows.first * row_bytes,
                (size_t)(*place - start));
    return start;
}

void cuda_weight_write_codes(struct backend *backend, struct weight *weight, struct range rows,
                             const struct weight_codes *codes)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct weight_shape shape = weight->matrix.shape;
    CHECK(shape.scale_span > 0 && rows.first >= 0 && rows.first + rows.count <= shape.outputs);
    if (shape.inputs == 0)
        return;
    size_t code_bytes = (size_t)weight_row_bytes(shape);
    size_t spans = (size_t)DIVIDE_UP(shape.inputs, shape.scale_span);
    int32_t slice_rows = (int32_t)(CUDA_SLICE_BYTES / (code_bytes + spans * QUANTIZE_SPAN_BYTES));
    CHECK(slice_rows > 0);
    for (int32_t done = 0; done < rows.count; done += slice_rows) {
        struct range slice = {done, MIN(rows.count - done, slice_rows)};
        struct repack_arguments arguments = {weight->matrix, .rows = {rows.first + done, slice.count}};
        char *place = cuda->unconverted_slice;
        arguments.source.codes = send_rows(cuda, &place, codes->codes, code_bytes, slice);
        arguments.source.scales = send_rows(cuda, &place, codes->scales, spans * sizeof(float), slice);
        arguments.source.zeros = send_rows(cuda, &place, codes->zeros, spans, slice);
        CUDA_TRY(cuda, launch_repack(&arguments, cuda_queue(cuda)));
    }
    fit_scale_shift(cuda, &weight->matrix, rows);
}

bool cuda_weight_reorder(struct backend *backend, struct weight *weight, const int32_t *sources,
                         int32_t width)
{
    struct cuda_backend *cuda = cuda_of(backend);
    size_t columns = (size_t)weight->matrix.shape.inputs;
    size_t row_bytes = columns * dtype_size(backend->activation_dtype);
    int32_t *on_device = cuda_allocate(backend, columns * sizeof *sources);
    if (!on_device)
        return false;
    cuda_upload(backend, on_device, sources, columns * sizeof *sources);
    weight->matrix.sources = on_device;
    weight->source_width = width;
    return cuda_grow(cuda, &cuda->reordered, cuda->options.max_rows * row_bytes) &&
           cuda_grow(cuda, &cuda->stretch, CUDA_STRETCH_MULTIPLE * row_bytes);
}
