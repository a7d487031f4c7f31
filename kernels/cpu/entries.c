/* Changes heads, and fills caches of entries with them. */
#include <math.h>

#include "kernels/cpu/tuned.h"

/* The cosines and then the sines of a position's angles. */
static void find_rotation(const struct head_change *change, int32_t position, float *rotation)
{
    int32_t half = change->rotated.count / 2;
    for (int32_t i = 0; i < half; i++) {
        sincosf((float)position * change->frequencies[i], &rotation[half + i], &rotation[i]);
        rotation[i] *= change->amplitude;
        rotation[half + i] *= change->turns_back ? -change->amplitude : change->amplitude;
    }
}

static void change_in_place(const struct cpu_kernels *kernels, const struct head_change *change,
                            const float *rotation, float *head)
{
    float *normed = head + change->normed.first;
    size_t count = (size_t)change->normed.count;
    if (change->bias)
        kernels->subtract_mean(normed, normed, count);
    if (change->scale) {
        kernels->normalize(normed, change->scale, change->epsilon, count);
    } else if (count > 0) {
        float factor = 1 / sqrtf(kernels->sum_of_squares(normed, count) / (float)count + change->epsilon);
        kernels->combine(normed, normed, 0, &factor, 1, count);
    }
    if (change->bias)
        kernels->add(normed, change->bias, count);
    host_rotate_pairs(head + change->rotated.first, rotation, (size_t)change->rotated.count / 2,
                      change->adjacent_pairs);
}

struct change_job {
    const struct cpu_kernels *kernels;
    const struct batch *batch;
    const struct head_change *change;
    int32_t heads;
    struct head_rows in;
    struct head_rows out;
    const struct entry_cache *cache;
    const struct compressor *compressor;
};

static void change_rows(void *argument, struct range rows, int32_t thread)
{
    (void)thread;
    const struct change_job *job = argument;
    float rotation[ENTRY_MAX_WIDTH];
    for (size_t row = (size_t)rows.first; row < (size_t)rows.first + rows.count; row++) {
        find_rotation(job->change, job->batch->positions[row], rotation);
        const float *in = (const float *)job->in.values + row * job->in.row_stride;
        float *out = (float *)job->out.values + row * job->out.row_stride;
        for (int32_t head = 0; head < job->heads;
             head++, in += job->in.head_stride, out += job->out.head_stride) {
            memmove(out, in, job->change->size * sizeof *out);
            change_in_place(job->kernels, job->change, rotation, out);
        }
    }
}

void tuned_change_heads(struct backend *backend, const struct batch *batch, int32_t heads,
                        const struct head_change *change, struct head_rows in, struct head_rows out)
{
    struct tuned *tuned = (struct tuned *)backend;
    struct change_job job = {tuned->kernels, batch, change, heads, in, .out = out};
    tuned_for_rows(tuned, batch->row_count, (size_t)heads * change->size, change_rows, &job);
}

/* `values` has room for ENTRY_MAX_WIDTH, and is spoiled. */
static void change_and_store(const struct change_job *job, int32_t position, float *values,
                             struct host_entry entry)
{
    size_t size = (size_t)job->change->size;
    size_t padded = ROUND_UP(size, ENTRY_ALIGNMENT);
    enum dtype dtype = job->cache->dtype;
    float rotation[ENTRY_MAX_WIDTH];
    find_rotation(job->change, position, rotation);
    change_in_place(job->kernels, job->change, rotation, values);
    memset(values + size, 0, (padded - size) * sizeof *values);
    *entry.scale = host_entry_scale(dtype, values, size);
    float factor = 1 / *entry.scale;
    job->kernels->combine(values, values, 0, &factor, 1, padded);
    if (dtype == DTYPE_FLOAT16)
        job->kernels->to_float16((uint16_t *)entry.elements, values, padded);
    else
        dtype_convert(entry.elements, dtype, values, DTYPE_FLOAT32, padded);
}

static void store_rows(void *argument, struct range rows, int32_t thread)
{
    (void)thread;
    const struct change_job *job = argument;
    float values[ENTRY_MAX_WIDTH];
    for (int32_t row = rows.first; row < rows.first + rows.count; row++) {
        struct host_entry entry = host_entry_ended_by(job->batch, job->cache, row);
        if (!entry.elements)
            continue;
        memcpy(values, (const float *)job->in.values + (size_t)row * job->in.row_stride,
               job->change->size * sizeof *values);
        change_and_store(job, job->batch->positions[row], values, entry);
    }
}

void tuned_store_entries(struct backend *backend, const struct batch *batch, const struct head_change *change,
                         struct head_rows in, const struct entry_cache *cache)
{
    struct tuned *tuned = (struct tuned *)backend;
    struct change_job job = {tuned->kernels, batch, change, 1, in, .cache = cache};
    tuned_for_rows(tuned, batch->row_count, (size_t)change->size, store_rows, &job);
}

/* pooled[the entry's width] = the entry that `row` ends, before it is changed. */
static void pool_period(const struct change_job *job, int32_t row, float *pooled)
{
    const struct compressor *compressor = job->compressor;
    const struct entry_cache *inputs = &compressor->inputs;
    int32_t period = job->cache->layout.period;
    int32_t own_first = job->batch->positions[row] + 1 - period;
    size_t width = (size_t)job->cache->layout.width;
    size_t values = (size_t)inputs->layout.width / 2;
    float input[ENTRY_MAX_WIDTH];
    float peaks[ENTRY_MAX_WIDTH / 2];
    float totals[ENTRY_MAX_WIDTH / 2];
    for (size_t i = 0; i < width; i++) {
        peaks[i] = -INFINITY;
        pooled[i] = totals[i] = 0;
    }
    for (int32_t at = MAX(own_first - period * compressor->overlaps, 0); at < own_first + period; at++) {
        struct host_entry entry = host_entry_before(job->batch, inputs, row, at);
        size_t first = compressor->overlaps && at >= own_first ? width : 0;
        job->kernels->widen(input, entry.elements, inputs->dtype, ROUND_UP(2 * values, ENTRY_ALIGNMENT),
                            *entry.scale);
        job->kernels->add(input + values + first, compressor->biases + at % period * values + first, width);
        job->kernels->fold_gated((struct span_results){pooled, peaks, totals}, input + first,
                                 input + values + first, width);
    }
    for (size_t i = 0; i < width; i++)
        pooled[i] /= totals[i];
}

static void compress_rows(void *argument, struct range rows, int32_t thread)
{
    (void)thread;
    const struct change_job *job = argument;
    int32_t period = job->cache->layout.period;
    float pooled[ENTRY_MAX_WIDTH];
    for (int32_t row = rows.first; row < rows.first + rows.count; row++) {
        int32_t end = job->batch->positions[row] + 1;
        struct host_entry entry = host_entry_ended_by(job->batch, job->cache, row);
        if (end % period != 0 || !entry.elements)
            continue;
        pool_period(job, row, pooled);
        change_and_store(job, end - period, pooled, entry);
    }
}

void tuned_compress_entries(struct backend *backend, const struct batch *batch,
                            const struct compressor *compressor)
{
    struct tuned *tuned = (struct tuned *)backend;
    struct change_job job = {tuned->kernels, batch, &compressor->change, .cache = &compressor->entries,
                             .compressor = compressor};
    tuned_for_rows(tuned, batch->row_count, (size_t)compressor->inputs.layout.width, compress_rows, &job);
}
