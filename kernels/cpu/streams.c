/* Hyper-connections; kernels/streams.h has the arithmetic. */
#include <math.h>

#include "kernels/cpu/tuned.h"

enum {
    BAND_ROWS = 6,         /* which read the projection together */
    PIECE_COLUMNS = 256,   /* of all streams, which are mixed in the level 1 cache */
    SUMMED_COLUMNS = 2048, /* of one float32 sum, whose error grows with its length */
    MOST_LOGITS = MAX_STREAMS * (2 + MAX_STREAMS),
};

struct mixing_job {
    const struct cpu_kernels *kernels;
    const struct stream_mixing *mixing;
    const struct norm *norm;
    const float *outputs; /* of the last block */
    float *streams;
    float *weights;
    float *out;
};

static void join_output(const struct mixing_job *job, size_t row)
{
    size_t count = (size_t)job->mixing->streams;
    size_t hidden = (size_t)job->norm->width;
    const float *output = job->outputs + row * hidden;
    const float *weights = job->weights + row * stream_weights(job->mixing->streams);
    float *streams = job->streams + row * count * hidden;
    for (size_t first = 0; first < hidden; first += PIECE_COLUMNS) {
        size_t columns = MIN(hidden - first, (size_t)PIECE_COLUMNS);
        float sources[1 + MAX_STREAMS][PIECE_COLUMNS]; /* in the order of the weights' rows */
        size_t source_count = job->mixing->is_first ? 1 : 1 + count;
        for (size_t i = 0; i < source_count; i++)
            memcpy(sources[i], (i == 0 ? output : streams + (i - 1) * hidden) + first,
                   columns * sizeof(float));
        for (size_t to = 0; to < count; to++) {
            float factors[1 + MAX_STREAMS] = {1};
            for (size_t i = 0; !job->mixing->is_first && i < source_count; i++)
                factors[i] = weights[i * count + to];
            job->kernels->combine(streams + to * hidden + first, (const float *)sources, PIECE_COLUMNS,
                                  factors, source_count, columns);
        }
    }
}

static void balance(float *carry, size_t count, int32_t rounds, float epsilon)
{
    for (int32_t pass = 1; pass < 2 * rounds; pass++) {
        size_t along = pass % 2 ? count : 1;
        size_t across = pass % 2 ? 1 : count;
        for (float *line = carry; line < carry + count * across; line += across) {
            float sum = 0;
            for (size_t i = 0; i < count; i++)
                sum += line[i * along];
            for (size_t i = 0; i < count; i++)
                line[i * along] /= sum + epsilon;
        }
    }
}

/* `logits` come in without the streams' norm, and are spoiled. */
static void finish_row(const struct mixing_job *job, size_t row, float *logits)
{
    const struct cpu_kernels *kernels = job->kernels;
    const struct stream_mixing *mixing = job->mixing;
    size_t count = (size_t)mixing->streams;
    size_t hidden = (size_t)job->norm->width;
    const float *streams = job->streams + row * count * hidden;
    size_t width = count * hidden;
    float squares = 0;
    for (size_t first = 0; first < width; first += SUMMED_COLUMNS)
        squares += kernels->sum_of_squares(streams + first, MIN(width - first, (size_t)SUMMED_COLUMNS));
    float factor = 1 / sqrtf(squares / (float)width + job->norm->epsilon);
    for (int32_t i = 0; i < stream_logits(mixing); i++)
        logits[i] = logits[i] * factor * mixing->scales[MIN(i / mixing->streams, 2)] + mixing->biases[i];
    kernels->activate(logits, mixing->is_last ? count : 2 * count, ACTIVATION_SIGMOID);
    for (size_t i = 0; i < count; i++)
        logits[i] += mixing->epsilon;
    kernels->combine(job->out + row * hidden, streams, hidden, logits, count, hidden);
    kernels->normalize(job->out + row * hidden, job->norm->scale, job->norm->epsilon, hidden);
    if (mixing->is_last)
        return;

    float *weights = job->weights + row * stream_weights(mixing->streams);
    for (size_t from = 0; from < count; from++) {
        weights[from] = 2 * logits[count + from];
        const float *own = logits + (2 + from) * count;
        float peak = kernels->largest(own, count);
        float total = (float)kernels->sum_exponentials(own, count, peak, 1);
        for (size_t to = 0; to < count; to++)
            weights[(1 + from) * count + to] = expf(own[to] - peak) / total + mixing->epsilon;
    }
    balance(weights + count, count, mixing->rounds, mixing->epsilon);
}

/* Adds the product of the rows' streams with the projection to logits[rows, MOST_LOGITS]. */
static void project_streams(const struct mixing_job *job, size_t first_row, size_t rows, float *logits)
{
    size_t width = (size_t)job->mixing->streams * job->norm->width;
    int32_t lines = stream_logits(job->mixing);
    for (size_t first = 0; first < width; first += SUMMED_COLUMNS) {
        float sums[BAND_ROWS * MOST_LOGITS];
        job->kernels->shrink(&(struct thin_product){.in = job->streams + first_row * width + first,
                                                    .in_stride = width,
                                                    .rows = (int32_t)rows,
                                                    .matrix = (const char *)(job->mixing->projection + first),
                                                    .dtype = DTYPE_FLOAT32,
                                                    .stride = width,
                                                    .lines = lines,
                                                    .columns = MIN(width - first, (size_t)SUMMED_COLUMNS),
                                                    .scale = 1,
                                                    .out = sums,
                                                    .out_stride = MOST_LOGITS});
        for (size_t row = 0; row < rows; row++)
            job->kernels->add(logits + row * MOST_LOGITS, sums + row * MOST_LOGITS, (size_t)lines);
    }
}

static void mix_rows(void *argument, struct range rows, int32_t thread)
{
    (void)thread;
    const struct mixing_job *job = argument;
    for (size_t first = (size_t)rows.first, end = first + rows.count; first < end; first += BAND_ROWS) {
        size_t count = MIN(end - first, (size_t)BAND_ROWS);
        float logits[BAND_ROWS * MOST_LOGITS] = {0};
        for (size_t i = 0; i < count; i++)
            join_output(job, first + i);
        project_streams(job, first, count, logits);
        for (size_t i = 0; i < count; i++)
            finish_row(job, first + i, logits + i * MOST_LOGITS);
    }
}

void tuned_sum_and_mix(struct backend *backend, int32_t rows, float *partial, float *streams, float *weights,
                       const struct stream_mixing *mixing, const struct norm *norm, void *out)
{
    struct tuned *tuned = (struct tuned *)backend;
    struct mixing_job job = {tuned->kernels, mixing, norm, partial, streams, weights, out};
    host_backend_sum_over_shards(backend, rows, norm->width, partial);
    tuned_for_rows(tuned, rows, (size_t)mixing->streams * norm->width, mix_rows, &job);
}
