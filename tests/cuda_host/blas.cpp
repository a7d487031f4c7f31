/* The double of cuBLASLt. It multiplies column-major matrices, and holds the caller to what it told the
 * heuristic: the shape, the alignment and the workspace. 8-bit products are held to the manual's rules for
 * the imitated GPU.
 *
 * TRIREME_HARNESS_BLAS_FAULT=no_algorithms makes the heuristic fail, =refusal makes every product fail, and
 * =odd_refusal only those of a row count that is no power of two. With =wrong, products leave out half their
 * inputs. */
#include <cublasLt.h>

#include <algorithm>
#include <vector>

#include "base/numbers.h"
#include "tests/cuda_host/harness.h"

using namespace harness;

struct cublasLtContext {
    int device;
};

namespace
{

/* What the double keeps inside the library's opaque structs. */

struct layout {
    dtype type; /* of integers, the float of their size */
    int32_t rows, columns, stride;
    int32_t is_integer;
};

struct operation {
    int32_t transpose_a;
    int32_t scale_modes[2]; /* of A and B */
    const float *scales[2];
    int8_t fast_sums;
    bool is_integer;
};

struct preference {
    uint64_t workspace_bytes;
    uint32_t reductions;
    uint32_t alignments[4]; /* of A, B, C and D */
};

struct algorithm {
    int32_t m, n, k;
    dtype in_type, out_type;
    int32_t scale_mode;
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

/* CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F, CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F and the first of their
 * two attributes, which older headers lack. */
constexpr int32_t VECTOR_SCALES = 3;
constexpr int32_t SPAN_SCALES = 4;
constexpr size_t SPAN = 128;
constexpr int A_SCALE_MODE = 31;

int capability()
{
    cudaDeviceProp properties = {};
    cudaGetDeviceProperties(&properties, current_device());
    return properties.major * 10 + properties.minor;
}

void check_fp8(const operation &form, const layout &a, const layout &b, const layout &d)
{
    REQUIRE(capability() >= 89, "an FP8 product needs compute capability 8.9");
    for (const layout &matrix : {a, b, d})
        REQUIRE((matrix.rows | matrix.stride) * dtype_size(matrix.type) % 16 == 0,
                "the columns of an FP8 product must be multiples of 16 bytes");
    REQUIRE(form.scale_modes[0] == form.scale_modes[1], "A and B must be scaled alike");
    if (form.scale_modes[0] == 0) {
        REQUIRE(!form.scales[0] && !form.scales[1], "scalar scales have no double");
        return;
    }
    bool has_spans = form.scale_modes[0] == SPAN_SCALES;
    REQUIRE(!has_spans || ((d.rows | d.columns) % 4 == 0 && !form.fast_sums),
            "with scales for spans, M and N must be multiples of 4, and sums cannot be fast");
    size_t spans = has_spans ? DIVIDE_UP(a.rows, SPAN) : 1;
    REQUIRE((form.scale_modes[0] == VECTOR_SCALES || has_spans) && capability() == 90 &&
                cublasLtGetVersion() >= 120900,
            "vectors of scales need compute capability 9.0 and cuBLAS 12.9");
    for (int i = 0; i < 2; i++)
        REQUIRE((uintptr_t)form.scales[i] % 16 == 0 &&
                    is_device(form.scales[i], spans * (i ? b : a).columns * sizeof(float)),
                "the scales of cuBLASLt's matrix %c are misaligned, or too few", 'A' + i);
}

algorithm check_problem(cublasLtMatmulDesc_t description, const layout &a, const layout &b, const layout &c,
                        const layout &d)
{
    auto form = read<operation>(description);
    REQUIRE(form.transpose_a == CUBLAS_OP_T, "only cuBLASLt's TN form has a double");
    REQUIRE(a.rows == b.rows && d.rows == a.columns && d.columns == b.columns &&
                memcmp(&c, &d, sizeof c) == 0,
            "column-major shapes do not fit: [%d, %d]^T x [%d, %d] = [%d, %d]", a.rows, a.columns, b.rows,
            b.columns, d.rows, d.columns);
    REQUIRE(a.type == b.type && d.type != DTYPE_FP8 &&
                (d.type == a.type || d.type == DTYPE_FLOAT32 || a.type == DTYPE_FP8),
            "cuBLASLt does not multiply %s by %s into %s", dtype_name(a.type), dtype_name(b.type),
            dtype_name(d.type));
    for (const layout &matrix : {a, b, d})
        REQUIRE(matrix.is_integer == form.is_integer &&
                    (!form.is_integer || (matrix.rows | matrix.stride) % 4 == 0),
                "an integer product needs integer matrices, with columns that are multiples of 4");
    if (a.type == DTYPE_FP8 && !form.is_integer)
        check_fp8(form, a, b, d);
    else
        REQUIRE(!form.fast_sums && !form.scales[0] && !form.scales[1],
                "scales and fast sums are only for FP8");
    return {d.rows, d.columns, a.rows, a.type, d.type, form.scale_modes[0], false, {}};
}

void widen_column(float *target, const void *data, const layout &matrix, size_t column)
{
    const uint16_t *narrow = (const uint16_t *)data + column * matrix.stride;
    if (matrix.is_integer)
        std::copy_n((const int8_t *)data + column * matrix.stride, matrix.rows, target);
    else if (matrix.type == DTYPE_FLOAT32)
        std::copy_n((const float *)data + column * matrix.stride, matrix.rows, target);
    else if (matrix.type == DTYPE_FP8)
        dtype_convert(target, DTYPE_FLOAT32, (const char *)data + column * matrix.stride, DTYPE_FP8,
                      matrix.rows);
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

void multiply(const algorithm &chosen, const operation &form, float alpha, const void *a,
              const layout &a_layout, const void *b, const layout &b_layout, void *d, const layout &d_layout)
{
    size_t k = chosen.k;
    size_t split = chosen.rounds_halfway && !form.is_integer ? k / 2 : 0;
    size_t span = chosen.scale_mode == SPAN_SCALES ? SPAN : k;
    bool is_wrong = has_fault("BLAS", "wrong");
    std::vector<float> left(k);
    std::vector<float> right(k * chosen.n);
    for (size_t column = 0; column < (size_t)chosen.n; column++)
        widen_column(&right[column * k], b, b_layout, column);
    for (size_t row = 0; row < (size_t)chosen.m; row++) {
        widen_column(left.data(), a, a_layout, row);
        for (size_t column = 0; column < (size_t)chosen.n; column++) {
            size_t index = column * d_layout.stride + row;
            auto sum_between = [&](size_t first, size_t end) {
                float sum = 0;
                for (size_t part = first / span; first < end; first = ++part * span) {
                    float scale = chosen.scale_mode ? form.scales[0][part * chosen.m + row] *
                                                          form.scales[1][part * chosen.n + column]
                                                    : 1;
                    size_t count = std::min(end, (part + 1) * span) - first;
                    sum += alpha * scale *
                           dot(&left[first], &right[column * k + first], count / (is_wrong ? 2 : 1));
                }
                return sum;
            };
            float sum = sum_between(split, k);
            if (split > 0) {
                dtype_store(d, d_layout.type, index, sum_between(0, split));
                sum += dtype_load(d, d_layout.type, index);
            }
            if (form.is_integer)
                ((int32_t *)d)[index] = (int32_t)sum;
            else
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

size_t cublasLtGetVersion()
{
    return setting("TRIREME_HARNESS_CUBLAS_VERSION", CUBLAS_VERSION);
}

const char *cublasLtGetStatusString(cublasStatus_t status)
{
    return status == CUBLAS_STATUS_SUCCESS ? "success" : "the requested functionality is not supported";
}

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t matLayout, size_t, cudaDataType type,
                                                 uint64_t rows, uint64_t cols, int64_t ld)
{
    bool is_integer = type == CUDA_R_8I || type == CUDA_R_32I;
    REQUIRE(is_integer || type == CUDA_R_32F || type == CUDA_R_16F || type == CUDA_R_16BF ||
                type == CUDA_R_8F_E4M3,
            "type %d has no double", type);
    REQUIRE(rows > 0 && cols > 0 && ld >= (int64_t)rows,
            "a column-major matrix is empty, or its columns overlap");
    dtype element = type == CUDA_R_32F || type == CUDA_R_32I ? DTYPE_FLOAT32
                    : type == CUDA_R_16F                     ? DTYPE_FLOAT16
                    : type == CUDA_R_16BF                    ? DTYPE_BFLOAT16
                                                             : DTYPE_FP8;
    return write(matLayout, layout{element, (int32_t)rows, (int32_t)cols, (int32_t)ld, is_integer});
}

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t matmulDesc, size_t,
                                               cublasComputeType_t computeType, cudaDataType_t scaleType)
{
    bool is_integer = computeType == CUBLAS_COMPUTE_32I;
    REQUIRE(is_integer ? scaleType == CUDA_R_32I
                       : computeType == CUBLAS_COMPUTE_32F && scaleType == CUDA_R_32F,
            "sums and scales must both be float32, or both int32");
    return write(matmulDesc, operation{CUBLAS_OP_N, {}, {}, 0, is_integer});
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc,
                                              cublasLtMatmulDescAttributes_t attr, const void *buf,
                                              size_t sizeInBytes)
{
    auto content = read<operation>(matmulDesc);
    if (attr == CUBLASLT_MATMUL_DESC_TRANSA)
        set_exactly(content.transpose_a, buf, sizeInBytes);
    else if (attr == CUBLASLT_MATMUL_DESC_FAST_ACCUM)
        set_exactly(content.fast_sums, buf, sizeInBytes);
    else if (attr == CUBLASLT_MATMUL_DESC_A_SCALE_POINTER || attr == CUBLASLT_MATMUL_DESC_B_SCALE_POINTER)
        set_exactly(content.scales[attr - CUBLASLT_MATMUL_DESC_A_SCALE_POINTER], buf, sizeInBytes);
    else if (attr == A_SCALE_MODE || attr == A_SCALE_MODE + 1)
        set_exactly(content.scale_modes[attr - A_SCALE_MODE], buf, sizeInBytes);
    else
        violation("matmul attribute %d has no double", attr);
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
    if (has_fault("BLAS", "no_algorithms") ||
        (found.in_type == DTYPE_FP8 && setting("TRIREME_HARNESS_NO_FP8_ALGORITHMS", 0)))
        return CUBLAS_STATUS_NOT_SUPPORTED;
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
                chosen.in_type == problem.in_type && chosen.out_type == problem.out_type &&
                chosen.scale_mode == problem.scale_mode,
            "a cuBLASLt algorithm is used for a problem that it was not found for");
    REQUIRE(workspaceSizeInBytes >= chosen.promised.workspace_bytes && (uintptr_t)workspace % 256 == 0 &&
                is_device(workspace, workspaceSizeInBytes),
            "cuBLASLt's workspace is misaligned, or smaller than promised");
    for (int i = 0; i < 4; i++) {
        REQUIRE(is_device(operands[i], bytes_of(layouts[i])), "cuBLASLt's matrix %c overruns its allocation",
                'A' + i);
        REQUIRE(problem.in_type != DTYPE_FP8 || (uintptr_t)operands[i] % 16 == 0,
                "matrix %c of an 8-bit product is misaligned", 'A' + i);
        REQUIRE(((uintptr_t)operands[i] | layouts[i].stride * dtype_size(layouts[i].type)) %
                        chosen.promised.alignments[i] ==
                    0,
                "cuBLASLt's matrix %c is misaligned for what the heuristic was told", 'A' + i);
    }
    auto form = read<operation>(computeDesc);
    float scale = form.is_integer ? (float)*(const int32_t *)alpha : *(const float *)alpha;
    REQUIRE(memcmp(beta, "\0\0\0", 4) == 0, "a beta other than 0 has no double");
    if (has_fault("BLAS", "refusal") ||
        (has_fault("BLAS", "odd_refusal") && __builtin_popcount(problem.n) > 1))
        return CUBLAS_STATUS_NOT_SUPPORTED;
    trace(problem.in_type != DTYPE_FP8        ? "a cuBLASLt product"
          : form.is_integer                   ? "an int8 product"
          : problem.scale_mode == SPAN_SCALES ? "an FP8 product with scales for spans"
          : problem.scale_mode                ? "an FP8 product with scales"
                                              : "an FP8 product without scales");
    enqueue(stream, {[=] {
                multiply(chosen, form, scale, A, layouts[0], B, layouts[1], D, layouts[3]);
                return true;
            }});
    return CUBLAS_STATUS_SUCCESS;
}
