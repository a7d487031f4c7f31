/* Packs weights into the panels of kernels.h, and reads embedding rows back out of them. */
#include "kernels/cpu/tuned.h"

/* Rows of another dtype are converted this many inputs at a time. */
#define CONVERSION_LENGTH 512

static size_t groups_of(struct weight_shape shape)
{
    return DIVIDE_UP((size_t)shape.inputs, QUANTIZE_GROUP);
}

struct weight *tuned_weight_create(struct backend *backend, struct weight_shape shape)
{
    const struct tuned *tuned = (struct tuned *)backend;
    const struct matrix_kernel *kernel =
        shape.scale_span ? tuned_coded_kernel(tuned, shape) : tuned_matrix_kernel(tuned, shape.format);
    size_t width = (size_t)kernel->panel_width;
    struct weight packed = {
        .shape = shape, .kernel = kernel, .blocks = DIVIDE_UP(shape.outputs, 2 * kernel->panel_width)};
    size_t row_bytes = quantize_row_bytes(shape.format, shape.inputs);
    if (shape.format == WEIGHT_FLOAT) {
        row_bytes = ROUND_UP((size_t)shape.inputs, 2) * dtype_size(backend->weight_dtype);
    } else if (shape.scale_span) {
        size_t spans = (size_t)DIVIDE_UP(quantize_whole_row(shape.inputs), shape.scale_span);
        packed.codes_offset = ROUND_UP(panel_span_offset(shape.format, width, spans), 64);
        row_bytes += shape.exact_block ? TURN_INPUTS : 0;
    } else {
        packed.codes_offset = panel_codes_offset(shape.format, width, groups_of(shape));
    }
    packed.panel_bytes = packed.codes_offset + row_bytes * width;
    struct weight *weight = host_backend_allocate(backend, sizeof *weight);
    packed.panels = host_backend_allocate(
        backend, shape.read_by_heads ? weight_shape_bytes(shape, tuned_dtype_by_heads(tuned))
                                     : 2 * packed.panel_bytes * packed.blocks);
    if (!weight || !packed.panels)
        return NULL;
    *weight = packed;
    return weight;
}

struct panel_column tuned_find_column(const struct weight *weight, int32_t output)
{
    int32_t width = weight->kernel->panel_width;
    int32_t half = output / width % 2;
    int32_t block = output / (2 * width);
    if (weight->shape.gated) {
        half = output / (weight->shape.outputs / 2);
        output %= weight->shape.outputs / 2;
        block = output / width;
    }
    return (struct panel_column){weight->panels +
                                     (size_t)(half * weight->blocks + block) * weight->panel_bytes,
                                 (size_t)(output % width)};
}

/* The index, in elements of the panel, of a column's weight for `input`. */
static size_t element_index(enum dtype dtype, size_t width, size_t place, size_t input)
{
    return dtype == DTYPE_BFLOAT16 ? (input / 2 * width + place) * 2 + input % 2 : input * width + place;
}

/* Writes `count` weights from the even input `first` on. */
static void scatter(enum dtype dtype, size_t width, struct panel_column column, size_t first, size_t count,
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

/* Where a column keeps one group. */
struct group_place {
    char *scale;
    uint8_t *zero_steps;
    uint8_t *words;
    size_t word_stride;
    int shift; /* of its codes in their bytes */
};

static struct group_place find_group(const struct weight *weight, struct panel_column column, size_t group)
{
    enum weight_format format = weight->shape.format;
    size_t width = (size_t)weight->kernel->panel_width;
    size_t words = width / (size_t)quantize_codes_per_byte(format); /* across the panel */
    char *header = column.panel + group * panel_group_header_bytes(format, width);
    char *codes = column.panel + weight->codes_offset + group * QUANTIZE_GROUP * words;
    bool is_high = column.place >= words;
    return (struct group_place){header + 2 * column.place, (uint8_t *)header + 2 * width + column.place,
                                (uint8_t *)codes + 4 * (column.place - (is_high ? words : 0)), 4 * words,
                                is_high ? 4 : 0};
}

void tuned_store_group_codes(const struct weight *weight, struct panel_column column, size_t group,
                             const uint8_t *codes)
{
    struct group_place place = find_group(weight, column, group);
    for (size_t quad = 0; quad < QUANTIZE_GROUP / 4; quad++) {
        uint32_t word;
        uint32_t old;
        memcpy(&word, codes + 4 * quad, sizeof word);
        if (quantize_codes_per_byte(weight->shape.format) == 2) {
            memcpy(&old, place.words + quad * place.word_stride, sizeof old);
            word = word << place.shift | (old & 0xF0F0F0F0U >> place.shift);
        } else if (weight->kernel->signed_codes) {
            word ^= 0x80808080U;
        }
        memcpy(place.words + quad * place.word_stride, &word, sizeof word);
    }
}

static void store_group(const struct weight *weight, struct panel_column column, size_t index,
                        const struct quantized_group *group)
{
    struct group_place place = find_group(weight, column, index);
    dtype_store(place.scale, DTYPE_BFLOAT16, 0, group->scale);
    if (weight->shape.format == WEIGHT_INT4)
        *place.zero_steps = group->zero_steps;
    tuned_store_group_codes(weight, column, index, group->codes);
}

static float load_quantized(const struct weight *weight, struct group_place place, size_t input)
{
    float scale = dtype_load(place.scale, DTYPE_BFLOAT16, 0);
    uint8_t byte = place.words[input / 4 * place.word_stride + input % 4];
    if (weight->shape.format == WEIGHT_INT8)
        return quantize_value(WEIGHT_INT8, byte ^ (weight->kernel->signed_codes ? 0x80 : 0), scale, 0);
    return quantize_value(WEIGHT_INT4, byte >> place.shift & 15, scale, *place.zero_steps);
}

struct writing {
    const struct weight *weight;
    struct range outputs;
    void (*write_rows)(void *job, struct range rows, int32_t thread);
    void *job;
};

/* The number of the panel that holds an output, if panels are counted in the order of their outputs. */
static int32_t panel_of(const struct weight *weight, int32_t output)
{
    int32_t width = weight->kernel->panel_width;
    int32_t gates = weight->shape.gated ? weight->shape.outputs / 2 : 0;
    return output < gates ? output / width : DIVIDE_UP(gates, width) + (output - gates) / width;
}

/* Moves both ends of the rows on to where a panel begins. */
static void write_whole_panels(void *argument, struct range rows, int32_t thread)
{
    const struct writing *writing = argument;
    int32_t ends[2] = {rows.first, rows.first + rows.count};
    for (int i = 0; i < 2; i++)
        while (ends[i] > 0 && ends[i] < writing->outputs.count &&
               panel_of(writing->weight, writing->outputs.first + ends[i]) ==
                   panel_of(writing->weight, writing->outputs.first + ends[i] - 1))
            ends[i]++;
    writing->write_rows(writing->job, (struct range){ends[0], ends[1] - ends[0]}, thread);
}

void tuned_for_outputs(struct tuned *tuned, const struct weight *weight, struct range outputs,
                       void (*write_rows)(void *job, struct range rows, int32_t thread), void *job)
{
    struct writing writing = {weight, outputs, write_rows, job};
    tuned_for_rows(tuned, outputs.count, (size_t)weight->shape.inputs, write_whole_panels, &writing);
}

/* Writes `count` weights from the start of a group on. `values` has room to be padded to whole groups. */
static void quantize(const struct weight *weight, struct panel_column column, size_t first, size_t count,
                     float *values)
{
    memset(values + count, 0, (ROUND_UP(count, QUANTIZE_GROUP) - count) * sizeof *values);
    for (size_t done = 0; done < count; done += QUANTIZE_GROUP) {
        struct quantized_group group = quantize_group(weight->shape.format, values + done);
        store_group(weight, column, (first + done) / QUANTIZE_GROUP, &group);
    }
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
    const struct weight *weight = job->weight;
    bool integers = weight->shape.format != WEIGHT_FLOAT;
    enum dtype dtype = integers ? DTYPE_FLOAT32 : job->tuned->host.base.weight_dtype;
    size_t inputs = (size_t)weight->shape.inputs;
    for (int32_t row = rows.first; row < rows.first + rows.count; row++) {
        if (weight->shape.scale_span) {
            tuned_round_row_to_fp8(weight, job->first_output + row,
                                   job->source + row * inputs * dtype_size(job->source_dtype),
                                   job->source_dtype);
            continue;
        }
        struct panel_column column = tuned_find_column(weight, job->first_output + row);
        for (size_t first = 0; first < inputs; first += CONVERSION_LENGTH) {
            float converted[CONVERSION_LENGTH];
            size_t count = MIN(inputs - first, (size_t)CONVERSION_LENGTH);
            const char *values = job->source + (row * inputs + first) * dtype_size(job->source_dtype);
            if (integers || job->source_dtype != dtype) {
                dtype_convert(converted, dtype, values, job->source_dtype, count);
                values = (const char *)converted;
            }
            if (integers)
                quantize(weight, column, first, count, converted);
            else
                scatter(dtype, (size_t)weight->kernel->panel_width, column, first, count, values);
        }
    }
}

void tuned_weight_write(struct backend *backend, struct weight *weight, struct range rows, const void *source,
                        enum dtype source_dtype)
{
    if (weight->shape.read_by_heads) {
        enum dtype dtype = tuned_dtype_by_heads((struct tuned *)backend);
        size_t inputs = (size_t)weight->shape.inputs;
        dtype_convert(weight->panels + rows.first * inputs * dtype_size(dtype), dtype, source, source_dtype,
                      rows.count * inputs);
        return;
    }
    struct write_job job = {(struct tuned *)backend, weight, rows.first, source, source_dtype};
    tuned_for_outputs((struct tuned *)backend, weight, rows, write_rows, &job);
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
    size_t width = (size_t)job->table->kernel->panel_width;
    size_t hidden = (size_t)job->table->shape.inputs;
    memset(job->residual + rows.first * hidden, 0, rows.count * hidden * sizeof(float));
    for (int32_t row = rows.first; row < rows.first + rows.count; row++) {
        float *out = job->partial + row * hidden;
        int32_t output = host_backend_embedding_row(&job->tuned->host, job->tokens[row]);
        if (output < 0) {
            memset(out, 0, hidden * sizeof(float));
            continue;
        }
        struct panel_column column = tuned_find_column(job->table, output);
        for (size_t i = 0; i < hidden; i++)
            out[i] = job->table->shape.format == WEIGHT_FLOAT
                         ? dtype_load(column.panel, dtype, element_index(dtype, width, column.place, i))
                         : load_quantized(job->table, find_group(job->table, column, i / QUANTIZE_GROUP),
                                          i % QUANTIZE_GROUP);
    }
}

void tuned_embed(struct backend *backend, const struct batch *batch, const struct weight *table,
                 float *partial, float *residual)
{
    CHECK(!table->shape.scale_span);
    struct embed_job job = {(struct tuned *)backend, table, batch->tokens, partial, residual};
    tuned_for_rows((struct tuned *)backend, batch->row_count, (size_t)table->shape.inputs, embed_rows, &job);
}
