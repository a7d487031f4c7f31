/* Norms of attention heads: of each by itself, or of all of a row's together. */
#include <math.h>

#include "kernels/cpu/tuned.h"

struct heads_job {
    const struct tuned *tuned;
    float *qkv;
    const struct head_layout *heads;
    const struct head_norms *norms;
    int32_t query_heads; /* these two: for norms across heads */
    float *squares;
};

static void normalize_each(void *argument, struct range rows, int32_t thread)
{
    (void)thread;
    const struct heads_job *job = argument;
    const struct head_layout *heads = job->heads;
    const struct head_norms *norms = job->norms;
    const struct cpu_kernels *kernels = job->tuned->kernels;
    size_t size = (size_t)heads->head_size;
    size_t value_size = (size_t)head_value_size(heads);
    for (int32_t row = rows.first; row < rows.first + rows.count; row++) {
        float *values = job->qkv + (size_t)row * qkv_width(heads);
        for (int32_t head = 0; head < heads->queries.count + heads->kv.count; head++, values += size)
            kernels->normalize(values, head < heads->queries.count ? norms->query_scale : norms->key_scale,
                               norms->epsilon, size);
        for (int32_t head = 0; norms->value_scale && head < heads->kv.count; head++, values += value_size)
            kernels->normalize(values, norms->value_scale, norms->epsilon, value_size);
    }
}

void tuned_normalize_heads(struct backend *backend, int32_t rows, void *qkv, const struct head_layout *heads,
                           const struct head_norms *norms)
{
    struct tuned *tuned = (struct tuned *)backend;
    struct heads_job job = {tuned, qkv, heads, .norms = norms};
    tuned_for_rows(tuned, rows, (size_t)qkv_width(heads), normalize_each, &job);
}

static size_t squares_width(const struct heads_job *job)
{
    return (size_t)job->query_heads + job->query_heads / job->heads->group_size;
}

static void square_heads(void *argument, struct range rows, int32_t thread)
{
    (void)thread;
    const struct heads_job *job = argument;
    const struct head_layout *heads = job->heads;
    size_t size = (size_t)heads->head_size;
    for (size_t row = (size_t)rows.first; row < (size_t)rows.first + rows.count; row++) {
        float *squares = job->squares + row * squares_width(job);
        memset(squares, 0, squares_width(job) * sizeof *squares);
        for (int32_t head = 0; head < heads->queries.count + heads->kv.count; head++) {
            int32_t place = host_square_place(heads, job->query_heads, head);
            if (place >= 0)
                squares[place] = job->tuned->kernels->sum_of_squares(
                    job->qkv + row * qkv_width(heads) + head * size, size);
        }
    }
}

/* Normalizes values[count] by the squares of `heads` whole heads. */
static void scale_by(const struct heads_job *job, float *restrict values, size_t count,
                     const float *restrict scale, const float *squares, int32_t heads)
{
    float total = 0;
    for (int32_t head = 0; head < heads; head++)
        total += squares[head];
    float factor = 1 / sqrtf(total / (float)(heads * job->heads->head_size) + job->norms->epsilon);
    for (size_t i = 0; i < count; i++)
        values[i] = values[i] * factor * scale[i];
}

static void scale_heads(void *argument, struct range rows, int32_t thread)
{
    (void)thread;
    const struct heads_job *job = argument;
    const struct head_layout *heads = job->heads;
    size_t query_width = (size_t)heads->queries.count * heads->head_size;
    for (size_t row = (size_t)rows.first; row < (size_t)rows.first + rows.count; row++) {
        float *queries = job->qkv + row * qkv_width(heads);
        const float *squares = job->squares + row * squares_width(job);
        scale_by(job, queries, query_width, job->norms->query_scale, squares, job->query_heads);
        scale_by(job, queries + query_width, (size_t)heads->kv.count * heads->head_size,
                 job->norms->key_scale, squares + job->query_heads, job->query_heads / heads->group_size);
    }
}

void tuned_normalize_across_heads(struct backend *backend, int32_t rows, void *qkv,
                                  const struct head_layout *heads, int32_t query_heads,
                                  const struct head_norms *norms, float *squares)
{
    struct tuned *tuned = (struct tuned *)backend;
    struct heads_job job = {tuned, qkv, heads, norms, query_heads, squares};
    tuned_for_rows(tuned, rows, (size_t)qkv_width(heads), square_heads, &job);
    host_backend_sum_over_shards(backend, rows, (int32_t)squares_width(&job), squares);
    tuned_for_rows(tuned, rows, (size_t)qkv_width(heads), scale_heads, &job);
}
