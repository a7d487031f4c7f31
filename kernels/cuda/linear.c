/* Linear layers. Each shape and row count gets a plan once: one of cuBLASLt's algorithms, or the project's
 * kernel for few rows. During warm-up the candidates are timed; a row count first met later takes the first.
 * Under --deterministic there is no choice: one kernel serves every row count. */
#include <math.h>
#include <stdlib.h>

#include "kernels/cuda/backend.h"

enum {
    BLAS_CANDIDATES = 8,
    TIMED_RUNS = 6,
    STRETCH_MULTIPLE = 128, /* outputs, so that each stretch is as aligned as the first */
    MOST_DEQUANTIZED = 32 << 20,
    BLAS_ALIGNMENT = 256, /* the most that an algorithm can ask for */
};

enum linear_method {
    METHOD_NONE,
    METHOD_THIN,
    METHOD_BLAS,
    METHOD_ORDERED, /* takes cuBLASLt's place */
};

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
        cuda->dequantized_count = MAX(MIN(largest, MOST_DEQUANTIZED), inputs * STRETCH_MULTIPLE);
        cuda->dequantized = cuda_scratch(cuda, cuda->dequantized_count, dtype_size(cuda->base.weight_dtype));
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
            known->shape.gated == shape.gated && known->shape.format == shape.format)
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

/* All of a float weight; of an integer one, an even share that the scratch can hold. */
static int32_t outputs_at_once(const struct cuda_backend *cuda, struct weight_shape shape)
{
    if (shape.format == WEIGHT_FLOAT)
        return shape.outputs;
    int32_t most =
        (int32_t)(cuda->dequantized_count / (size_t)shape.inputs) / STRETCH_MULTIPLE * STRETCH_MULTIPLE;
    int32_t share = DIVIDE_UP(shape.outputs, DIVIDE_UP(shape.outputs, most));
    return MIN(ROUND_UP(share, STRETCH_MULTIPLE), shape.outputs);
}

static void describe(struct cuda_backend *cuda, const struct linear_call *call, struct blas_problem *problem)
{
    struct weight_shape shape = call->weight->matrix.shape;
    cudaDataType type = blas_type(cuda->base.weight_dtype);
    int32_t outputs = outputs_at_once(cuda, shape);
    const int32_t transposed = CUBLAS_OP_T;
    BLAS_TRY(cuda, cublasLtMatmulDescInit(&problem->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    BLAS_TRY(cuda, cublasLtMatmulDescSetAttribute(&problem->operation, CUBLASLT_MATMUL_DESC_TRANSA,
                                                  &transposed, sizeof transposed));
    BLAS_TRY(cuda, cublasLtMatrixLayoutInit(&problem->weight, type, shape.inputs, outputs, shape.inputs));
    BLAS_TRY(cuda, cublasLtMatrixLayoutInit(&problem->in, type, shape.inputs, call->rows, shape.inputs));
    BLAS_TRY(cuda, cublasLtMatrixLayoutInit(&problem->out, blas_type(call->out_dtype), outputs, call->rows,
                                            shape.outputs));
}

static struct thin_linear_arguments thin_arguments(const struct cuda_backend *cuda,
                                                   const struct linear_call *call)
{
    return (struct thin_linear_arguments){call->in,        call->weight->matrix, call->out,
                                          call->out_dtype, call->rows,           cuda->options.activation};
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
    const float one = 1;
    const float zero = 0;
    struct blas_problem problem;
    describe(cuda, call, &problem);
    BLAS_TRY(cuda, cublasLtMatmul(cuda->blas, &problem.operation, &one, weight, &problem.weight, call->in,
                                  &problem.in, &zero, out, &problem.out, out, &problem.out, &plan->algorithm,
                                  cuda->workspace, cuda->workspace_bytes, cuda->stream));
}

/* An integer weight goes through cuBLASLt a stretch at a time. The last overlaps the one before, so that one
 * algorithm serves them all. */
static void run_blas(struct cuda_backend *cuda, const struct linear_plan *plan,
                     const struct linear_call *call, char *product)
{
    const struct device_weight *matrix = &call->weight->matrix;
    bool is_float = matrix->shape.format == WEIGHT_FLOAT;
    int32_t stretch = outputs_at_once(cuda, matrix->shape);
    for (int32_t done = 0; done < matrix->shape.outputs; done += stretch) {
        struct range rows = {MIN(done, matrix->shape.outputs - stretch), stretch};
        if (!is_float) {
            struct quantize_arguments arguments = {*matrix, rows, cuda->dequantized, matrix->dtype};
            CUDA_TRY(cuda, launch_dequantize(&arguments, cuda->stream));
        }
        multiply_stretch(cuda, plan, call, is_float ? matrix->data : cuda->dequantized,
                         product + (size_t)rows.first * dtype_size(call->out_dtype));
    }
}

static void run_plan(struct cuda_backend *cuda, const struct linear_plan *plan,
                     const struct linear_call *call)
{
    struct weight_shape shape = call->weight->matrix.shape;
    if (plan->method == METHOD_THIN) {
        struct thin_linear_arguments arguments = thin_arguments(cuda, call);
        CUDA_TRY(cuda, launch_thin_linear(&arguments, cuda->stream));
    } else if (shape.gated) {
        run_blas(cuda, plan, call, cuda->gate_and_up);
        struct gate_arguments arguments = {.in = cuda->gate_and_up,
                                           .out = call->out,
                                           .dtype = call->out_dtype,
                                           .activation = cuda->options.activation,
                                           .rows = call->rows,
                                           .width = shape.outputs / 2};
        CUDA_TRY(cuda, launch_gate(&arguments, cuda->stream));
    } else {
        run_blas(cuda, plan, call, call->out);
    }
}

/* The largest power of two that divides `value`, as far as cuBLASLt cares. */
static uint32_t alignment_of(uintptr_t value)
{
    return 1U << __builtin_ctzl(value | BLAS_ALIGNMENT);
}

/* Appends cuBLASLt's candidates, likeliest first, and returns the new count. */
static int add_blas_plans(struct cuda_backend *cuda, const struct linear_call *call, uint32_t alignment,
                          struct linear_plan *plans, int count)
{
    struct weight_shape shape = call->weight->matrix.shape;
    uintptr_t in_stride = (uintptr_t)shape.inputs * dtype_size(cuda->base.weight_dtype);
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
    describe(cuda, call, &problem);
    cublasLtMatmulHeuristicResult_t results[BLAS_CANDIDATES];
    int found = 0;
    BLAS_TRY(cuda, cublasLtMatmulAlgoGetHeuristic(cuda->blas, &problem.operation, &problem.weight,
                                                  &problem.in, &problem.out, &problem.out, &preference,
                                                  BLAS_CANDIDATES, results, &found));
    for (int i = 0; i < found; i++) {
        if (results[i].state == CUBLAS_STATUS_SUCCESS)
            plans[count++] = (struct linear_plan){METHOD_BLAS, alignment, results[i].algo};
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

static struct linear_plan make_plan(struct cuda_backend *cuda, const struct linear_call *call,
                                    uint32_t alignment)
{
    if (cuda->options.deterministic)
        return (struct linear_plan){.method = METHOD_ORDERED, .alignment = alignment};
    struct linear_plan plans[1 + BLAS_CANDIDATES] = {0};
    int count = 0;
    struct thin_linear_arguments thin = thin_arguments(cuda, call);
    if (thin_linear_takes(&thin))
        plans[count++] = (struct linear_plan){.method = METHOD_THIN, .alignment = alignment};
    if (count == 0 || cuda->tuning)
        count = add_blas_plans(cuda, call, alignment, plans, count);
    if (count == 0)
        cuda_fail(cuda,
                  "cuBLASLt has no algorithm for %d rows and a %s weight of [%d, %d]; try another --dtype",
                  call->rows, dtype_name(cuda->base.weight_dtype), thin.weight.shape.outputs,
                  thin.weight.shape.inputs);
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

static void multiply(struct cuda_backend *cuda, const struct linear_call *call)
{
    struct weight_shape shape = call->weight->matrix.shape;
    CHECK(call->rows <= cuda->options.max_rows);
    if (call->rows == 0 || shape.outputs == 0)
        return;
    if (shape.inputs == 0) {
        size_t count = (size_t)call->rows * (size_t)(shape.gated ? shape.outputs / 2 : shape.outputs);
        CUDA_TRY(cuda, cudaMemsetAsync(call->out, 0, count * dtype_size(call->out_dtype), cuda->stream));
        return;
    }
    struct linear_plan *plan = &call->weight->plans->plans[call->rows][call->out_dtype == DTYPE_FLOAT32];
    uint32_t alignment = alignment_of((uintptr_t)call->in | (uintptr_t)call->out);
    if (plan->method == METHOD_NONE || plan->alignment > alignment)
        *plan = make_plan(cuda, call, alignment);
    run_plan(cuda, plan, call);
}

void cuda_linear(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                 void *out, enum dtype out_dtype)
{
    CHECK(!weight->matrix.shape.gated &&
          (out_dtype == DTYPE_FLOAT32 || out_dtype == backend->activation_dtype));
    multiply(cuda_of(backend), &(struct linear_call){weight, in, out, out_dtype, rows});
}

void cuda_gated_linear(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                       void *out)
{
    CHECK(weight->matrix.shape.gated &&
          weight->matrix.shape.outputs <= cuda_of(backend)->options.max_linear_outputs);
    multiply(cuda_of(backend), &(struct linear_call){weight, in, out, backend->activation_dtype, rows});
}
