/* The double of cuBLASLt. It multiplies column-major matrices, and holds the caller to what it told the
 * heuristic: the shape, the alignment and the workspace. */
#include <cublasLt.h>

#include <algorithm>
#include <vector>

#include "tests/cuda_host/harness.h"

using namespace harness;

struct cublasLtContext {
    int device;
};

namespace
{

/* What the double keeps inside the library's opaque structs. */

struct layout {
    dtype type;
    int32_t rows, columns, stride;
};

struct operation {
    int32_t transpose_a;
};

struct preference {
    uint64_t workspace_bytes;
    uint32_t reductions;
    uint32_t alignments[4]; /* of A, B, C and D */
};

struct algorithm {
    int32_t m, n, k;
    dtype out_type;
    bool rounds_halfway; /* split-K that sums in the output's type */
    preference promised;
};

template <typename Content, typename Opaque> Content read(const Opaque *opaque)
{
    static_assert(sizeof(Content) <= sizeof(Opaque));
    Content content;
    memcpy(&content, opaque, sizeof content);
    return content;
}

template <typename Content, typename Opaque> cublasStatus_t write(Opaque *opaque, const Content &content)
{
    static_assert(sizeof(Content) <= sizeof(Opaque));
    memcpy(opaque, &content, sizeof content);
    return CUBLAS_STATUS_SUCCESS;
}

template <typename Value> void set_exactly(Value &target, const void *source, size_t bytes)
{
    REQUIRE(bytes == sizeof target, "a cuBLASLt attribute of %zu bytes is given as %zu", sizeof target,
            bytes);
    memcpy(&target, source, bytes);
}

size_t bytes_of(const layout &matrix)
{
    return ((size_t)(matrix.columns - 1) * matrix.stride + matrix.rows) * dtype_size(matrix.type);
}

algorithm check_problem(cublasLtMatmulDesc_t description, const layout &a, const layout &b, const layout &c,
                        const layout &d)
{
    REQUIRE(read<operation>(description).transpose_a == CUBLAS_OP_T, "only cuBLASLt's TN form has a double");
    REQUIRE(a.rows == b.rows && d.rows == a.columns && d.columns == b.columns &&
                memcmp(&c, &d, sizeof c) == 0,
            "column-major shapes do not fit: [%d, %d]^T x [%d, %d] = [%d, %d]", a.rows, a.columns, b.rows,
            b.columns, d.rows, d.columns);
    REQUIRE(a.type == b.type && (d.type == a.type || d.type == DTYPE_FLOAT32),
            "cuBLASLt does not multiply %s by %s into %s", dtype_name(a.type), dtype_name(b.type),
            dtype_name(d.type));
    return {d.rows, d.columns, a.rows, d.type, false, {}};
}

void widen_column(float *target, const void *data, const layout &matrix, size_t column)
{
    const uint16_t *narrow = (const uint16_t *)data + column * matrix.stride;
    if (matrix.type == DTYPE_FLOAT32)
        std::copy_n((const float *)data + column * matrix.stride, matrix.rows, target);
    else if (matrix.type == DTYPE_FLOAT16)
        std::transform(narrow, narrow + matrix.rows, target,
                       [](uint16_t bits) { return widen_float16(bits); });
    else
        std::transform(narrow, narrow + matrix.rows, target,
                       [](uint32_t bits) { return float_from_bits(bits << 16); });
}

float dot(const float *left, const float *right, size_t count)
{
    constexpr size_t WAYS = 16;
    float sums[WAYS] = {};
    size_t i = 0;
    for (; i + WAYS <= count; i += WAYS) {
        for (size_t way = 0; way < WAYS; way++)
            sums[way] += left[i + way] * right[i + way];
    }
    float sum = 0;
    for (; i < count; i++)
        sum += left[i] * right[i];
    for (float part : sums)
        sum += part;
    return sum;
}

void multiply(const algorithm &chosen, float alpha, const void *a, const layout &a_layout, const void *b,
              const layout &b_layout, void *d, const layout &d_layout)
{
    size_t k = chosen.k;
    size_t split = chosen.rounds_halfway ? k / 2 : 0;
    std::vector<float> left(k);
    std::vector<float> right(k * chosen.n);
    for (size_t column = 0; column < (size_t)chosen.n; column++)
        widen_column(&right[column * k], b, b_layout, column);
    for (size_t row = 0; row < (size_t)chosen.m; row++) {
        widen_column(left.data(), a, a_layout, row);
        for (size_t column = 0; column < (size_t)chosen.n; column++) {
            size_t index = column * d_layout.stride + row;
            float sum = alpha * dot(&left[split], &right[column * k + split], k - split);
            if (split > 0) {
                dtype_store(d, d_layout.type, index, alpha * dot(left.data(), &right[column * k], split));
                sum += dtype_load(d, d_layout.type, index);
            }
            dtype_store(d, d_layout.type, index, sum);
        }
    }
}

} // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t *lightHandle)
{
    require_no_capture("cublasLtCreate");
    *lightHandle = new cublasLtContext{current_device()};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t lightHandle)
{
    synchronize_device("cublasLtDestroy");
    delete lightHandle;
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasLtGetStatusString(cublasStatus_t status)
{
    return status == CUBLAS_STATUS_SUCCESS ? "success" : "failure";
}

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t matLayout, size_t, cudaDataType type,
                                                 uint64_t rows, uint64_t cols, int64_t ld)
{
    REQUIRE(type == CUDA_R_32F || type == CUDA_R_16F || type == CUDA_R_16BF, "type %d has no double", type);
    REQUIRE(rows > 0 && cols > 0 && ld >= (int64_t)rows,
            "a column-major matrix is empty, or its columns overlap");
    dtype element = type == CUDA_R_32F ? DTYPE_FLOAT32 : type == CUDA_R_16F ? DTYPE_FLOAT16 : DTYPE_BFLOAT16;
    return write(matLayout, layout{element, (int32_t)rows, (int32_t)cols, (int32_t)ld});
}

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t matmulDesc, size_t,
                                               cublasComputeType_t computeType, cudaDataType_t scaleType)
{
    REQUIRE(computeType == CUBLAS_COMPUTE_32F && scaleType == CUDA_R_32F, "sums and scales must be float32");
    return write(matmulDesc, operation{CUBLAS_OP_N});
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc,
                                              cublasLtMatmulDescAttributes_t attr, const void *buf,
                                              size_t sizeInBytes)
{
    REQUIRE(attr == CUBLASLT_MATMUL_DESC_TRANSA, "matmul attribute %d has no double", attr);
    auto content = read<operation>(matmulDesc);
    set_exactly(content.transpose_a, buf, sizeInBytes);
    return write(matmulDesc, content);
}

cublasStatus_t cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t pref, size_t)
{
    return write(pref, preference{0, CUBLASLT_REDUCTION_SCHEME_MASK, {256, 256, 256, 256}});
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                    cublasLtMatmulPreferenceAttributes_t attr,
                                                    const void *buf, size_t sizeInBytes)
{
    auto content = read<preference>(pref);
    if (attr == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
        set_exactly(content.workspace_bytes, buf, sizeInBytes);
    else if (attr == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
        set_exactly(content.reductions, buf, sizeInBytes);
    else if (attr >= CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES &&
             attr <= CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES)
        set_exactly(content.alignments[attr - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES], buf, sizeInBytes);
    else
        violation("preference %d has no double", attr);
    return write(pref, content);
}

/* The first result is unusable, as the library's may be. Small problems get a choice, and large ones none,
 * because the caller times whatever it can choose from. */
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t operationDesc,
                                              cublasLtMatrixLayout_t Adesc, cublasLtMatrixLayout_t Bdesc,
                                              cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
                                              cublasLtMatmulPreference_t preference, int requestedAlgoCount,
                                              cublasLtMatmulHeuristicResult_t heuristicResultsArray[],
                                              int *returnAlgoCount)
{
    algorithm found = check_problem(operationDesc, read<layout>(Adesc), read<layout>(Bdesc),
                                    read<layout>(Cdesc), read<layout>(Ddesc));
    found.promised = read<::preference>(preference);
    found.rounds_halfway = (found.promised.reductions & ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) != 0;
    *returnAlgoCount = std::min(requestedAlgoCount, (int64_t)found.m * found.n * found.k < 1 << 18 ? 3 : 2);
    for (int i = 0; i < *returnAlgoCount; i++) {
        cublasLtMatmulHeuristicResult_t &result = heuristicResultsArray[i];
        result = {};
        result.state =
            i == 0 && *returnAlgoCount > 1 ? CUBLAS_STATUS_NOT_SUPPORTED : write(&result.algo, found);
        result.workspaceSize = found.promised.workspace_bytes;
    }
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc,
                              const void *alpha, const void *A, cublasLtMatrixLayout_t Adesc, const void *B,
                              cublasLtMatrixLayout_t Bdesc, const void *beta, const void *C,
                              cublasLtMatrixLayout_t Cdesc, void *D, cublasLtMatrixLayout_t Ddesc,
                              const cublasLtMatmulAlgo_t *algo, void *workspace, size_t workspaceSizeInBytes,
                              cudaStream_t stream)
{
    const layout layouts[] = {read<layout>(Adesc), read<layout>(Bdesc), read<layout>(Cdesc),
                              read<layout>(Ddesc)};
    const void *const operands[] = {A, B, C, D};
    algorithm problem = check_problem(computeDesc, layouts[0], layouts[1], layouts[2], layouts[3]);
    auto chosen = read<algorithm>(algo);
    REQUIRE(lightHandle->device == current_device(), "a cuBLASLt handle is used on another device");
    REQUIRE(chosen.m == problem.m && chosen.n == problem.n && chosen.k == problem.k &&
                chosen.out_type == problem.out_type,
            "a cuBLASLt algorithm is used for a problem that it was not found for");
    REQUIRE(workspaceSizeInBytes >= chosen.promised.workspace_bytes && (uintptr_t)workspace % 256 == 0 &&
                is_device(workspace, workspaceSizeInBytes),
            "cuBLASLt's workspace is misaligned, or smaller than promised");
    for (int i = 0; i < 4; i++) {
        REQUIRE(is_device(operands[i], bytes_of(layouts[i])), "cuBLASLt's matrix %c overruns its allocation",
                'A' + i);
        REQUIRE(((uintptr_t)operands[i] | layouts[i].stride * dtype_size(layouts[i].type)) %
                        chosen.promised.alignments[i] ==
                    0,
                "cuBLASLt's matrix %c is misaligned for what the heuristic was told", 'A' + i);
    }
    REQUIRE(*(const float *)beta == 0, "a beta other than 0 has no double");
    trace("a cuBLASLt product");
    enqueue(stream, {[=, scale = *(const float *)alpha] {
                multiply(chosen, scale, A, layouts[0], B, layouts[1], D, layouts[3]);
                return true;
            }});
    return CUBLAS_STATUS_SUCCESS;
}
