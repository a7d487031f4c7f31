/* Device memory: what is left, allocations, weights and KV pools, and the pinned slices through which data
 * streams to the device. */
#include <stdlib.h>

#include "kernels/cuda/backend.h"

/* Graphs are recorded after the KV pool is made, and take this share of the device at most. */
static const double GRAPH_SHARE = 1.0 / 200;

void *cuda_allocate(struct backend *backend, size_t bytes)
{
    struct cuda_backend *cuda = cuda_of(backend);
    void *block = NULL;
    cudaError_t status = cudaMalloc(&block, MAX(bytes, 1));
    if (status == cudaErrorMemoryAllocation || !cuda_check(cuda, status, "cudaMalloc"))
        return NULL;
    ARRAY_PUSH(&cuda->device_blocks, block);
    return block;
}

void *cuda_scratch(struct cuda_backend *cuda, size_t count, size_t size)
{
    void *block = cuda_allocate(&cuda->base, count * size);
    if (!block)
        cuda_fail(
            cuda,
            "no room for %zu bytes of scratch memory; free the GPU, or lower --max-num-batched-tokens or "
            "--max-num-seqs",
            count * size);
    CUDA_TRY(cuda, cudaMemsetAsync(block, 0, count * size, cuda->stream));
    return block;
}

size_t cuda_buffer_bytes(const struct cuda_backend *cuda, enum cuda_buffer buffer)
{
    const struct collectives *shards = cuda->options.collectives;
    return cuda_scratch_bytes(&cuda->options, shards->count, shards->rank, buffer);
}

void *cuda_buffer(struct cuda_backend *cuda, enum cuda_buffer buffer)
{
    return cuda_scratch(cuda, cuda_buffer_bytes(cuda, buffer), 1);
}

void cuda_release(struct cuda_backend *cuda, struct growing_scratch *scratch)
{
    if (scratch->data && cuda_wait_for_stream(cuda))
        CUDA_TRY(cuda, cudaFree(scratch->data));
    *scratch = (struct growing_scratch){0};
}

bool cuda_grow(struct cuda_backend *cuda, struct growing_scratch *scratch, size_t bytes)
{
    if (bytes <= scratch->bytes)
        return true;
    cuda_release(cuda, scratch);
    cudaError_t status = cudaMalloc(&scratch->data, bytes);
    if (status == cudaErrorMemoryAllocation || !cuda_check(cuda, status, "cudaMalloc"))
        return false;
    scratch->bytes = bytes;
    return true;
}

void *cuda_pinned(struct cuda_backend *cuda, size_t bytes)
{
    void *block = NULL;
    CUDA_TRY(cuda, cudaHostAlloc(&block, MAX(bytes, 1), cudaHostAllocDefault));
    if (block)
        ARRAY_PUSH(&cuda->pinned_blocks, block);
    return block;
}

/* Collective, so that shards on one GPU look at it while none of them allocates. */
static uint64_t free_bytes(struct cuda_backend *cuda)
{
    size_t free_now = 0;
    size_t total = 0;
    cuda_shards_agree(cuda);
    CUDA_TRY(cuda, cudaMemGetInfo(&free_now, &total));
    cuda_shards_agree(cuda);
    return free_now;
}

uint64_t cuda_memory_available(struct backend *backend)
{
    struct cuda_backend *cuda = cuda_of(backend);
    double total = (double)cuda->properties.totalGlobalMem;
    double budget = MIN(cuda->options.compute.gpu_memory_utilization * total, (double)cuda->free_at_start);
    double free_now = (double)free_bytes(cuda);
    double left = MIN(budget - ((double)cuda->free_at_start - free_now), free_now) - GRAPH_SHARE * total;
    return (uint64_t)(MAX(left, 0) / cuda->sharers);
}

void cuda_memory_start(struct cuda_backend *cuda)
{
    cuda->free_at_start = free_bytes(cuda);
    cuda->unconverted_slice = cuda_scratch(cuda, CUDA_SLICE_BYTES, 1);
    for (int i = 0; i < CUDA_TRANSFER_SLICES; i++) {
        cuda->slices[i] = cuda_pinned(cuda, CUDA_SLICE_BYTES);
        CUDA_TRY(cuda, cudaEventCreateWithFlags(&cuda->slice_sent[i], cudaEventDisableTiming));
    }
}

void cuda_memory_stop(struct cuda_backend *cuda)
{
    for (int i = 0; i < CUDA_TRANSFER_SLICES; i++) {
        if (cuda->slice_sent[i])
            cudaEventDestroy(cuda->slice_sent[i]);
    }
    for (size_t i = 0; i < cuda->device_blocks.count; i++)
        cudaFree(cuda->device_blocks.items[i]);
    if (cuda->stretch.data)
        cudaFree(cuda->stretch.data);
    if (cuda->reordered.data)
        cudaFree(cuda->reordered.data);
    for (size_t i = 0; i < cuda->pinned_blocks.count; i++)
        cudaFreeHost(cuda->pinned_blocks.items[i]);
    for (size_t i = 0; i < cuda->weights.count; i++)
        free(cuda->weights.items[i]);
    for (size_t i = 0; i < cuda->pools.count; i++)
        free(cuda->pools.items[i]);
    free(cuda->device_blocks.items);
    free(cuda->pinned_blocks.items);
    free(cuda->weights.items);
    free(cuda->pools.items);
}

/* Enqueues the copy of at most one slice. The host fills one pinned buffer while the other is in flight. */
static void send_slice(struct cuda_backend *cuda, void *device, const void *host, size_t bytes)
{
    int32_t slice = cuda->next_slice;
    cuda->next_slice = (slice + 1) % CUDA_TRANSFER_SLICES;
    if (!cuda_wait(cuda, cuda->slice_sent[slice]))
        return;
    memcpy(cuda->slices[slice], host, bytes);
    CUDA_TRY(cuda, cudaMemcpyAsync(device, cuda->slices[slice], bytes, cudaMemcpyHostToDevice, cuda->stream));
    CUDA_TRY(cuda, cudaEventRecord(cuda->slice_sent[slice], cuda->stream));
}

void cuda_upload(struct backend *backend, void *device, const void *host, size_t bytes)
{
    for (size_t done = 0; done < bytes; done += CUDA_SLICE_BYTES)
        send_slice(cuda_of(backend), (char *)device + done, (const char *)host + done,
                   MIN(bytes - done, CUDA_SLICE_BYTES));
}

void cuda_download(struct backend *backend, void *host, const void *device, size_t bytes)
{
    struct cuda_backend *cuda = cuda_of(backend);
    for (size_t done = 0; done < bytes; done += CUDA_SLICE_BYTES) {
        size_t length = MIN(bytes - done, CUDA_SLICE_BYTES);
        CUDA_TRY(cuda, cudaMemcpyAsync(cuda->slices[0], (const char *)device + done, length,
                                       cudaMemcpyDeviceToHost, cuda->stream));
        if (!cuda_wait_for_stream(cuda))
            return;
        memcpy((char *)host + done, cuda->slices[0], length);
    }
}

struct weight *cuda_weight_create(struct backend *backend, struct weight_shape shape)
{
    struct cuda_backend *cuda = cuda_of(backend);
    CHECK(shape.format == WEIGHT_FLOAT || cuda->options.quantized);
    bool is_float = shape.format == WEIGHT_FLOAT;
    size_t data_bytes = is_float ? weight_shape_bytes(shape, backend->weight_dtype)
                                 : (size_t)shape.outputs * (size_t)weight_row_bytes(shape);
    size_t scales = is_float ? 0 : (size_t)weight_spans(shape) * (size_t)weight_scale_stride(shape);
    size_t scale_bytes = scales * (size_t)weight_scale_bytes(shape);
    size_t bytes = data_bytes + scale_bytes + (weight_has_zeros(shape) ? scales : 0);
    char *data = shape.experts > 0 ? cuda_allocate_expert(cuda, shape, bytes) : cuda_allocate(backend, bytes);
    if (!data)
        return NULL;
    struct weight *weight = memory_new(1, sizeof *weight);
    weight->matrix = (struct device_weight){
        .data = data,
        .scales = is_float ? NULL : data + data_bytes,
        .zeros = weight_has_zeros(shape) ? (uint8_t *)data + data_bytes + scale_bytes : NULL,
        .shape = shape,
        .dtype = backend->weight_dtype};
    weight->plans = cuda_linear_plans(cuda, shape);
    ARRAY_PUSH(&cuda->weights, weight);
    return weight;
}

static char *float_row(const struct device_weight *matrix, int32_t row)
{
    return (char *)matrix->data + (size_t)row * (size_t)matrix->shape.inputs * dtype_size(matrix->dtype);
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
        send_slice(cuda, cuda->unconverted_slice, (const char *)source + (size_t)done * row_bytes,
                   (size_t)slice.count * row_bytes);
        store_slice(cuda, matrix, slice, source_dtype);
        done += slice.count;
    }
}

/* Sends some rows of an array to `*place`, which it moves past them, and returns where they will be. */
static void *send_rows(struct cuda_backend *cuda, char **place, const void *array, size_t row_bytes,
                       struct range rows)
{
    char *start = *place;
    *place += (size_t)rows.count * row_bytes;
    send_slice(cuda, start, (const char *)array + (size_t)rows.first * row_bytes, (size_t)(*place - start));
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
    size_t spans = (size_t)weight_spans(shape);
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
