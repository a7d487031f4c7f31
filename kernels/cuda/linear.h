/* What the files of linear layers share: linear.c runs a plan, linear_plans.c chooses it, linear_blas.c
 * speaks to cuBLASLt, and linear_quantized.c has the methods that multiply a quantized weight as it is. */
#pragma once

#include "kernels/cuda/backend.h"

enum {
    BLAS_CANDIDATES = 8,
};

enum linear_method {
    METHOD_NONE,
    METHOD_THIN,
    METHOD_PIPELINED, /* dequantizes in registers */
    METHOD_BLAS,
    METHOD_ORDERED,      /* the project's own kernel for any number of rows */
    METHOD_PLAIN,        /* the same without tensor cores */
    METHOD_FP8_SCALED,   /* cuBLASLt applies both vectors of scales, which it can only on Hopper */
    METHOD_FP8_RESCALED, /* a second kernel does */
    METHOD_FP8_SPANS,    /* cuBLASLt applies a scale for each ROUNDING_SPAN inputs, also only on Hopper */
    METHOD_INT8,         /* cuBLASLt gives int32 sums, and a second kernel scales them */
};

/* Keeps a sum of unscaled FP8 products within float16's range. */
#define UNSCALED_ALPHA 0x1p-16F

struct linear_plan {
    enum linear_method method;
    uint32_t alignment; /* of the activations it was made for */
    cublasLtMatmulAlgo_t algorithm;
    int32_t tile_rows, splits; /* of the pipelined product */
};

struct linear_shape {
    struct weight_shape shape;
    struct linear_plan (*plans)[2]; /* [rows][whether the output is float32] */
};

struct linear_call {
    const struct weight *weight;
    const void *in;       /* in the order of the weight's columns */
    const void *original; /* the caller's, which differs if the weight reorders its inputs */
    void *out;
    enum dtype out_dtype;
    int32_t rows;
    bool gated; /* the weight is, and the gate is wanted */
};

static inline enum rounding method_rounding(enum linear_method method)
{
    return method == METHOD_FP8_SCALED || method == METHOD_FP8_RESCALED ? ROUNDING_FP8_ROWS
           : method == METHOD_FP8_SPANS                                 ? ROUNDING_FP8_SPANS
           : method == METHOD_INT8                                      ? ROUNDING_INT8_ROWS
                                                                        : ROUNDING_NONE;
}

static inline bool method_is_eight_bit(enum linear_method method)
{
    return method_rounding(method) != ROUNDING_NONE;
}

static inline bool method_is_blas(enum linear_method method)
{
    return method == METHOD_BLAS || method_is_eight_bit(method);
}

/* The rows that cuBLASLt takes. With scales for spans it needs a multiple of four, and the pipelined product
 * takes the rest. */
static inline int32_t method_rows(enum linear_method method, int32_t rows)
{
    return method == METHOD_FP8_SPANS ? rows / 4 * 4 : rows;
}

/* The largest power of two that divides `value`, up to the most that a cuBLASLt algorithm can ask for. */
static inline uint32_t alignment_of(uintptr_t value)
{
    return 1U << __builtin_ctzl(value | 256);
}

static inline size_t linear_result_count(const struct linear_call *call)
{
    return (size_t)call->rows * (size_t)(call->weight->matrix.shape.outputs / (call->gated ? 2 : 1));
}

/* linear.c */

/* All outputs, or an even share of them if the method passes them through `cuda->stretch`. */
int32_t linear_outputs_at_once(const struct cuda_backend *cuda, enum linear_method method,
                               const struct linear_call *call);
struct thin_linear_arguments linear_thin_arguments(const struct linear_call *call);
void linear_run(struct cuda_backend *cuda, const struct linear_plan *plan, const struct linear_call *call);

/* linear_quantized.c */

enum {
    PIPELINED_CANDIDATES = 4,
};

bool pipelined_applies(const struct cuda_backend *cuda, const struct linear_call *call);
/* Writes up to PIPELINED_CANDIDATES plans, likeliest first, and returns how many. */
int pipelined_list_plans(const struct cuda_backend *cuda, const struct linear_call *call, uint32_t alignment,
                         struct linear_plan *plans);
void pipelined_run(struct cuda_backend *cuda, const struct linear_plan *plan, const struct linear_call *call);
bool eight_bit_applies(const struct cuda_backend *cuda, enum linear_method method,
                       const struct linear_call *call, uint32_t alignment);
/* product[rows, outputs], also of a gated weight. */
void eight_bit_run(struct cuda_backend *cuda, const struct linear_plan *plan, const struct linear_call *call,
                   char *product);

/* linear_plans.c */

bool linear_may_use(const struct cuda_backend *cuda, enum linear_method method);
/* During warm-up it runs the candidates, which spoils `call->out`. */
struct linear_plan linear_choose_plan(struct cuda_backend *cuda, const struct linear_call *call,
                                      uint32_t alignment);
/* The project's own kernel, which takes any call. */
struct linear_plan linear_own_plan(const struct cuda_backend *cuda, uint32_t alignment);

/* linear_blas.c */

void blas_start(struct cuda_backend *cuda);
void blas_stop(struct cuda_backend *cuda);
/* For rows and for spans. */
bool blas_has_vector_scales(const struct cuda_backend *cuda);
/* Writes up to BLAS_CANDIDATES plans, likeliest first, and returns how many. A refusal gives none. */
int blas_list_plans(struct cuda_backend *cuda, enum linear_method method, const struct linear_call *call,
                    uint32_t alignment, struct linear_plan *plans);
/* Multiplies by `weight`, which is `linear_outputs_at_once` rows of floats or of 8-bit codes. */
void blas_multiply(struct cuda_backend *cuda, const struct linear_plan *plan, const struct linear_call *call,
                   const void *weight, void *out);
