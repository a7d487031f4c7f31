/* Checks what the timed kernels computed at their real sizes: products and norms against sums on the host,
 * and attention and draws against the scalar reference. A fast kernel that is wrong must not yield a
 * figure. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "benchmarks/gpu/kernel_bench.h"
#include "kernels/cpu/cpu.h"

enum {
    COMPARED_OUTPUTS = 64 /* of a product's row */
};

/* Relative to a value's magnitude plus its row's root mean square. It allows eight roundings to bfloat16. */
static const double TOLERANCE = 0x1p-5;

/* `count` rows from `first` on. The caller frees them. */
static float *download_rows(const struct bench *bench, const void *device, enum dtype dtype, size_t width,
                            struct range rows)
{
    size_t count = width * (size_t)rows.count;
    void *stored = memory_new(count, dtype_size(dtype));
    float *values = memory_new(count, sizeof *values);
    bench->backend->ops->download(bench->backend, stored,
                                  (const char *)device + rows.first * width * dtype_size(dtype),
                                  count * dtype_size(dtype));
    dtype_convert(values, DTYPE_FLOAT32, stored, dtype, count);
    free(stored);
    return values;
}

static float *download_row(const struct bench *bench, const void *device, enum dtype dtype, int32_t width,
                           int32_t row)
{
    return download_rows(bench, device, dtype, (size_t)width, (struct range){row, 1});
}

static void compare(const char *what, int32_t row, const float *found, const float *expected, int32_t count)
{
    double squares = 0;
    for (int32_t i = 0; i < count; i++)
        squares += (double)expected[i] * expected[i];
    for (int32_t i = 0; i < count; i++) {
        char message[160];
        snprintf(message, sizeof message, "%s is wrong: row %d has %g where it should have %g", what, row,
                 found[i], expected[i]);
        require(fabsf(found[i] - expected[i]) <= TOLERANCE * (fabsf(expected[i]) + sqrt(squares / count)),
                message);
    }
}

static int32_t next_row(int32_t row, int32_t rows)
{
    return row < rows - 1 ? rows - 1 : rows;
}

static float weight_times(const struct bench *bench, struct weight_shape shape, int32_t output,
                          const float *in)
{
    const float *row = bench->random + (size_t)(output % (RANDOM_VALUES / shape.inputs)) * shape.inputs;
    double sum = 0;
    for (int32_t i = 0; i < shape.inputs; i++) {
        uint16_t rounded;
        dtype_store(&rounded, DTYPE_BFLOAT16, 0, row[i]);
        sum += (double)in[i] * dtype_load(&rounded, DTYPE_BFLOAT16, 0);
    }
    return (float)sum;
}

void values_check_product(const struct trial *trial, const struct batch *batch)
{
    const struct bench *bench = trial->bench;
    struct weight_shape shape = bench->shapes[trial->matrix];
    int32_t width = shape.outputs / (shape.gated ? 2 : 1);
    for (int32_t row = 0; row < batch->row_count; row = next_row(row, batch->row_count)) {
        float *in = download_row(bench, bench->in, DTYPE_BFLOAT16, shape.inputs, row);
        float *out = download_row(bench, bench->out, product_dtype(trial->matrix), width, row);
        float found[COMPARED_OUTPUTS];
        float expected[COMPARED_OUTPUTS];
        for (int32_t i = 0; i < COMPARED_OUTPUTS; i++) {
            int32_t output =
                i == 0 ? width - 1 : (int32_t)(random_at((uint64_t)row, (uint64_t)i) % (uint64_t)width);
            float sum = weight_times(bench, shape, output, in);
            found[i] = out[output];
            expected[i] =
                shape.gated ? sum / (1 + expf(-sum)) * weight_times(bench, shape, width + output, in) : sum;
        }
        compare("a product", row, found, expected, COMPARED_OUTPUTS);
        free(in);
        free(out);
    }
}

/* `partial` and `residual` began with the same values, and `partial` has been added to `residual` many times.
 * So the residual is a multiple of the original values, and the norm cancels that factor. */
void values_check_norm(const struct trial *trial, const struct batch *batch)
{
    const struct bench *bench = trial->bench;
    int32_t hidden = bench->size.hidden;
    for (int32_t row = 0; row < batch->row_count; row = next_row(row, batch->row_count)) {
        float *expected = download_row(bench, bench->partial, DTYPE_FLOAT32, hidden, row);
        float *found = download_row(bench, bench->out, DTYPE_BFLOAT16, hidden, row);
        double squares = 0;
        for (int32_t i = 0; i < hidden; i++)
            squares += (double)expected[i] * expected[i];
        for (int32_t i = 0; i < hidden; i++)
            expected[i] *= bench->random[i] / (float)sqrt(squares / hidden);
        compare("a norm", row, found, expected, hidden);
        free(expected);
        free(found);
    }
}

void values_start(struct bench *bench)
{
    struct error error;
    int32_t context = bench->size.context;
    const struct head_layout *heads = &bench->shape.heads;
    struct backend *reference = bench->reference =
        cpu_backend_create(&bench->options, CPU_KERNELS_SCALAR, &error);
    require(reference, error.message);
    bench->reference_attention = reference->ops->attention_kind_create(reference, bench->shape);
    bench->reference_pool = reference->ops->kv_pool_create(reference, heads, 1, context / KV_PAGE_TOKENS);
    require(bench->reference_attention && bench->reference_pool,
            "the host has too little memory for the reference");

    int32_t *positions = memory_new((size_t)context, sizeof *positions);
    for (int32_t i = 0; i < context; i++)
        positions[i] = i;
    float *qkv =
        download_rows(bench, bench->in, DTYPE_BFLOAT16, (size_t)qkv_width(heads), (struct range){0, context});
    float *rotations = memory_new((size_t)context * heads->head_size, sizeof *rotations);
    struct batch batch = {.row_count = context, .positions = positions, .kv_rows = positions};
    reference->ops->rope_rotations(reference, &batch, heads->head_size, bench->random, 1, rotations);
    reference->ops->rope_and_store(reference, &batch, bench->reference_attention, rotations, qkv,
                                   bench->reference_pool, 0);
    free(positions);
    free(qkv);
    free(rotations);
}

void values_check_attention(const struct trial *trial, const struct batch *batch)
{
    const struct bench *bench = trial->bench;
    const struct head_layout *heads = &bench->shape.heads;
    int32_t width = heads->queries.count * heads->head_size;
    int32_t run_pages = DIVIDE_UP(trial->context, KV_PAGE_TOKENS);
    int32_t *pages = memory_new((size_t)run_pages, sizeof *pages);
    float *expected = memory_new((size_t)width, sizeof *expected);
    for (int32_t row = 0; row < batch->row_count; row = next_row(row, batch->row_count)) {
        for (int32_t i = 0; i < run_pages; i++)
            pages[i] = batch->pages[batch->runs[row / trial->rows].first_page + i] %
                       (bench->size.context / KV_PAGE_TOKENS);
        float *qkv = download_row(bench, bench->in, DTYPE_BFLOAT16, qkv_width(heads), row);
        float *found = download_row(bench, bench->out, DTYPE_BFLOAT16, width, row);
        struct batch_run run = {.row_count = 1, .first_position = batch->positions[row]};
        struct batch alone = {
            1, 1, run_pages, .positions = &batch->positions[row], .runs = &run, .pages = pages};
        bench->reference->ops->attention(
            bench->reference, &alone, bench->reference_attention, qkv, bench->reference_pool, 0,
            (struct attention_rule){.scale = 1 / sqrtf((float)heads->head_size)}, expected);
        compare("attention, or the KV cache that it read,", row, found, expected, width);
        free(qkv);
        free(found);
    }
    free(pages);
    free(expected);
}

struct reference_draw {
    struct backend *reference;
    const float *logits;
};

static void draw(void *context, const struct batch *batch)
{
    const struct reference_draw *call = context;
    call->reference->ops->sample(call->reference, batch, call->logits);
}

void values_check_draws(const struct trial *trial, const struct batch *batch, const struct sample *samples)
{
    const struct bench *bench = trial->bench;
    struct backend *reference = bench->reference;
    for (int32_t row = 0; row < batch->draw_count; row = next_row(row, batch->draw_count)) {
        float *logits = download_row(bench, bench->logits, DTYPE_FLOAT32, bench->size.vocabulary, row);
        struct sample expected;
        struct error error;
        reference->ops->submit(reference, &(struct batch){.draw_count = 1, .draws = &batch->draws[row]}, draw,
                               &(struct reference_draw){reference, logits});
        reference->ops->collect(reference, true, &expected, &error);
        require(samples[row].chosen.token == expected.chosen.token, "a drawn token is wrong");
        for (int32_t i = 0; i < trial->sampling.logprobs; i++)
            require(samples[row].top[i].token == expected.top[i].token &&
                        fabsf(samples[row].top[i].logprob - expected.top[i].logprob) < 1e-3F,
                    "a list of logprobs is wrong");
        free(logits);
    }
}
