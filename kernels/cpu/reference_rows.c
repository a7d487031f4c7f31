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
            residual[i] += partial[i];
        normalize((float *)out + start, residual + start, hidden, norm->scale, norm->bias, norm->epsilon);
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
    }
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
    ops->pointwise = pointwise;
}
