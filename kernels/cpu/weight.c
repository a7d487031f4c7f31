/* Packs weights into the panels of kernels.h, and reads embedding rows back out of them. */
#include "kernels/cpu/tuned.h"

/* Rows of another dtype are converted this many inputs at a time. */
#define CONVERSION_LENGTH 512

struct weight *tuned_weight_create(struct backend *backend, struct weight_shape shape)
{
    int32_t width = ((struct tuned *)backend)->kernels->panel_width;
    struct weight packed = {
        .shape = shape,
        .blocks = DIVIDE_UP(shape.outputs, 2 * width),
        .panel_bytes = (size_t)ROUND_UP(shape.inputs, 2) * width * dtype_size(backend->weight_dtype),
    };
    struct weight *weight = host_backend_allocate(backend, sizeof *weight);
    packed.panels = host_backend_allocate(backend, 2 * packed.panel_bytes * packed.blocks);
    if (!weight || !packed.panels)
        return NULL;
    *weight = packed;
    return weight;
}

/* Where an output lives: its panel, and its place across the panel. */
struct column {
    char *panel;
    size_t place;
};

static struct column find_column(const struct weight *weight, int32_t width, int32_t output)
{
    int32_t half = output / width % 2;
    int32_t block = output / (2 * width);
    if (weight->shape.gated) {
        half = output / (weight->shape.outputs / 2);
        output %= weight->shape.outputs / 2;
        block = output / width;
    }
    return (struct column){weight->panels + (size_t)(half * weight->blocks + block) * weight->panel_bytes,
                           (size_t)(output % width)};
}

/* The index, in elements of the panel, of a column's weight for `input`. */
static size_t element_index(enum dtype dtype, size_t width, size_t place, size_t input)
{
    return dtype == DTYPE_BFLOAT16 ? (input / 2 * width + place) * 2 + input % 2 : input * width + place;
}

/* Writes `count` weights from the even input `first` on. */
static void scatter(enum dtype dtype, size_t width, struct column column, size_t first, size_t count,
                    const char *values)
{
    size_t size = dtype_size(dtype);
    char *target = column.panel + element_index(dtype, width, column.place, first) * size;
    if (dtype == DTYPE_FLOAT16) {
        for (size_t i = 0; i < count; i++)
            memcpy(target + i * width * 2, values + i * 2, 2);
        return;
    }
    size_t words = count * size / 4;
    for (size_t i = 0; i < words; i++)
        memcpy(target + i * width * 4, values + i * 4, 4);
    memcpy(target + words * width * 4, values + words * 4, count * size % 4);
}

struct write_job {
    const struct tuned *tuned;
    const struct weight *weight;
    int32_t first_output;
    const char *source;
    enum dtype source_dtype;
};

static void write_rows(void *argument, struct range rows, int32_t thread)
{
    (void)thread;
    const struct write_job *job = argument;
    enum dtype dtype = job->tuned->host.base.weight_dtype;
    int32_t width = job->tuned->kernels->panel_width;
    size_t inputs = (size_t)job->weight->shape.inputs;
    for (int32_t row = rows.first; row < rows.first + rows.count; row++) {
        struct column column = find_column(job->weight, width, job->first_output + row);
        for (size_t first = 0; first < inputs; first += CONVERSION_LENGTH) {
            float converted[CONVERSION_LENGTH];
            size_t count = MIN(inputs - first, (size_t)CONVERSION_LENGTH);
            const char *values = job->source + (row * inputs + first) * dtype_size(job->source_dtype);
            if (job->source_dtype != dtype) {
                dtype_convert(converted, dtype, values, job->source_dtype, count);
                values = (const char *)converted;
            }
            scatter(dtype, (size_t)width, column, first, count, values);
        }
    }
}

void tuned_weight_write(struct backend *backend, struct weight *weight, struct range rows, const void *source,
                        enum dtype source_dtype)
{
    struct write_job job = {(struct tuned *)backend, weight, rows.first, source, source_dtype};
    tuned_for_rows((struct tuned *)backend, rows.count, (size_t)weight->shape.inputs, write_rows, &job);
}

struct embed_job {
    const struct tuned *tuned;
    const struct weight *table;
    const int32_t *tokens;
    float *partial;
    float *residual;
};

static void embed_rows(void *argument, struct range rows, int32_t thread)
{
    (void)thread;
    const struct embed_job *job = argument;
    enum dtype dtype = job->tuned->host.base.weight_dtype;
    int32_t width = job->tuned->kernels->panel_width;
    size_t hidden = (size_t)job->table->shape.inputs;
    memset(job->residual + rows.first * hidden, 0, rows.count * hidden * sizeof(float));
    for (int32_t row = rows.first; row < rows.first + rows.count; row++) {
        float *out = job->partial + row * hidden;
        int32_t output = host_backend_embedding_row(&job->tuned->host, job->tokens[row]);
        if (output < 0) {
            memset(out, 0, hidden * sizeof(float));
            continue;
        }
        struct column column = find_column(job->table, width, output);
        for (size_t i = 0; i < hidden; i++)
            out[i] = dtype_load(column.panel, dtype, element_index(dtype, (size_t)width, column.place, i));
    }
}

void tuned_embed(struct backend *backend, const struct batch *batch, const struct weight *table,
                 float *partial, float *residual)
{
    struct embed_job job = {(struct tuned *)backend, table, batch->tokens, partial, residual};
    tuned_for_rows((struct tuned *)backend, batch->row_count, (size_t)table->shape.inputs, embed_rows, &job);
}
