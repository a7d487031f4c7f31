/* Linear layers. Each shape and row count gets a plan once: one of cuBLASLt's algorithms, or the project's
 * kernel for few rows. During warm-up the candidates are timed; a row count first met later takes the first.
 * Under --deterministic there is no choice: one kernel serves every row count.
 *
 * Where the GPU has FP8 tensor cores, an FP8 weight with one scale a row is multiplied as it is, by inputs
 * rounded to FP8 with one scale a row. Other quantized weights are turned into floats for cuBLASLt. */
#include <math.h>
#include <stdlib.h>

#include "kernels/cuda/backend.h"

enum {
    BLAS_CANDIDATES = 8,
    TIMED_RUNS = 6,
    MOST_DEQUANTIZED = 32 << 20,
    BLAS_ALIGNMENT = 256, /* the most that an algorithm can ask for */
    FP8_ALIGNMENT = 16,
};

enum linear_method {
    METHOD_NONE,
    METHOD_THIN,
    METHOD_BLAS,
    METHOD_ORDERED,      /* takes cuBLASLt's place */
    METHOD_FP8_SCALED,   /* cuBLASLt applies both vectors of scales, which it can only on Hopper */
    METHOD_FP8_RESCALED, /* a second kernel does */
};

/* Keeps a sum of unscaled FP8 products within float16's range. */
#define UNSCALED_ALPHA 0x1p-16F
#define VECTOR_SCALES_SINCE 120900 /* cuBLAS 12.9 */

struct linear_plan {
    enum linear_method method;
    uint32_t alignment; /* of the activations it was made for */
    cublasLtMatmulAlgo_t algorithm;
};

struct linear_shape {
    struct weight_shape shape;
    struct linear_plan (*plans)[2]; /* [rows][whether the output is float32] */
};

struct linear_call {
    const struct weight *weight;
    const void *in;
    void *out;
    enum dtype out_dtype;
    int32_t rows;
    bool gated; /* the weight is, and the gate is wanted */
};

/* cuBLASLt is column-major, where out[rows, outputs] = in x weight^T reads out' = weight'^T x in'. */
struct blas_problem {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t weight, in, out;
};

static void blas_check(struct cuda_backend *cuda, cublasStatus_t status, const char *call)
{
    if (status != CUBLAS_STATUS_SUCCESS)
        cuda_fail(cuda, "%.*s failed: %s", (int)strcspn(call, "("), call, cublasLtGetStatusString(status));
}
#define BLAS_TRY(cuda, call) ((cuda)->failed ? (void)0 : blas_check(cuda, call, #call))

void cuda_linear_start(struct cuda_backend *cuda)
{
    BLAS_TRY(cuda, cublasLtCreate(&cuda->blas));
    cuda->workspace_bytes = cuda_workspace_bytes(cuda->properties.major);
    cuda->workspace = cuda_scratch(cuda, cuda->workspace_bytes, 1);
    cuda->gate_and_up =
        cuda_scratch(cuda, (size_t)cuda->options.max_rows * (size_t)cuda->options.max_linear_outputs,
                     dtype_size(cuda->base.activation_dtype));
    if (cuda->options.quantized) {
        size_t inputs = (size_t)cuda->options.max_linear_inputs;
        size_t largest = inputs * (size_t)cuda->options.max_linear_outputs;
        size_t count = MAX(MIN(largest, MOST_DEQUANTIZED), inputs * CUDA_STRETCH_MULTIPLE);
        if (!cuda_grow(cuda, &cuda->dequantized, count * dtype_size(cuda->base.weight_dtype)))
            cuda_fail(cuda, "no room for the scratch memory of quantized weights; free the GPU");
    }
    if (cuda->options.quantized && cuda->base.weight_dtype != DTYPE_FLOAT32 &&
        cuda->properties.major * 10 + cuda->properties.minor >= 89) {
        size_t rows = (size_t)cuda->options.max_rows;
        cuda->fp8_inputs =
            cuda_scratch(cuda, rows, quantize_row_bytes(WEIGHT_FP8, cuda->options.max_linear_inputs));
        cuda->fp8_scales = cuda_scratch(cuda, rows, sizeof(float));
    }
}

void cuda_linear_stop(struct cuda_backend *cuda)
{
    if (cuda->blas)
        cublasLtDestroy(cuda->blas);
    for (size_t i = 0; i < cuda->linear_shapes.count; i++) {
        free(cuda->linear_shapes.items[i]->plans);
        free(cuda->linear_shapes.items[i]);
    }
    free(cuda->linear_shapes.items);
}

struct linear_shape *cuda_linear_plans(struct cuda_backend *cuda, struct weight_shape shape)
{
    for (size_t i = 0; i < cuda->linear_shapes.count; i++) {
        struct linear_shape *known = cuda->linear_shapes.items[i];
        if (known->shape.outputs == shape.outputs && known->shape.inputs == shape.inputs &&
            known->shape.gated == shape.gated && known->shape.format == shape.format &&
            known->shape.scale_span == shape.scale_span)
            return known;
    }
    struct linear_shape *added = memory_new(1, sizeof *added);
    added->shape = shape;
    added->plans = memory_new((size_t)cuda->options.max_rows + 1, sizeof *added->plans);
    ARRAY_PUSH(&cuda->linear_shapes, added);
    return added;
}

static cudaDataType blas_type(enum dtype dtype)
{
    return dtype == DTYPE_FLOAT32 ? CUDA_R_32F : dtype == DTYPE_FLOAT16 ? CUDA_R_16F : CUDA_R_16BF;
}

/* All of a float weight; of a quantized one, an even share that the scratch can hold. */
static int32_t outputs_at_once(const struct cuda_backend *cuda, struct weight_shape shape)
{
    if (shape.format == WEIGHT_FLOAT)
        return shape.outputs;
    int32_t most =
        (int32_t)(cuda->dequantized.bytes / dtype_size(cuda->base.weight_dtype) / (size_t)shape.inputs) /
        CUDA_STRETCH_MULTIPLE * CUDA_STRETCH_MULTIPLE;
    int32_t share = DIVIDE_UP(shape.outputs, DIVIDE_UP(shape.outputs, most));
    return MIN(ROUND_UP(share, CUDA_STRETCH_MULTIPLE), shape.outputs);
}

#define SET_ATTRIBUTE(cuda, problem, name, value) \
    BLAS_TRY(cuda, cublasLtMatmulDescSetAttribute(&(problem)->operation, name, &(value), sizeof(value)))

static bool is_fp8(enum linear_method method)
{
    return method == METHOD_FP8_SCALED || method == METHOD_FP8_RESCALED;
}

static bool has_vector_scales(const struct cuda_backend *cuda)
{
    return MIN(cublasLtGetVersion(), (size_t)CUBLAS_VERSION) >= VECTOR_SCALES_SINCE &&
           cuda->properties.major == 9;
}

static void describe_fp8(struct cuda_backend *cuda, enum linear_method method, const struct linear_call *call,
                         struct blas_problem *problem)
{
    const int8_t fast = 1;
    SET_ATTRIBUTE(cuda, problem, CUBLASLT_MATMUL_DESC_FAST_ACCUM, fast);
    if (method != METHOD_FP8_SCALED)
        return;
    const void *const scales[] = {call->weight->matrix.span_scales, cuda->fp8_scales};
    SET_ATTRIBUTE(cuda, problem, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, scales[0]);
    SET_ATTRIBUTE(cuda, problem, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, scales[1]);
#if CUBLAS_VERSION >= VECTOR_SCALES_SINCE
    const int32_t mode = CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
    SET_ATTRIBUTE(cuda, problem, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, mode);
    SET_ATTRIBUTE(cuda, problem, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, mode);
#endif
}

/* FP8 rows are padded with zeros, on both sides of the product. */
static size_t operand_row_bytes(const struct cuda_backend *cuda, enum linear_method method, int32_t inputs)
{
    return is_fp8(method) ? quantize_row_bytes(WEIGHT_FP8, inputs)
                          : inputs * dtype_size(cuda->base.weight_dtype);
}

static void describe(struct cuda_backend *cuda, enum linear_method method, const struct linear_call *call,
                     struct blas_problem *problem)
{
    struct weight_shape shape = call->weight->matrix.shape;
    bool fp8 = is_fp8(method);
    cudaDataType type = fp8 ? CUDA_R_8F_E4M3 : blas_type(cuda->base.weight_dtype);
    int32_t outputs = fp8 ? shape.outputs : outputs_at_once(cuda, shape);
    int32_t inputs = fp8 ? (int32_t)operand_row_bytes(cuda, method, shape.inputs) : shape.inputs;
    const int32_t transposed = CUBLAS_OP_T;
    BLAS_TRY(cuda, cublasLtMatmulDescInit(&problem->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    SET_ATTRIBUTE(cuda, problem, CUBLASLT_MATMUL_DESC_TRANSA, transposed);
    if (fp8)
        describe_fp8(cuda, method, call, problem);
    BLAS_TRY(cuda, cublasLtMatrixLayoutInit(&problem->weight, type, inputs, outputs, inputs));
    BLAS_TRY(cuda, cublasLtMatrixLayoutInit(&problem->in, type, inputs, call->rows, inputs));
    BLAS_TRY(cuda, cublasLtMatrixLayoutInit(&problem->out, blas_type(call->out_dtype), outputs, call->rows,
                                            shape.outputs));
}

static struct thin_linear_arguments thin_arguments(const struct cuda_backend *cuda,
                                                   const struct linear_call *call)
{
    struct device_weight matrix = call->weight->matrix;
    matrix.shape.gated = call->gated;
    return (struct thin_linear_arguments){call->in,        matrix,     call->out,
                                          call->out_dtype, call->rows, cuda->options.activation};
}

static void multiply_stretch(struct cuda_backend *cuda, const struct linear_plan *plan,
                             const struct linear_call *call, const void *weight, void *out)
{
    struct weight_shape shape = call->weight->matrix.shape;
    if (plan->method == METHOD_ORDERED) {
        struct ordered_linear_arguments arguments = {.in = call->in,
                                                     .weight = weight,
                                                     .out = out,
                                                     .dtype = cuda->base.weight_dtype,
                                                     .out_dtype = call->out_dtype,
                                                     .rows = call->rows,
                                                     .inputs = shape.inputs,
                                                     .outputs = outputs_at_once(cuda, shape),
                                                     .out_stride = shape.outputs,
                                                     .multiprocessors = cuda->properties.multiProcessorCount};
        CUDA_TRY(cuda, launch_ordered_linear(&arguments, cuda->stream));
        return;
    }
    const float alpha = plan->method == METHOD_FP8_RESCALED ? UNSCALED_ALPHA : 1;
    const float zero = 0;
    struct blas_problem problem;
    describe(cuda, plan->method, call, &problem);
    BLAS_TRY(cuda, cublasLtMatmul(cuda->blas, &problem.operation, &alpha, weight, &problem.weight,
                                  is_fp8(plan->method) ? cuda->fp8_inputs : call->in, &problem.in, &zero, out,
                                  &problem.out, out, &problem.out, &plan->algorithm, cuda->workspace,
                                  cuda->workspace_bytes, cuda->stream));
}

static void run_fp8(struct cuda_backend *cuda, const struct linear_plan *plan, const struct linear_call *call,
                    char *product)
{
    const struct device_weight *matrix = &call->weight->matrix;
    struct fp8_arguments rounding = {call->in,      cuda->fp8_inputs, cuda->fp8_scales,
                                     matrix->dtype, call->rows,       matrix->shape.inputs};
    CUDA_TRY(cuda, launch_fp8_rows(&rounding, cuda->stream));
    multiply_stretch(cuda, plan, call, matrix->data, product);
    if (plan->method == METHOD_FP8_SCALED)
        return;
    struct rescale_arguments scaling = {
        product,         cuda->fp8_scales, matrix->span_scales,  1 / UNSCALED_ALPHA,
        call->out_dtype, call->rows,       matrix->shape.outputs};
    CUDA_TRY(cuda, launch_rescale(&scaling, cuda->stream));
}

/* Any other quantized weight goes through cuBLASLt a stretch at a time. The last overlaps the one before, so
 * that one algorithm serves them all. */
static void run_blas(struct cuda_backend *cuda, const struct linear_plan *plan,
                     const struct linear_call *call, char *product)
{
    const struct device_weight *matrix = &call->weight->matrix;
    bool is_float = matrix->shape.format == WEIGHT_FLOAT;
    int32_t stretch = outputs_at_once(cuda, matrix->shape);
    for (int32_t done = 0; done < matrix->shape.outputs; done += stretch) {
        struct range rows = {MIN(done, matrix->shape.outputs - stretch), stretch};
        if (!is_float) {
            struct quantize_arguments arguments = {*matrix, rows, cuda->dequantized.data, matrix->dtype};
            CUDA_TRY(cuda, launch_dequantize(&arguments, cuda->stream));
        }
        multiply_stretch(cuda, plan, call, is_float ? matrix->data : cuda->dequantized.data,
                         product + (size_t)rows.first * dtype_size(call->out_dtype));
    }
}

void cuda_gate(struct cuda_backend *cuda, int32_t rows, int32_t width, void *out)
{
    struct gate_arguments arguments = {.in = cuda->gate_and_up,
                                       .out = out,
                                       .dtype = cuda->base.activation_dtype,
                                       .activation = cuda->options.activation,
                                       .rows = rows,
                                       .width = width};
    CUDA_TRY(cuda, launch_gate(&arguments, cuda->stream));
}

static void run_plan(struct cuda_backend *cuda, const struct linear_plan *plan,
                     const struct linear_call *call)
{
    struct weight_shape shape = call->weight->matrix.shape;
    if (plan->method == METHOD_THIN) {
        struct thin_linear_arguments arguments = thin_arguments(cuda, call);
        CUDA_TRY(cuda, launch_thin_linear(&arguments, cuda->stream));
    } else if (call->gated) {
        (is_fp8(plan->method) ? run_fp8 : run_blas)(cuda, plan, call, cuda->gate_and_up);
        cuda_gate(cuda, call->rows, shape.outputs / 2, call->out);
    } else {
        (is_fp8(plan->method) ? run_fp8 : run_blas)(cuda, plan, call, call->out);
    }
}

/* The largest power of two that divides `value`, as far as cuBLASLt cares. */
static uint32_t alignment_of(uintptr_t value)
{
    return 1U << __builtin_ctzl(value | BLAS_ALIGNMENT);
}

/* Appends cuBLASLt's candidates, likeliest first, and returns the new count. */
static int add_blas_plans(struct cuda_backend *cuda, enum linear_method method,
                          const struct linear_call *call, uint32_t alignment, struct linear_plan *plans,
                          int count)
{
    struct weight_shape shape = call->weight->matrix.shape;
    uintptr_t in_stride = operand_row_bytes(cuda, method, shape.inputs);
    uintptr_t out_stride = (uintptr_t)shape.outputs * dtype_size(call->out_dtype);
    const struct {
        cublasLtMatmulPreferenceAttributes_t name;
        uint32_t value;
    } limits[] = {
        /* The other schemes round partial sums to the output's type. */
        {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, call->out_dtype == DTYPE_FLOAT32
                                                         ? CUBLASLT_REDUCTION_SCHEME_MASK
                                                         : CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(in_stride)},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(in_stride | alignment)},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(out_stride | alignment)},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(out_stride | alignment)},
    };
    cublasLtMatmulPreferenceOpaque_t preference;
    uint64_t workspace_bytes = cuda->workspace_bytes;
    BLAS_TRY(cuda, cublasLtMatmulPreferenceInit(&preference));
    BLAS_TRY(cuda, cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                                        &workspace_bytes, sizeof workspace_bytes));
    for (size_t i = 0; i < COUNT_OF(limits); i++)
        BLAS_TRY(cuda, cublasLtMatmulPreferenceSetAttribute(&preference, limits[i].name, &limits[i].value,
                                                            sizeof limits[i].value));

    struct blas_problem problem;
    describe(cuda, method, call, &problem);
    cublasLtMatmulHeuristicResult_t results[BLAS_CANDIDATES];
    int found = 0;
    if (cuda->failed)
        return count;
    cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(cuda->blas, &problem.operation, &problem.weight,
                                                           &problem.in, &problem.out, &problem.out,
                                                           &preference, BLAS_CANDIDATES, results, &found);
    if (status != CUBLAS_STATUS_SUCCESS) {
        if (!is_fp8(method)) /* those have another to fall back on */
            blas_check(cuda, status, "cublasLtMatmulAlgoGetHeuristic");
        return count;
    }
    for (int i = 0; i < found; i++) {
        if (results[i].state == CUBLAS_STATUS_SUCCESS)
            plans[count++] = (struct linear_plan){method, alignment, results[i].algo};
    }
    return count;
}

/* Each run takes the next weight of the same shape, as a step does: one weight alone would sit in L2. */
static double time_plan(struct cuda_backend *cuda, const struct linear_plan *plan, struct linear_call call,
                        size_t *next_weight)
{
    const struct linear_shape *shape = call.weight->plans;
    for (int run = 0; run <= TIMED_RUNS; run++) {
        do
            call.weight = cuda->weights.items[(*next_weight)++ % cuda->weights.count];
        while (call.weight->plans != shape);
        run_plan(cuda, plan, &call);
        if (run == 0) /* that one loaded the kernel */
            cuda_timer_start(cuda);
    }
    return cuda_timer_stop(cuda);
}

static bool takes_fp8_product(const struct cuda_backend *cuda, const struct linear_call *call,
                              uint32_t alignment)
{
    struct weight_shape shape = call->weight->matrix.shape;
    return cuda->fp8_inputs && shape.format == WEIGHT_FP8 && shape.scale_span >= shape.inputs &&
           shape.inputs <= cuda->options.max_linear_inputs &&
           (shape.outputs * sizeof(uint16_t) | alignment) % FP8_ALIGNMENT == 0;
}

/* Timing never decides whether inputs are rounded to FP8. */
static int list_plans(struct cuda_backend *cuda, const struct linear_call *call, uint32_t alignment,
                      struct linear_plan *plans)
{
    int count = 0;
    struct thin_linear_arguments thin = thin_arguments(cuda, call);
    if (thin_linear_takes(&thin)) {
        plans[count++] = (struct linear_plan){.method = METHOD_THIN, .alignment = alignment};
        return cuda->tuning ? add_blas_plans(cuda, METHOD_BLAS, call, alignment, plans, count) : count;
    }
    if (takes_fp8_product(cuda, call, alignment)) {
        if (has_vector_scales(cuda))
            count = add_blas_plans(cuda, METHOD_FP8_SCALED, call, alignment, plans, count);
        if (count == 0 || cuda->tuning)
            count = add_blas_plans(cuda, METHOD_FP8_RESCALED, call, alignment, plans, count);
    }
    return count > 0 ? count : add_blas_plans(cuda, METHOD_BLAS, call, alignment, plans, count);
}

static struct linear_plan make_plan(struct cuda_backend *cuda, const struct linear_call *call,
                                    uint32_t alignment)
{
    if (cuda->options.deterministic)
        return (struct linear_plan){.method = METHOD_ORDERED, .alignment = alignment};
    struct linear_plan plans[2 * BLAS_CANDIDATES] = {0};
    struct weight_shape shape = call->weight->matrix.shape;
    int count = list_plans(cuda, call, alignment, plans);
    if (count == 0)
        cuda_fail(cuda,
                  "cuBLASLt has no algorithm for %d rows and a %s weight of [%d, %d]; try another --dtype",
                  call->rows, dtype_name(cuda->base.weight_dtype), shape.outputs, shape.inputs);
    if (count < 2 || !cuda->tuning)
        return plans[0];

    int best = 0;
    double best_seconds = INFINITY;
    size_t next_weight = 0;
    for (int i = 0; i < count; i++) {
        double seconds = time_plan(cuda, &plans[i], *call, &next_weight);
        if (seconds < best_seconds) {
            best = i;
            best_seconds = seconds;
        }
    }
    return plans[best];
}

static void multiply(struct cuda_backend *cuda, struct linear_call *call)
{
    struct weight_shape shape = call->weight->matrix.shape;
    CHECK(call->rows <= cuda->options.max_rows);
    if (call->rows == 0 || shape.outputs == 0)
        return;
    if (shape.inputs == 0) {
        size_t count = (size_t)call->rows * (size_t)(call->gated ? shape.outputs / 2 : shape.outputs);
        CUDA_TRY(cuda, cudaMemsetAsync(call->out, 0, count * dtype_size(call->out_dtype), cuda->stream));
        return;
    }
    if (call->weight->sources) {
        struct reorder_arguments arguments = {
            call->in,   call->weight->sources,      cuda->reordered.data, cuda->base.activation_dtype,
            call->rows, call->weight->source_width, shape.inputs};
        CUDA_TRY(cuda, launch_reorder(&arguments, cuda->stream));
        call->in = cuda->reordered.data;
    }
    struct linear_plan *plan = &call->weight->plans->plans[call->rows][call->out_dtype == DTYPE_FLOAT32];
    uint32_t alignment = alignment_of((uintptr_t)call->in | (uintptr_t)call->out);
    if (plan->method == METHOD_NONE || plan->alignment > alignment)
        *plan = make_plan(cuda, call, alignment);
    run_plan(cuda, plan, call);
}

void cuda_multiply_ungated(struct cuda_backend *cuda, int32_t rows, const void *in,
                           const struct weight *weight, void *out, enum dtype out_dtype)
{
    multiply(cuda, &(struct linear_call){weight, in, out, out_dtype, rows, false});
}

void cuda_linear(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                 void *out, enum dtype out_dtype)
{
    CHECK(!weight->matrix.shape.gated &&
          (out_dtype == DTYPE_FLOAT32 || out_dtype == backend->activation_dtype));
    cuda_multiply_ungated(cuda_of(backend), rows, in, weight, out, out_dtype);
}

void cuda_gated_linear(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                       void *out)
{
    CHECK(weight->matrix.shape.gated &&
          weight->matrix.shape.outputs <= cuda_of(backend)->options.max_linear_outputs);
    multiply(cuda_of(backend), &(struct linear_call){weight, in, out, backend->activation_dtype, rows, true});
}
