/* The operations that pass once over rows: norms, and functions of single values. */
#include "kernels/cpu/tuned.h"

struct normalize_job {
    const struct tuned *tuned;
    float *partial;
    float *residual;
    const struct norm *norm;
    float *out;
    size_t hidden;
};

static void normalize_rows(void *argument, struct range rows, int32_t thread)
{
    (void)thread;
    const struct normalize_job *job = argument;
    const struct cpu_kernels *kernels = job->tuned->kernels;
    const struct norm *norm = job->norm;
    size_t hidden = job->hidden;
    for (size_t at = rows.first * hidden; at < (rows.first + rows.count) * hidden; at += hidden) {
        if (norm->sum_scale)
            kernels->normalize(job->partial + at, norm->sum_scale, norm->epsilon, hidden);
        if (!norm->bias) {
            kernels->add_and_normalize(job->out + at, job->residual + at, job->partial + at, norm->scale,
                                       norm->epsilon, hidden);
            continue;
        }
        kernels->add(job->residual + at, job->partial + at, hidden);
        kernels->subtract_mean(job->out + at, job->residual + at, hidden);
        kernels->normalize(job->out + at, norm->scale, norm->epsilon, hidden);
        kernels->add(job->out + at, norm->bias, hidden);
        if (norm->replaces_residual)
            memcpy(job->residual + at, job->out + at, hidden * sizeof(float));
    }
}

void tuned_sum_and_normalize(struct backend *backend, int32_t rows, float *partial, float *residual,
                             const struct norm *norm, void *out)
{
    struct tuned *tuned = (struct tuned *)backend;
    struct collectives *collectives = tuned->host.options.collectives;
    size_t hidden = (size_t)norm->width;
    collectives->all_reduce(collectives, partial, rows * hidden);
    struct normalize_job job = {tuned, partial, residual, norm, out, hidden};
    tuned_for_rows(tuned, rows, hidden, normalize_rows, &job);
}

struct heads_job {
    const struct tuned *tuned;
    float *qkv;
    const struct head_layout *heads;
    const struct head_norms *norms;
    size_t width;
};

static void normalize_heads(void *argument, struct range rows, int32_t thread)
{
    (void)thread;
    const struct heads_job *job = argument;
    const struct head_layout *heads = job->heads;
    size_t size = (size_t)heads->head_size;
    for (int32_t row = rows.first; row < rows.first + rows.count; row++)
        for (int32_t head = 0; head < heads->queries.count + heads->kv.count; head++)
            job->tuned->kernels->normalize(job->qkv + row * job->width + head * size,
                                           head < heads->queries.count ? job->norms->query_scale
                                                                       : job->norms->key_scale,
                                           job->norms->epsilon, size);
}

void tuned_normalize_heads(struct backend *backend, int32_t rows, void *qkv, const struct head_layout *heads,
                           const struct head_norms *norms)
{
    struct tuned *tuned = (struct tuned *)backend;
    struct heads_job job = {tuned, qkv, heads, norms, (size_t)qkv_width(heads)};
    tuned_for_rows(tuned, rows, job.width, normalize_heads, &job);
}

struct pointwise_job {
    const struct tuned *tuned;
    float *values;
    size_t width;
    struct pointwise change;
};

static void change_rows(void *argument, struct range rows, int32_t thread)
{
    (void)thread;
    const struct pointwise_job *job = argument;
    const struct cpu_kernels *kernels = job->tuned->kernels;
    struct pointwise change = job->change;
    for (int32_t row = rows.first; row < rows.first + rows.count; row++) {
        float *values = job->values + row * job->width;
        if (change.bias)
            kernels->add(values, change.bias, job->width);
        if (change.function == POINTWISE_ACTIVATE)
            kernels->activate(values, job->width, change.activation);
        if (change.function == POINTWISE_CAP)
            kernels->cap(values, job->width, change.amount);
        if (change.function == POINTWISE_SCALE)
            for (size_t i = 0; i < job->width; i++)
                values[i] *= change.amount;
    }
}

void tuned_pointwise(struct backend *backend, int32_t rows, int32_t width, void *values, enum dtype dtype,
                     struct pointwise change)
{
    CHECK(dtype == DTYPE_FLOAT32);
    struct pointwise_job job = {(struct tuned *)backend, values, (size_t)width, change};
    tuned_for_rows((struct tuned *)backend, rows, job.width, change_rows, &job);
}
