/* Fills the coded panels of kernels.h, and reorders the inputs of a weight whose columns are out of order. */
#include "kernels/cpu/tuned.h"

/* Floats are rounded to FP8 this many at a time. */
#define ROUNDING_LENGTH 512

static void store_scale(const struct weight *weight, struct panel_column column, size_t span, float scale,
                        uint8_t zero)
{
    size_t width = (size_t)weight->kernel->panel_width;
    enum weight_format format = weight->shape.format;
    char *header = column.panel + panel_span_offset(format, width, span);
    if (quantize_byte_scale_span(format)) {
        memcpy(header + column.place, &zero, 1);
        memcpy(column.panel + column.place * quantize_factor_bytes(format), &scale,
               quantize_factor_bytes(format));
        return;
    }
    memcpy(header + column.place * sizeof scale, &scale, sizeof scale);
    if (format != WEIGHT_NF4)
        memcpy(header + width * sizeof scale + column.place, &zero, 1);
}

/* `first` and `count` are in bytes. */
static void store_codes(const struct weight *weight, struct panel_column column, size_t first, size_t count,
                        const uint8_t *codes)
{
    size_t width = (size_t)weight->kernel->panel_width;
    uint8_t *target = (uint8_t *)column.panel + weight->codes_offset + first * width + column.place;
    for (size_t i = 0; i < count; i++)
        target[i * width] = codes[i];
}

static void store_row_in_groups(const struct weight *weight, struct panel_column column, const uint8_t *row)
{
    for (size_t group = 0; group * QUANTIZE_GROUP < (size_t)weight->shape.inputs; group++) {
        uint8_t unpacked[QUANTIZE_GROUP];
        bool nibbles = quantize_codes_per_byte(weight->shape.format) == 2;
        const uint8_t *codes = row + group * QUANTIZE_GROUP / (nibbles ? 2 : 1);
        for (size_t i = 0; nibbles && i < QUANTIZE_GROUP / 2; i++) {
            unpacked[2 * i] = codes[i] & 15;
            unpacked[2 * i + 1] = codes[i] >> 4;
        }
        tuned_store_group_codes(weight, column, group, nibbles ? unpacked : codes);
    }
}

struct codes_job {
    const struct weight *weight;
    int32_t first_output;
    const struct weight_codes *codes;
};

static void write_code_rows(void *argument, struct range rows, int32_t thread)
{
    (void)thread;
    const struct codes_job *job = argument;
    struct weight_shape shape = job->weight->shape;
    size_t spans = (size_t)DIVIDE_UP(shape.inputs, shape.scale_span);
    size_t bytes = quantize_row_bytes(shape.format, shape.inputs);
    for (int32_t row = rows.first; row < rows.first + rows.count; row++) {
        struct panel_column column = tuned_find_column(job->weight, job->first_output + row);
        for (size_t span = 0; span < spans; span++)
            store_scale(job->weight, column, span, job->codes->scales[row * spans + span],
                        job->codes->zeros[row * spans + span]);
        if (job->weight->kernel->prepare)
            store_row_in_groups(job->weight, column, job->codes->codes + row * bytes);
        else
            store_codes(job->weight, column, 0, bytes, job->codes->codes + row * bytes);
    }
}

void tuned_weight_write_codes(struct backend *backend, struct weight *weight, struct range rows,
                              const struct weight_codes *codes)
{
    CHECK(weight->shape.scale_span > 0);
    struct codes_job job = {weight, rows.first, codes};
    tuned_for_outputs((struct tuned *)backend, weight, rows, write_code_rows, &job);
}

void tuned_round_row_to_fp8(const struct weight *weight, int32_t output, const char *source, enum dtype dtype)
{
    CHECK(weight->shape.format == WEIGHT_FP8 && weight->shape.scale_span >= weight->shape.inputs);
    struct panel_column column = tuned_find_column(weight, output);
    size_t inputs = (size_t)weight->shape.inputs;
    float values[ROUNDING_LENGTH];
    uint8_t codes[ROUNDING_LENGTH];
    uint32_t peak = 0;
    for (size_t first = 0; first < inputs; first += ROUNDING_LENGTH) {
        size_t count = MIN(inputs - first, (size_t)ROUNDING_LENGTH);
        dtype_convert(values, DTYPE_FLOAT32, source + first * dtype_size(dtype), dtype, count);
        peak = quantize_peak_bits(values, count, peak);
    }
    float scale = fp8_scale_for(peak);
    float inverse = 1 / scale;
    store_scale(weight, column, 0, scale, 0);
    for (size_t first = 0; first < inputs; first += ROUNDING_LENGTH) {
        size_t count = MIN(inputs - first, (size_t)ROUNDING_LENGTH);
        dtype_convert(values, DTYPE_FLOAT32, source + first * dtype_size(dtype), dtype, count);
        for (size_t i = 0; i < count; i++)
            codes[i] = fp8_from_float(values[i] * inverse);
        store_codes(weight, column, first, count, codes);
    }
}

bool tuned_weight_reorder(struct backend *backend, struct weight *weight, const int32_t *sources,
                          int32_t width)
{
    struct tuned *tuned = (struct tuned *)backend;
    size_t places = (size_t)weight->shape.inputs;
    if (places > tuned->reordered_width) { /* a smaller one was never touched, and so takes no memory */
        tuned->reordered_width = places + places / 4;
        tuned->reordered_rows = host_backend_allocate(
            backend, tuned->reordered_width * tuned->host.options.max_rows * sizeof(float));
    }
    weight->source_width = width;
    weight->sources = host_backend_allocate(backend, places * sizeof *sources);
    if (!weight->sources || !tuned->reordered_rows ||
        (weight->kernel->prepare && !tuned_linear_reserve(tuned, weight->shape.inputs)))
        return false;
    memcpy(weight->sources, sources, places * sizeof *sources);
    return true;
}

struct reorder_job {
    const struct weight *weight;
    const float *in;
    float *out;
};

static void reorder_rows(void *argument, struct range rows, int32_t thread)
{
    (void)thread;
    const struct reorder_job *job = argument;
    const int32_t *sources = job->weight->sources;
    size_t places = (size_t)job->weight->shape.inputs;
    for (int32_t row = rows.first; row < rows.first + rows.count; row++) {
        const float *in = job->in + (size_t)row * job->weight->source_width;
        for (size_t i = 0; i < places; i++)
            job->out[row * places + i] = sources[i] < 0 ? 0 : in[sources[i]];
    }
}

const float *tuned_reorder_inputs(struct tuned *tuned, const struct weight *weight, int32_t rows,
                                  const float *in)
{
    if (!weight->sources)
        return in;
    CHECK(rows <= tuned->host.options.max_rows);
    struct reorder_job job = {weight, in, tuned->reordered_rows};
    tuned_for_rows(tuned, rows, (size_t)weight->shape.inputs, reorder_rows, &job);
    return job.out;
}
