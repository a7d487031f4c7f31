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

static void add_and_scale(float *restrict values, const float *restrict addend, float factor, size_t count)
{
    for (size_t i = 0; i < count; i++)
        values[i] = (values[i] + addend[i]) * factor;
}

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
        if (norm->residual_factor || !norm->scale) {
            add_and_scale(job->residual + at, job->partial + at,
                          norm->residual_factor ? *norm->residual_factor : 1, hidden);
            memcpy(job->out + at, job->residual + at, hidden * sizeof(float));
            if (norm->scale)
                kernels->normalize(job->out + at, norm->scale, norm->epsilon, hidden);
            continue;
        }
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

struct row_norm_job {
    const struct tuned *tuned;
    const float *in;
    const struct row_norm *norm;
    float *out;
};

static void normalize_alone(void *argument, struct range rows, int32_t thread)
{
    const struct row_norm_job *job = argument;
    const struct row_norm *norm = job->norm;
    size_t width = (size_t)norm->width;
    float *restrict normal = tuned_spare_row(job->tuned, thread);
    for (size_t at = rows.first * width; at < (rows.first + rows.count) * width; at += width) {
        memcpy(normal, job->in + at, width * sizeof *normal);
        job->tuned->kernels->normalize(normal, norm->scale, norm->epsilon, width);
        for (size_t i = 0; i < width; i++)
            job->out[at + i] = normal[i] * norm->factor + (norm->adds ? job->out[at + i] : 0);
    }
}

void tuned_normalize_rows(struct backend *backend, int32_t rows, const void *in, const struct row_norm *norm,
                          void *out)
{
    struct row_norm_job job = {(struct tuned *)backend, in, norm, out};
    tuned_for_rows((struct tuned *)backend, rows, (size_t)norm->width, normalize_alone, &job);
}

struct gate_job {
    const struct tuned *tuned;
    float *values;
    const float *gates;
    size_t width;
    size_t gate_width;
};

static void gate_rows(void *argument, struct range rows, int32_t thread)
{
    const struct gate_job *job = argument;
    float *restrict shares = tuned_spare_row(job->tuned, thread);
    for (size_t row = (size_t)rows.first; row < (size_t)rows.first + rows.count; row++) {
        float *restrict values = job->values + row * job->width;
        memcpy(shares, job->gates + row * job->gate_width, job->gate_width * sizeof *shares);
        job->tuned->kernels->activate(shares, job->gate_width, ACTIVATION_SIGMOID);
        for (size_t i = 0; i < job->width; i++)
            values[i] *= job->gate_width == 1 ? shares[0] : shares[i];
    }
}

void tuned_gate_rows(struct backend *backend, int32_t rows, int32_t width, void *values, const void *gates,
                     int32_t gate_width)
{
    struct gate_job job = {(struct tuned *)backend, values, gates, (size_t)width, (size_t)gate_width};
    tuned_for_rows((struct tuned *)backend, rows, job.width, gate_rows, &job);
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
