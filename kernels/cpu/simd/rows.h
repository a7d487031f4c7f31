/* Kernels over one row of values. */
#pragma once

#include "kernels/cpu/simd/vector_math.h"
#include "kernels/noise.h"

INLINE void scale_by_rms(float *out, const float *in, vector squares, const float *scale, float epsilon,
                         size_t count)
{
    vector factor = vector_all(1 / sqrtf(vector_sum_lanes(squares) / (float)count + epsilon));
    for (size_t i = 0; i < count; i += LANES) {
        vector normal = vector_multiply(vector_load_some(in + i, count - i, 0), factor);
        vector_store_some(out + i, count - i,
                          vector_multiply(normal, vector_load_some(scale + i, count - i, 0)));
    }
}

static void add_and_normalize(float *out, float *residual, const float *addend, const float *scale,
                              float epsilon, size_t count)
{
    vector squares = vector_all(0);
    for (size_t i = 0; i < count; i += LANES) {
        vector sum = vector_add(vector_load_some(residual + i, count - i, 0),
                                vector_load_some(addend + i, count - i, 0));
        vector_store_some(residual + i, count - i, sum);
        squares = vector_fma(sum, sum, squares);
    }
    scale_by_rms(out, residual, squares, scale, epsilon, count);
}

INLINE vector squares_of(const float *values, size_t count)
{
    vector squares = vector_all(0);
    for (size_t i = 0; i < count; i += LANES) {
        vector x = vector_load_some(values + i, count - i, 0);
        squares = vector_fma(x, x, squares);
    }
    return squares;
}

static void normalize_row(float *values, const float *scale, float epsilon, size_t count)
{
    scale_by_rms(values, values, squares_of(values, count), scale, epsilon, count);
}

static float sum_of_squares(const float *values, size_t count)
{
    return vector_sum_lanes(squares_of(values, count));
}

static void subtract_mean(float *out, const float *in, size_t count)
{
    vector sums = vector_all(0);
    for (size_t i = 0; i < count; i += LANES)
        sums = vector_add(sums, vector_load_some(in + i, count - i, 0));
    float mean = vector_sum_lanes(sums) / (float)count;
    for (size_t i = 0; i < count; i++)
        out[i] = in[i] - mean;
}

static void add_row(float *restrict values, const float *restrict addend, size_t count)
{
    for (size_t i = 0; i < count; i++)
        values[i] += addend[i];
}

static void combine_rows(float *out, const float *in, size_t stride, const float *factors, size_t parts,
                         size_t count)
{
    for (size_t i = 0; i < count; i += LANES) {
        vector sum = vector_multiply(vector_load_some(in + i, count - i, 0), vector_all(factors[0]));
        for (size_t part = 1; part < parts; part++)
            sum = vector_fma(vector_load_some(in + part * stride + i, count - i, 0),
                             vector_all(factors[part]), sum);
        vector_store_some(out + i, count - i, sum);
    }
}

/* e^-x, kept finite. */
INLINE vector decay_of(vector x)
{
    return vector_exp(vector_subtract(vector_all(0), vector_max(x, vector_all(-87.0F))));
}

static void gate_row(float *out, const float *gate, const float *up, size_t count, enum activation activation)
{
    struct activation_terms terms = activation_terms_of(activation);
    for (size_t i = 0; i < count; i += LANES) {
        vector x = vector_load_some(gate + i, count - i, 0);
        vector slope = vector_fma(vector_multiply(x, vector_all(terms.cubic)), x, vector_all(terms.linear));
        x = vector_divide(x, vector_add(vector_all(1), decay_of(vector_multiply(x, slope))));
        vector_store_some(out + i, count - i,
                          up ? vector_multiply(x, vector_load_some(up + i, count - i, 0)) : x);
    }
}

static void cap_row(float *values, size_t count, float limit)
{
    for (size_t i = 0; i < count; i += LANES) {
        vector x = vector_load_some(values + i, count - i, 0);
        vector decay = decay_of(vector_multiply(x, vector_all(2 / limit)));
        vector one = vector_fma(x, vector_all(0), vector_all(1)); /* keeps a NaN visible */
        vector ratio = vector_divide(vector_subtract(one, decay), vector_add(one, decay));
        vector_store_some(values + i, count - i, vector_multiply(ratio, vector_all(limit)));
    }
}

/* x * P(x), where P is the normal distribution: max(x, 0) - |x| * P(-|x|). The polynomial is a fit of that
 * tail's logarithm up to 6, which leaves an error of 1.2e-7 at most. */
INLINE vector gelu_of(vector x)
{
    vector size = vector_max(x, vector_subtract(vector_all(0), x));
    vector below = vector_max(vector_subtract(vector_all(0), size), vector_all(-6));
    vector series = vector_fma(below, vector_all(1.92988336e-05F), vector_all(0.00050114901F));
    series = vector_fma(series, below, vector_all(0.00549571717F));
    series = vector_fma(series, below, vector_all(0.0368603805F));
    series = vector_fma(series, below, vector_all(-0.31811431F));
    series = vector_fma(series, below, vector_all(0.797915288F));
    series = vector_fma(series, below, vector_all(-0.693145856F));
    return vector_fma(below, vector_exp(series), vector_multiply(vector_add(x, size), vector_all(0.5F)));
}

static void activate_row(float *values, size_t count, enum activation activation)
{
    switch (activation) {
    case ACTIVATION_GELU:
        for (size_t i = 0; i < count; i += LANES)
            vector_store_some(values + i, count - i, gelu_of(vector_load_some(values + i, count - i, 0)));
        break;
    case ACTIVATION_RELU:
        for (size_t i = 0; i < count; i++)
            values[i] = values[i] < 0 ? 0 : values[i];
        break;
    case ACTIVATION_TANH:
        cap_row(values, count, 1);
        break;
    case ACTIVATION_SIGMOID:
        for (size_t i = 0; i < count; i += LANES) {
            vector x = vector_load_some(values + i, count - i, 0);
            vector one = vector_fma(x, vector_all(0), vector_all(1)); /* keeps a NaN visible */
            vector_store_some(values + i, count - i, vector_divide(one, vector_add(one, decay_of(x))));
        }
        break;
    case ACTIVATION_RELU_SQUARED:
        for (size_t i = 0; i < count; i++)
            values[i] = values[i] < 0 ? 0 : values[i] * values[i];
        break;
    default:
        gate_row(values, values, NULL, count, activation);
    }
}

static void to_float16(uint16_t *out, const float *in, size_t count)
{
    size_t i = 0;
    for (; i + LANES <= count; i += LANES)
        vector_store_float16(out + i, vector_load(in + i));
    if (i < count) {
        uint16_t lanes[LANES];
        vector_store_float16(lanes, vector_load_some(in + i, count - i, 0));
        memcpy(out + i, lanes, (count - i) * sizeof *out);
    }
}

static float largest(const float *values, size_t count)
{
    vector peak = vector_all(-INFINITY);
    for (size_t i = 0; i < count; i += LANES)
        peak = vector_max(vector_load_some(values + i, count - i, -INFINITY), peak);
    return vector_largest_lane(peak);
}

static double sum_exponentials(const float *values, size_t count, float peak, float scale)
{
    enum {
        FLOAT_SUM_LENGTH = 1024 /* short enough that small terms still count */
    };
    double total = 0;
    for (size_t start = 0; start < count; start += FLOAT_SUM_LENGTH) {
        vector sums = vector_all(0);
        for (size_t i = start; i < MIN(count, start + FLOAT_SUM_LENGTH); i += LANES) {
            vector below =
                vector_subtract(vector_load_some(values + i, count - i, -INFINITY), vector_all(peak));
            sums = vector_add(sums, vector_exp(vector_multiply(below, vector_all(scale))));
        }
        total += vector_sum_lanes(sums);
    }
    return total;
}

static size_t find_at_least(int32_t *indexes, const float *values, size_t count, float floor)
{
    size_t found = 0;
    for (size_t i = 0; i < count; i += LANES) {
        unsigned lanes = vector_at_least(vector_load_some(values + i, count - i, NAN), vector_all(floor));
        for (; lanes; lanes &= lanes - 1)
            indexes[found++] = (int32_t)i + __builtin_ctz(lanes);
    }
    return found;
}

/* The noise is at most -ln(uniform), and a float's bits, read as an integer, are a lower bound of its
 * logarithm. The compiler vectorizes this loop. */
static void bound_scores(float *restrict bounds, const float *restrict logits, int32_t count, float floor,
                         float scale, uint64_t stream, int32_t first_token)
{
    for (int32_t i = 0; i < count; i++) {
        float uniform = ((float)(int32_t)(noise_bits(stream, first_token + i) >> 1) + 0.25F) * 0x1p-31F;
        float most_noise =
            (float)(int32_t)(float_to_bits(1) - float_to_bits(uniform)) * (0.6931472F * 0x1p-23F);
        bounds[i] = logits[i] >= floor ? logits[i] * scale + most_noise : -INFINITY;
    }
}
