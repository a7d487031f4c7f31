/* The reference back end's hyper-connections. */
#include <math.h>
#include <stdlib.h>

#include "kernels/cpu/reference.h"

static void join_output(size_t count, size_t hidden, const float *output, const float *weights,
                        float *streams)
{
    for (size_t i = 0; i < hidden; i++) {
        double mixed[MAX_STREAMS];
        for (size_t to = 0; to < count; to++) {
            mixed[to] = (double)weights[to] * output[i];
            for (size_t from = 0; from < count; from++)
                mixed[to] += (double)weights[(1 + from) * count + to] * streams[from * hidden + i];
        }
        for (size_t to = 0; to < count; to++)
            streams[to * hidden + i] = (float)mixed[to];
    }
}

static void find_logits(const struct stream_mixing *mixing, const struct norm *norm, const float *streams,
                        double *logits)
{
    size_t width = (size_t)mixing->streams * norm->width;
    double squares = 0;
    for (size_t i = 0; i < width; i++)
        squares += (double)streams[i] * streams[i];
    for (int32_t logit = 0; logit < stream_logits(mixing); logit++) {
        double sum = 0;
        for (size_t i = 0; i < width; i++)
            sum += (double)mixing->projection[logit * width + i] * streams[i];
        logits[logit] = sum / sqrt(squares / (double)width + norm->epsilon) *
                            mixing->scales[MIN(logit / mixing->streams, 2)] +
                        mixing->biases[logit];
    }
}

/* Divides each line of a square matrix by its sum plus `epsilon`. A line's elements lie `along` apart. */
static void divide_by_sums(double *matrix, size_t count, size_t along, double epsilon)
{
    for (size_t line = 0; line < count; line++) {
        double *first = matrix + line * (count / along);
        double sum = epsilon;
        for (size_t i = 0; i < count; i++)
            sum += first[i * along];
        for (size_t i = 0; i < count; i++)
            first[i * along] /= sum;
    }
}

static void find_weights(const struct stream_mixing *mixing, const double *logits, float *weights)
{
    size_t count = (size_t)mixing->streams;
    double carry[MAX_STREAMS * MAX_STREAMS] = {0};
    for (size_t from = 0; from < count; from++) {
        const double *own = logits + (2 + from) * count;
        for (size_t to = 0; to < count; to++) {
            double total = 0;
            for (size_t other = 0; other < count; other++)
                total += exp(own[other] - own[to]);
            carry[from * count + to] = 1 / total + mixing->epsilon;
        }
    }
    for (int32_t round = 0; round < mixing->rounds; round++) {
        if (round > 0)
            divide_by_sums(carry, count, 1, mixing->epsilon);
        divide_by_sums(carry, count, count, mixing->epsilon);
    }
    for (size_t i = 0; i < count; i++)
        weights[i] = (float)(2 * reference_activate(ACTIVATION_SIGMOID, logits[count + i]));
    for (size_t i = 0; i < count * count; i++)
        weights[count + i] = (float)carry[i];
}

static void sum_and_mix(struct backend *backend, int32_t rows, float *partial, float *streams, float *weights,
                        const struct stream_mixing *mixing, const struct norm *norm, void *out)
{
    size_t count = (size_t)mixing->streams;
    size_t hidden = (size_t)norm->width;
    backend->ops->sum_over_shards(backend, rows, norm->width, partial);
    for (size_t row = 0; row < (size_t)rows; row++) {
        float *own = streams + row * count * hidden;
        float *kept = weights + row * stream_weights(mixing->streams);
        for (size_t stream = 0; mixing->is_first && stream < count; stream++)
            memcpy(own + stream * hidden, partial + row * hidden, hidden * sizeof *own);
        if (!mixing->is_first)
            join_output(count, hidden, partial + row * hidden, kept, own);
        double logits[MAX_STREAMS * (2 + MAX_STREAMS)] = {0};
        find_logits(mixing, norm, own, logits);
        if (!mixing->is_last)
            find_weights(mixing, logits, kept);
        for (size_t i = 0; i < hidden; i++) {
            double sum = 0;
            for (size_t stream = 0; stream < count; stream++)
                sum += (reference_activate(ACTIVATION_SIGMOID, logits[stream]) + mixing->epsilon) *
                       own[stream * hidden + i];
            partial[row * hidden + i] = (float)sum;
        }
    }
    struct row_norm last = {norm->scale, norm->epsilon, norm->width, 1, DTYPE_FLOAT32, DTYPE_FLOAT32, false};
    backend->ops->normalize_rows(backend, rows, partial, &last, out);
}

void reference_add_streams(struct ops *ops)
{
    ops->sum_and_mix = sum_and_mix;
}
