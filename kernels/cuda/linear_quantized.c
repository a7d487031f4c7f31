/* The products that read a quantized weight as it is stored: the pipelined one, and cuBLASLt's 8-bit ones,
 * which round their inputs too. This file says when each applies, and launches it. */
#include "kernels/cuda/linear.h"

enum {
    /* Up to here, reading the weights takes longer than multiplying them in 16 bits. */
    MOST_ROWS_BOUND_BY_MEMORY = 64,
    MOST_UNROUNDED_FP8_ROWS = 8,
    /* From here on, cuBLASLt gains more than dequantizing for it costs. */
    MOST_PIPELINED_ROWS = 512,
    BLOCKS_PER_MULTIPROCESSOR = 2,
    EIGHT_BIT_ALIGNMENT = 16,
};

struct product_arguments cuda_product_of(const struct cuda_backend *cuda, const struct device_weight *weight,
                                         int32_t rows, int32_t tile_rows)
{
    return (struct product_arguments){.weight = *weight,
                                      .split_sums = cuda->split_sums,
                                      .formats = 1U << weight->shape.format,
                                      .rows = rows,
                                      .rows_per_input = 1,
                                      .in_stride = weight->shape.inputs,
                                      .tile_rows = tile_rows,
                                      .tile_count = DIVIDE_UP(rows, tile_rows),
                                      .splits = 1};
}

/* A split has at least eight inputs for each row of a tile, so that its float32 sums are no larger than its
 * codes. */
int32_t cuda_product_splits(const struct cuda_backend *cuda, const struct product_arguments *product,
                            int32_t busy_tiles)
{
    struct weight_shape shape = product->weight.shape;
    int64_t blocks = (int64_t)busy_tiles * DIVIDE_UP(shape.outputs, product_tile_outputs(product->tile_rows));
    if (cuda->options.compute.deterministic || blocks == 0)
        return 1;
    int64_t to_fill = (int64_t)BLOCKS_PER_MULTIPROCESSOR * cuda->properties.multiProcessorCount / blocks;
    int64_t that_fit = (int64_t)(cuda_buffer_bytes(cuda, SCRATCH_SPLIT_SUMS) / sizeof(float)) /
                       ((int64_t)product->rows * shape.outputs);
    int64_t that_pay = MIN(shape.inputs / (8 * product->tile_rows), CUDA_MOST_SPLITS);
    return (int32_t)MAX(MIN(MIN(to_fill, that_fit), that_pay), 1);
}

static struct product_arguments product_of(const struct cuda_backend *cuda, const struct linear_call *call,
                                           int32_t tile_rows)
{
    struct product_arguments product = cuda_product_of(cuda, &call->weight->matrix, call->rows, tile_rows);
    product.in = call->in;
    product.out = call->out;
    product.out_dtype = call->out_dtype;
    product.activates = call->gated;
    return product;
}

bool pipelined_applies(const struct cuda_backend *cuda, const struct linear_call *call)
{
    struct product_arguments product = product_of(cuda, call, SMALL_TILE_ROWS);
    return product.weight.shape.format != WEIGHT_FLOAT && pipelined_linear_takes(&product) &&
           (call->rows <= MOST_PIPELINED_ROWS || !linear_may_use(cuda, METHOD_BLAS));
}

int pipelined_list_plans(const struct cuda_backend *cuda, const struct linear_call *call, uint32_t alignment,
                         struct linear_plan *plans)
{
    const int32_t tile_rows[] = {LARGE_TILE_ROWS, SMALL_TILE_ROWS};
    const bool suits[] = {call->rows > SMALL_TILE_ROWS, call->rows <= 3 * SMALL_TILE_ROWS};
    int count = 0;
    for (size_t i = 0; i < COUNT_OF(tile_rows); i++) {
        struct product_arguments product = product_of(cuda, call, tile_rows[i]);
        int32_t most = suits[i] ? cuda_product_splits(cuda, &product, product.tile_count) : 0;
        for (int32_t halvings = 0; halvings < 2 && most >> halvings > 0; halvings++)
            plans[count++] = (struct linear_plan){METHOD_PIPELINED, alignment, .tile_rows = tile_rows[i],
                                                  .splits = most >> halvings};
    }
    return count;
}

void pipelined_run(struct cuda_backend *cuda, const struct linear_plan *plan, const struct linear_call *call)
{
    struct product_arguments product = product_of(cuda, call, plan->tile_rows);
    product.splits = plan->splits;
    CUDA_TRY(cuda, launch_pipelined_linear(&product, cuda_queue(cuda)));
}

bool eight_bit_applies(const struct cuda_backend *cuda, enum linear_method method,
                       const struct linear_call *call, uint32_t alignment)
{
    struct weight_shape shape = call->weight->matrix.shape;
    /* cuBLASLt needs aligned rows of sums, and scales with no padding between them. */
    if (!cuda->rounded.codes || shape.inputs > cuda->options.max_linear_inputs ||
        (shape.outputs * sizeof(uint16_t) | alignment) % EIGHT_BIT_ALIGNMENT != 0 ||
        weight_scale_index(shape, shape.outputs - 1, 0) != shape.outputs - 1)
        return false;
    bool has_one_span = shape.scale_span >= shape.inputs;
    if (method == METHOD_INT8)
        return shape.format == WEIGHT_INT8 && has_one_span && call->rows > MOST_ROWS_BOUND_BY_MEMORY &&
               shape.outputs % EIGHT_BIT_ALIGNMENT == 0;
    if (shape.format != WEIGHT_FP8 || cuda->properties.major * 10 + cuda->properties.minor < 89)
        return false;
    if (method != METHOD_FP8_SPANS)
        return has_one_span && call->rows > MOST_UNROUNDED_FP8_ROWS;
    return blas_has_vector_scales(cuda) && shape.scale_span == ROUNDING_SPAN &&
           shape.inputs % ROUNDING_SPAN == 0 && weight_scale_stride(shape) == shape.outputs &&
           call->rows > MOST_ROWS_BOUND_BY_MEMORY;
}

/* The int32 sums pass through scratch a stretch of outputs at a time. The last overlaps the one before, so
 * that one algorithm serves them all. */
static void multiply_int8(struct cuda_backend *cuda, const struct linear_plan *plan,
                          const struct linear_call *call, struct rounded_rows inputs, char *product)
{
    const struct device_weight *matrix = &call->weight->matrix;
    int32_t stretch = linear_outputs_at_once(cuda, plan->method, call);
    for (int32_t done = 0; done < matrix->shape.outputs; done += stretch) {
        size_t first = (size_t)MIN(done, matrix->shape.outputs - stretch);
        blas_multiply(cuda, plan, call,
                      (char *)matrix->data + first * (size_t)weight_row_bytes(matrix->shape),
                      cuda->stretch.data);
        struct rescale_arguments scaling = {.sums = cuda->stretch.data,
                                            .out = product + first * dtype_size(call->out_dtype),
                                            .inputs = inputs,
                                            .column_scales = (float *)matrix->scales + first,
                                            .zeros = matrix->zeros + first,
                                            .factor = 1,
                                            .dtype = call->out_dtype,
                                            .width = stretch,
                                            .out_stride = matrix->shape.outputs};
        CUDA_TRY(cuda, launch_rescale(&scaling, cuda_queue(cuda)));
    }
}

static void multiply_last_rows(struct cuda_backend *cuda, struct linear_call call, int32_t first,
                               char *product)
{
    const struct device_weight *matrix = &call.weight->matrix;
    call.in =
        (const char *)call.in + (size_t)first * (size_t)matrix->shape.inputs * dtype_size(matrix->dtype);
    call.out = product + (size_t)first * (size_t)matrix->shape.outputs * dtype_size(call.out_dtype);
    call.rows -= first;
    call.gated = false;
    struct linear_plan plans[PIPELINED_CANDIDATES] = {0};
    pipelined_list_plans(cuda, &call, EIGHT_BIT_ALIGNMENT, plans);
    pipelined_run(cuda, plans, &call);
}

static struct rounded_rows rounding_for(const struct cuda_backend *cuda, enum linear_method method,
                                        int32_t rows)
{
    struct rounded_rows inputs = cuda->rounded;
    inputs.rounding = method_rounding(method);
    inputs.rows = method_rows(method, rows);
    return inputs;
}

/* The plans tell, once the first layer or warm-up has made them. */
struct rounded_rows cuda_rounding_wanted(const struct cuda_backend *cuda, const void *activations,
                                         int32_t rows, int32_t width)
{
    bool fuses = cuda_may_use(cuda, VARIANT_FUSION) && (uintptr_t)activations % EIGHT_BIT_ALIGNMENT == 0;
    for (size_t i = 0; fuses && i < 2 * cuda->linear_shapes.count; i++) {
        const struct linear_shape *known = cuda->linear_shapes.items[i / 2];
        enum linear_method method = known->plans[rows][i % 2].method;
        if (known->shape.inputs == width && method_is_eight_bit(method))
            return rounding_for(cuda, method, rows);
    }
    return (struct rounded_rows){0};
}

void cuda_note_rounding(struct cuda_backend *cuda, const void *activations, int32_t width,
                        struct rounded_rows rounded)
{
    cuda->rounded_early =
        (struct rounding_arguments){activations, rounded, cuda->base.activation_dtype, width};
}

static void round_inputs(struct cuda_backend *cuda, struct rounding_arguments wanted)
{
    const struct rounding_arguments *done = &cuda->rounded_early;
    if (done->source != wanted.source || done->width != wanted.width ||
        done->target.rows != wanted.target.rows || done->target.rounding != wanted.target.rounding)
        CUDA_TRY(cuda, launch_rounding(&wanted, cuda_queue(cuda)));
}

void eight_bit_run(struct cuda_backend *cuda, const struct linear_plan *plan, const struct linear_call *call,
                   char *product)
{
    const struct device_weight *matrix = &call->weight->matrix;
    struct rounded_rows inputs = rounding_for(cuda, plan->method, call->rows);
    round_inputs(cuda, (struct rounding_arguments){call->in, inputs, matrix->dtype, matrix->shape.inputs});
    if (plan->method == METHOD_INT8) {
        multiply_int8(cuda, plan, call, inputs, product);
        return;
    }
    blas_multiply(cuda, plan, call, matrix->data, product);
    if (inputs.rows < call->rows)
        multiply_last_rows(cuda, *call, inputs.rows, product);
    if (plan->method != METHOD_FP8_RESCALED)
        return;
    struct rescale_arguments scaling = {.sums = product,
                                        .out = product,
                                        .inputs = inputs,
                                        .column_scales = matrix->scales,
                                        .factor = 1 / UNSCALED_ALPHA,
                                        .dtype = call->out_dtype,
                                        .width = matrix->shape.outputs,
                                        .out_stride = matrix->shape.outputs};
    CUDA_TRY(cuda, launch_rescale(&scaling, cuda_queue(cuda)));
}
