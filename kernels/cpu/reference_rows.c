/* The reference back end's norms, and functions of single values. */
#include <math.h>

#include "kernels/cpu/reference.h"

/* With a bias it is a layer norm, otherwise an RMS norm. */
static void normalize(float *out, const float *in, size_t count, const float *scale, const float *bias,
                      float epsilon)
{
    double mean = 0;
    double variance = 0;
    for (size_t i = 0; bias && i < count; i++)
        mean += in[i] / (double)count;
    for (size_t i = 0; i < count; i++)
        variance += (in[i] - mean) * (in[i] - mean) / (double)count;
    for (size_t i = 0; i < count; i++)
        out[i] = (float)((in[i] - mean) / sqrt(variance + epsilon) * scale[i] + (bias ? bias[i] : 0));
}

static void sum_and_normalize(struct backend *backend, int32_t rows, float *partial, float *residual,
                              const struct norm *norm, void *out)
{
    struct collectives *collectives = ((struct host_backend *)backend)->options.collectives;
    size_t hidden = (size_t)norm->width;
    collectives->all_reduce(collectives, partial, rows * hidden);
    for (size_t start = 0; start < rows * hidden; start += hidden) {
        if (norm->sum_scale)
            normalize(partial + start, partial + start, hidden, norm->sum_scale, NULL, norm->epsilon);
        for (size_t i = start; i < start + hidden; i++)
            residual[i] = (residual[i] + partial[i]) * (norm->residual_factor ? *norm->residual_factor : 1);
        if (norm->scale)
            normalize((float *)out + start, residual + start, hidden, norm->scale, norm->bias, norm->epsilon);
        else
            memcpy((float *)out + start, residual + start, hidden * sizeof *residual);
    }
    if (norm->replaces_residual)
        memcpy(residual, out, rows * hidden * sizeof *residual);
}

static void normalize_heads(struct backend *backend, int32_t rows, void *qkv, const struct head_layout *heads,
                            const struct head_norms *norms)
{
    (void)backend;
    size_t size = (size_t)heads->head_size;
    for (int32_t row = 0; row < rows; row++) {
        float *head = (float *)qkv + (size_t)row * qkv_width(heads);
        for (int32_t i = 0; i < heads->queries.count + heads->kv.count; i++, head += size)
            normalize(head, head, size, i < heads->queries.count ? norms->query_scale : norms->key_scale,
                      NULL, norms->epsilon);
        size_t value_size = (size_t)head_value_size(heads);
        for (int32_t i = 0; norms->value_scale && i < heads->kv.count; i++, head += value_size)
            normalize(head, head, value_size, norms->value_scale, NULL, norms->epsilon);
    }
}

static double sum_of_squares(const float *values, size_t count)
{
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += (double)values[i] * values[i];
    return sum;
}

/* Normalizes `count` values by the squares of `heads` whole heads. */
static void normalize_by(float *values, size_t count, const float *scale, const float *squares, int32_t heads,
                         int32_t head_size, float epsilon)
{
    double mean = 0;
    for (int32_t head = 0; head < heads; head++)
        mean += squares[head] / ((double)heads * head_size);
    for (size_t i = 0; i < count; i++)
        values[i] = (float)(values[i] / sqrt(mean + epsilon) * scale[i]);
}

static void normalize_across_heads(struct backend *backend, int32_t rows, void *qkv,
                                   const struct head_layout *heads, int32_t query_heads,
                                   const struct head_norms *norms, float *squares)
{
    int32_t kv_heads = query_heads / heads->group_size;
    size_t all = (size_t)query_heads + kv_heads;
    size_t size = (size_t)heads->head_size;
    memset(squares, 0, rows * all * sizeof *squares);
    for (size_t row = 0; row < (size_t)rows; row++) {
        for (int32_t head = 0; head < heads->queries.count + heads->kv.count; head++) {
            int32_t place = host_square_place(heads, query_heads, head);
            if (place >= 0)
                squares[row * all + place] =
                    (float)sum_of_squares((float *)qkv + row * qkv_width(heads) + head * size, size);
        }
    }
    backend->ops->sum_over_shards(backend, rows, (int32_t)all, squares);
    for (size_t row = 0; row < (size_t)rows; row++) {
        float *queries = (float *)qkv + row * qkv_width(heads);
        normalize_by(queries, heads->queries.count * size, norms->query_scale, squares + row * all,
                     query_heads, heads->head_size, norms->epsilon);
        normalize_by(queries + heads->queries.count * size, heads->kv.count * size, norms->key_scale,
                     squares + row * all + query_heads, kv_heads, heads->head_size, norms->epsilon);
    }
}

static void normalize_rows(struct backend *backend, int32_t rows, const void *in, const struct row_norm *norm,
                           void *out)
{
    (void)backend;
    size_t width = (size_t)norm->width;
    for (size_t start = 0; start < rows * width; start += width) {
        const float *source = (const float *)in + start;
        float *target = (float *)out + start;
        double factor = norm->factor / sqrt(sum_of_squares(source, width) / (double)width + norm->epsilon);
        for (size_t i = 0; i < width; i++)
            target[i] = (float)(source[i] * factor * norm->scale[i] + (norm->adds ? target[i] : 0));
    }
}

static void gate_rows(struct backend *backend, int32_t rows, int32_t width, void *values, const void *gates,
                      int32_t gate_width)
{
    (void)backend;
    for (size_t i = 0; i < (size_t)rows * width; i++)
        ((float *)values)[i] *= (float)reference_activate(
            ACTIVATION_SIGMOID, ((const float *)gates)[gate_width == 1 ? i / width : i]);
}

double reference_activate(enum activation activation, double x)
{
    switch (activation) {
    case ACTIVATION_SILU:
        return x / (1 + exp(-x));
    case ACTIVATION_GELU_TANH:
        return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case ACTIVATION_GELU:
        return x / 2 * erfc(-x * M_SQRT1_2);
    case ACTIVATION_RELU:
        return x < 0 ? 0 : x;
    case ACTIVATION_RELU_SQUARED:
        return x < 0 ? 0 : x * x;
    case ACTIVATION_TANH:
        return tanh(x);
    default:
        return 1 / (1 + exp(-x));
    }
}

static void pointwise(struct backend *backend, int32_t rows, int32_t width, void *values, enum dtype dtype,
                      struct pointwise change)
{
    (void)backend;
    for (size_t i = 0; i < (size_t)rows * width; i++) {
        double x = (double)dtype_load(values, dtype, i) + (change.bias ? change.bias[i % width] : 0);
        if (change.function == POINTWISE_SCALE)
            x *= change.amount;
        if (change.function == POINTWISE_CAP)
            x = change.amount * tanh(x / change.amount);
        if (change.function == POINTWISE_ACTIVATE)
            x = reference_activate(change.activation, x);
        dtype_store(values, dtype, i, (float)x);
    }
}

void reference_add_rows(struct ops *ops)
{
    ops->sum_and_normalize = sum_and_normalize;
    ops->normalize_heads = normalize_heads;
    ops->normalize_across_heads = normalize_across_heads;
    ops->normalize_rows = normalize_rows;
    ops->gate_rows = gate_rows;
    ops->pointwise = pointwise;
}
