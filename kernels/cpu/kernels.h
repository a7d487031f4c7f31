/* The inner loops of the tuned back end: one table per instruction set, all made from the sources in simd/.
 *
 * Every output is one chain of operations in an order fixed by its own indexes. Vectors run across outputs,
 * never along a sum whose length the batch could change, so a row's bits do not depend on the rows beside it.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/types/activation.h"
#include "base/types/dtype.h"
#include "base/types/kv_page.h"
#include "base/types/quantize.h"
#include "kernels/cpu/kv_form.h"
#include "kernels/cpu/recurrence_kernels.h"

/* Weights are packed in panels of `panel_width` outputs. A product takes two panels, each followed in memory
 * by the panel that the next product takes.
 *
 * A floating-point panel is [words, panel_width]. A word is one float32, one float16, or a pair of bfloat16
 * for inputs 2i and 2i + 1.
 *
 * An integer panel starts with a header for each group: [panel_width] bfloat16 scales and, in int4, as many
 * bytes of zeros. From the next cache line on come the codes, as [words, panel_width] words of four bytes.
 * Word i has inputs 4i to 4i + 3. With 4-bit codes a row has half as many words: the low nibbles are the
 * first half of the outputs, and the high nibbles the second.
 *
 * A coded panel has a header for each span: [panel_width] float32 scales and as many bytes of zeros, or as
 * much of those as `quantize_span_bytes` says. In NVFP4, [panel_width] factors come before the headers. Its
 * codes are those of an integer panel if its kernel rounds the inputs, and otherwise [bytes of a row,
 * panel_width]. */
struct product {
    const char *in;   /* [rows, inputs] float32, or what the kernel's `prepare` made of each row */
    size_t in_stride; /* bytes */
    int32_t rows;
    int32_t inputs;
    const char *panels[2];   /* at the word of the first input */
    const char *headers[2];  /* at that of its group, or span */
    const float *factors[2]; /* NVFP4's */
    size_t panel_bytes;      /* from those words to the next product's */
    float *out;              /* [rows, 2 * panel_width] */
    size_t out_stride;       /* floats */
    int32_t scale_span;
    int32_t first_span; /* the inputs that are left in the first */
};

/* A group of inputs for an integer product. Each is about value * scale. */
struct input_group {
    int8_t values[QUANTIZE_GROUP];
    float scale;
    union {
        float negated_sum;  /* of `values` */
        float second_scale; /* for NVFP4, where `scale` is only the first half's */
    };
    int32_t starts[2]; /* of the sums with unsigned codes; two if a group is summed in halves */
};

struct matrix_kernel {
    void (*multiply)(const struct product *product);
    /* NULL if it takes float32. Else it fills `group_bytes` for each QUANTIZE_GROUP inputs, padding with
     * zeros. */
    void (*prepare)(void *out, const float *in, size_t count);
    size_t group_bytes;
    int32_t panel_width;
    int32_t tile_rows;
    bool signed_codes; /* int8 codes are stored less their zero */
};

static inline size_t panel_group_header_bytes(enum weight_format format, size_t panel_width)
{
    return panel_width * (format == WEIGHT_INT4 ? 3 : 2);
}

static inline size_t panel_codes_offset(enum weight_format format, size_t panel_width, size_t groups)
{
    return ROUND_UP(groups * panel_group_header_bytes(format, panel_width), 64);
}

/* Where a coded panel's header for a span begins. */
static inline size_t panel_span_offset(enum weight_format format, size_t panel_width, size_t span)
{
    return (quantize_factor_bytes(format) + span * quantize_span_bytes(format)) * panel_width;
}

/* The integer kernels round NF4's values to so many steps in 1. Of all that fit a byte, these move them
 * least. */
#define NF4_STEPS 112

/* `vector_load_fp8` gives values that are so many times too small. */
#define FP8_LOAD_DIVISOR 256.0F

enum {
    MAX_PANEL_WIDTH = 32,
    TILE_ROWS = 6,
    /* Codes are widened so many inputs at a time, which may pass the end of a panel. */
    TURN_INPUTS = 8,
    /* Attention takes a sequence in spans of this many positions, each with a softmax of its own. */
    SPAN_TOKENS = 256,
    CHUNK_TOKENS = 64, /* of a span, at a time */
    /* From one query's scores to the next. It is odd in cache lines, so that queries spread over the sets. */
    SCORES_STRIDE = SPAN_TOKENS + 16,
    SPAN_MAX_QUERIES = 16 * TILE_ROWS,
    /* Heads are padded to a multiple of this in the KV pool. */
    HEAD_ALIGNMENT = 16,
    /* The forms of one head in one page: its keys', and then its values'. */
    HEAD_FORMS = 2 * KV_PAGE_TOKENS,
};

/* One KV head in the pages of a span. In a page, a head has its keys as [padded size, KV_PAGE_TOKENS] and
 * then its values as [KV_PAGE_TOKENS, padded size]. */
struct span_pages {
    const char *head; /* in page 0 */
    const int32_t *pages;
    int32_t count; /* that any query sees */
};

/* Of some queries, over one span or several. */
struct span_results {
    float *sums;   /* [count, padded size] of weight * value */
    float *peaks;  /* [count] the largest score, before scaling */
    float *totals; /* [count] of weight = exp((score - peak) * scale) */
};

/* Queries of one KV head against one span. */
struct span {
    const float *queries;   /* [count, head size] */
    const int32_t *lengths; /* [count] ascending, from 1: how many positions of the span each query sees */
    const int32_t *expired; /* [count] less this many of the first, where it is above 0; it may be all */
    int32_t count;
    int32_t head_size;
    int32_t padded_size;    /* of a value */
    int32_t values_in_keys; /* as in `struct attention_shape` */
    float scale;
    float cap; /* as in `struct attention_rule` */
    struct span_pages own;
    struct span_pages next; /* that this thread will want, to be fetched meanwhile; may have none */
    size_t page_bytes;      /* from one page to the next */
    const kv_form *forms;   /* of the head in page 0; NULL if all in the span are plain */
    size_t page_forms;      /* from one page's to the next's */
    float *widened;         /* scratch, [CHUNK_TOKENS, padded size] */
    float *scores;          /* scratch, [count, SCORES_STRIDE] */
    struct span_results results;
};

/* Some queries of one head, against all the keys of their run. Strides are in floats. */
struct whole_head {
    const float *queries;
    const float *keys;
    const float *values;
    size_t stride; /* of those three */
    float *out;
    size_t out_stride;
    int32_t count;  /* of queries */
    int32_t length; /* of the run */
    int32_t head_size;
    float scale;
    float *scratch; /* [whole_span_scratch] */
};

static inline size_t whole_head_scratch(int32_t length, int32_t head_size)
{
    size_t size = ROUND_UP((size_t)head_size, MAX_PANEL_WIDTH);
    return (2 * size + TILE_ROWS) * ROUND_UP((size_t)length, MAX_PANEL_WIDTH) + TILE_ROWS * size;
}

/* A few rows against a row-major matrix of an adapter. Strides are in elements. */
struct thin_product {
    const float *in;
    size_t in_stride;
    int32_t rows;
    const char *matrix; /* [lines, columns] */
    enum dtype dtype;   /* float32 or float16 */
    size_t stride;
    int32_t lines;
    size_t columns;
    float scale;
    const float *factors; /* these two: NULL, or [columns] */
    const float *shifts;
    float *out;
    size_t out_stride;
};

/* An indexer's scores of some keys, as `struct indexer_rows` defines them. */
struct key_scoring {
    const float *keys; /* [count, key_stride], which may be read up to a multiple of TILE_ROWS */
    size_t key_stride;
    int32_t count;
    size_t size;
    const float *queries; /* [size, heads] */
    const float *weights; /* [heads] */
    size_t heads;         /* padded with zeros to a multiple of MAX_PANEL_WIDTH */
    float *scores;        /* [count], which may be written as far as keys are read */
};

struct cpu_kernels {
    struct matrix_kernel matrix[DTYPE_BFLOAT16 + 1]; /* by the weights' dtype */
    struct matrix_kernel coded[WEIGHT_FORMAT_COUNT]; /* by format */

    /* Indexed by the pool's dtype. */
    void (*attend[DTYPE_FP8 + 1])(const struct span *span);
    /* Makes `merged` cover the positions of `latest` too. */
    void (*merge_span)(struct span_results merged, struct span_results latest, size_t count,
                       size_t padded_size, float scale);
    void (*attend_whole)(const struct whole_head *head);

    /* out = scale * an entry's elements. `count` is a multiple of ENTRY_ALIGNMENT. */
    void (*widen)(float *out, const char *elements, enum dtype dtype, size_t count, float scale);
    void (*score_keys)(const struct key_scoring *scoring);
    /* Turns the first `length` scores of each query into weights, and fills the results' peaks and totals. */
    void (*weigh)(struct span_results results, float *scores, int32_t queries, size_t stride, size_t length,
                  float scale);
    /* Adds one more value to each of `count` softmaxes, whose results have a single sum. */
    void (*fold_gated)(struct span_results results, const float *values, const float *gates, size_t count);
    /* out = the sum of factors[i] * in[i * stride...] over the `parts`. With one part, `out` may be `in`. */
    void (*combine)(float *out, const float *in, size_t stride, const float *factors, size_t parts,
                    size_t count);

    void (*convolve)(const struct convolution *convolution);
    void (*scan)(const struct head_scan *scan);

    /* out[rows, lines] = scale * in[rows, columns] x matrix^T */
    void (*shrink)(const struct thin_product *product);
    /* out[rows, columns] = factors * (out + in[rows, lines] x matrix) + shifts */
    void (*expand)(const struct thin_product *product);

    /* residual += addend; out = residual / rms(residual) * scale */
    void (*add_and_normalize)(float *out, float *residual, const float *addend, const float *scale,
                              float epsilon, size_t count);
    /* values = values / rms(values) * scale */
    void (*normalize)(float *values, const float *scale, float epsilon, size_t count);
    float (*sum_of_squares)(const float *values, size_t count);
    void (*subtract_mean)(float *out, const float *in, size_t count);
    void (*add)(float *values, const float *addend, size_t count);
    /* out = activation(gate) * up, or without `up` if it is NULL. `out` may be `gate`. */
    void (*gate)(float *out, const float *gate, const float *up, size_t count, enum activation activation);
    void (*activate)(float *values, size_t count, enum activation activation);
    /* values = limit * tanh(values / limit) */
    void (*cap)(float *values, size_t count, float limit);
    /* totals += exact_grid_units(sums) */
    void (*add_grid_units)(double *totals, const float *sums, size_t count);
    void (*to_float16)(uint16_t *out, const float *in, size_t count);

    /* These three skip NaNs. The largest of nothing is minus infinity. */
    float (*largest)(const float *values, size_t count);
    /* The sum of exp((value - peak) * scale). */
    double (*sum_exponentials)(const float *values, size_t count, float peak, float scale);
    /* Writes the indexes of the values that are at least `floor`, in order, and returns how many. */
    size_t (*find_at_least)(int32_t *indexes, const float *values, size_t count, float floor);
    /* bounds[i] >= logits[i] * scale + the noise of token `first_token` + i, but for rounding; minus infinity
     * if the logit is below `floor`. */
    void (*bound_scores)(float *bounds, const float *logits, int32_t count, float floor, float scale,
                         uint64_t stream, int32_t first_token);
};

struct integer_kernels {
    struct matrix_kernel matrix[WEIGHT_INT4 + 1];    /* by format */
    struct matrix_kernel coded[WEIGHT_FORMAT_COUNT]; /* likewise; empty for those with FP8 codes */
};

/* All that one CPU runs. */
struct kernel_set {
    const char *name;
    const struct cpu_kernels *floats;
    const struct integer_kernels *integers;   /* may be NULL */
    const struct matrix_kernel *bfloat16_dot; /* may be NULL; it rounds its inputs to bfloat16 */
};

extern const struct cpu_kernels cpu_kernels_avx2;
extern const struct cpu_kernels cpu_kernels_avx512;
extern const struct cpu_kernels cpu_kernels_neon;
extern const struct integer_kernels cpu_kernels_avx2_integer;
extern const struct integer_kernels cpu_kernels_avx512_vnni;
extern const struct integer_kernels cpu_kernels_neon_dot;
extern const struct matrix_kernel cpu_kernels_avx512_bf16;
