/* Products by cuBLASLt: describing one to the library, asking for its algorithms, and running one. */
#include "kernels/cuda/linear.h"

#define VECTOR_SCALES_SINCE 120900 /* cuBLAS 12.9 */

/* cuBLASLt is column-major, where out[rows, outputs] = in x weight^T reads out' = weight'^T x in'. */
struct blas_problem {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t weight, in, out;
};

static void blas_check(struct cuda_backend *cuda, cublasStatus_t status, const char *call)
{
    cuda_forget_rounding(cuda);
    if (status != CUBLAS_STATUS_SUCCESS)
        cuda_fail(cuda, "%.*s failed: %s", (int)strcspn(call, "("), call, cublasLtGetStatusString(status));
}
#define BLAS_TRY(cuda, call) ((cuda)->failed ? (void)0 : blas_check(cuda, call, #call))

void blas_start(struct cuda_backend *cuda)
{
    if (cuda->failed)
        return;
    struct error refusal;
    BLAS_TRY(cuda, cublasLtCreate(&cuda->blas));
    if (cuda_forgive(cuda, &refusal)) {
        cuda->blas = NULL;
        cuda_replace(cuda, VARIANT_BLAS, "%s", refusal.message);
        return;
    }
    cuda->workspace_bytes = cuda_workspace_bytes(cuda->properties.major);
    cuda->workspace = cuda_scratch(cuda, cuda->workspace_bytes, 1);
}

void blas_stop(struct cuda_backend *cuda)
{
    if (cuda->blas)
        cublasLtDestroy(cuda->blas);
}

static cudaDataType blas_type(enum dtype dtype)
{
    return dtype == DTYPE_FLOAT32 ? CUDA_R_32F : dtype == DTYPE_FLOAT16 ? CUDA_R_16F : CUDA_R_16BF;
}

#define SET_ATTRIBUTE(cuda, problem, name, value) \
    BLAS_TRY(cuda, cublasLtMatmulDescSetAttribute(&(problem)->operation, name, &(value), sizeof(value)))

bool blas_has_vector_scales(const struct cuda_backend *cuda)
{
    return MIN(cublasLtGetVersion(), (size_t)CUBLAS_VERSION) >= VECTOR_SCALES_SINCE &&
           cuda->properties.major == 9;
}

static void describe_fp8(struct cuda_backend *cuda, enum linear_method method, const struct linear_call *call,
                         struct blas_problem *problem)
{
    const int8_t fast = 1;
    if (method != METHOD_FP8_SPANS) /* whose sums leave the tensor cores after each span anyway */
        SET_ATTRIBUTE(cuda, problem, CUBLASLT_MATMUL_DESC_FAST_ACCUM, fast);
    if (method == METHOD_FP8_RESCALED)
        return;
    const void *const scales[] = {call->weight->matrix.scales, cuda->rounded.scales};
    SET_ATTRIBUTE(cuda, problem, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, scales[0]);
    SET_ATTRIBUTE(cuda, problem, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, scales[1]);
#if CUBLAS_VERSION >= VECTOR_SCALES_SINCE
    const int32_t mode = method == METHOD_FP8_SPANS ? CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F
                                                    : CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
    SET_ATTRIBUTE(cuda, problem, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, mode);
    SET_ATTRIBUTE(cuda, problem, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, mode);
#endif
}

/* 8-bit rows are padded to whole groups, and the inputs' padding is zeros. */
static size_t operand_row_bytes(const struct cuda_backend *cuda, enum linear_method method, int32_t inputs)
{
    return method_is_eight_bit(method) ? quantize_row_bytes(WEIGHT_FP8, inputs)
                                       : inputs * dtype_size(cuda->base.weight_dtype);
}

static void describe(struct cuda_backend *cuda, enum linear_method method, const struct linear_call *call,
                     struct blas_problem *problem)
{
    struct weight_shape shape = call->weight->matrix.shape;
    bool is_int8 = method == METHOD_INT8;
    bool is_fp8 = method_is_eight_bit(method) && !is_int8;
    cudaDataType type = is_int8 ? CUDA_R_8I : is_fp8 ? CUDA_R_8F_E4M3 : blas_type(cuda->base.weight_dtype);
    int32_t rows = method_rows(method, call->rows);
    int32_t outputs = linear_outputs_at_once(cuda, method, call);
    int32_t inputs =
        is_int8 || is_fp8 ? (int32_t)operand_row_bytes(cuda, method, shape.inputs) : shape.inputs;
    const int32_t transposed = CUBLAS_OP_T;
    BLAS_TRY(cuda,
             cublasLtMatmulDescInit(&problem->operation, is_int8 ? CUBLAS_COMPUTE_32I : CUBLAS_COMPUTE_32F,
                                    is_int8 ? CUDA_R_32I : CUDA_R_32F));
    SET_ATTRIBUTE(cuda, problem, CUBLASLT_MATMUL_DESC_TRANSA, transposed);
    if (is_fp8)
        describe_fp8(cuda, method, call, problem);
    BLAS_TRY(cuda, cublasLtMatrixLayoutInit(&problem->weight, type, inputs, outputs, inputs));
    BLAS_TRY(cuda, cublasLtMatrixLayoutInit(&problem->in, type, inputs, rows, inputs));
    BLAS_TRY(cuda, cublasLtMatrixLayoutInit(&problem->out, is_int8 ? CUDA_R_32I : blas_type(call->out_dtype),
                                            outputs, rows, is_int8 ? outputs : shape.outputs));
}

void blas_multiply(struct cuda_backend *cuda, const struct linear_plan *plan, const struct linear_call *call,
                   const void *weight, void *out)
{
    const float factor = plan->method == METHOD_FP8_RESCALED ? UNSCALED_ALPHA : 1;
    const int32_t one = 1;
    const int32_t zero = 0; /* also as a float */
    const void *alpha = plan->method == METHOD_INT8 ? (const void *)&one : &factor;
    struct blas_problem problem;
    describe(cuda, plan->method, call, &problem);
    BLAS_TRY(cuda, cublasLtMatmul(cuda->blas, &problem.operation, alpha, weight, &problem.weight,
                                  method_is_eight_bit(plan->method) ? cuda->rounded.codes : call->in,
                                  &problem.in, &zero, out, &problem.out, out, &problem.out, &plan->algorithm,
                                  cuda->workspace, cuda->workspace_bytes, cuda->stream));
}

int blas_list_plans(struct cuda_backend *cuda, enum linear_method method, const struct linear_call *call,
                    uint32_t alignment, struct linear_plan *plans)
{
    if (cuda->failed)
        return 0;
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
    BLAS_TRY(cuda, cublasLtMatmulAlgoGetHeuristic(cuda->blas, &problem.operation, &problem.weight,
                                                  &problem.in, &problem.out, &problem.out, &preference,
                                                  BLAS_CANDIDATES, results, &found));
    struct error refusal;
    if (cuda_forgive(cuda, &refusal))
        return 0;
    int count = 0;
    for (int i = 0; i < found; i++) {
        if (results[i].state == CUBLAS_STATUS_SUCCESS)
            plans[count++] = (struct linear_plan){method, alignment, .algorithm = results[i].algo};
    }
    return count;
}
