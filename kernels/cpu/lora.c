/* Adapters beside a product. The base weight multiplies all rows at once, as ever. Then neighbouring rows
 * with one slot are a segment, and the threads share out the segments: first to shrink them, then to expand.
 */
#include "kernels/cpu/host_lora.h"
#include "kernels/cpu/tuned.h"

#define SEGMENT_ROWS 12
/* Where there are fewer segments than threads, a segment's lines and columns are shared out in such steps. */
#define LINE_STEP 4
#define COLUMN_STEP 64

struct lora_scratch {
    struct range *segments; /* [rows] */
    float *lows;            /* [rows, LORA_MAX_PARTS, max_lora_rank] */
    float *gate_and_up;     /* [rows, max_linear_outputs] */
};

struct lora_job {
    struct tuned *tuned;
    const struct lora_site *site;
    const int32_t *slots;
    struct weight_shape shape;
    const float *in;
    float *products; /* [rows, outputs] */
    float *gated;    /* [rows, outputs / 2] of a gated weight */
    double *units;   /* [rows, max_lora_rank] in place of `lows`, while they await an exact sum */
    int32_t segment_count;
    int32_t shares; /* of each segment */
};

void tuned_lora_init(struct tuned *tuned)
{
    const struct backend_options *options = &tuned->host.options;
    size_t rows = (size_t)options->max_rows;
    if (options->max_lora_rank == 0)
        return;
    struct lora_scratch scratch = {
        .segments = tuned_allocate(tuned, rows, sizeof(struct range)),
        .lows = tuned_allocate(tuned, rows * host_lows_stride(&tuned->host), sizeof(float)),
        .gate_and_up = tuned_allocate(tuned, rows * options->max_linear_outputs, sizeof(float)),
    };
    tuned->lora = tuned_allocate(tuned, 1, sizeof scratch);
    if (tuned->lora)
        *tuned->lora = scratch;
}

/* The base model's rows need one only to pass the gate. */
static void list_segments(struct lora_job *job, int32_t rows)
{
    for (int32_t first = 0, end; first < rows; first = end) {
        for (end = first + 1; end < MIN(rows, first + SEGMENT_ROWS) && job->slots[end] == job->slots[first];)
            end++;
        if (job->slots[first] || job->shape.gated)
            job->tuned->lora->segments[job->segment_count++] = (struct range){first, end - first};
    }
    job->shares = DIVIDE_UP(job->tuned->threads, MAX(job->segment_count, 1));
}

static struct range share_of(const struct lora_job *job, int32_t item, int32_t count, int32_t step)
{
    struct range steps = range_split(DIVIDE_UP(count, step), job->shares, item % job->shares);
    int32_t first = MIN(steps.first * step, count);
    return (struct range){first, MIN(steps.count * step, count - first)};
}

static float *lows_of(const struct tuned *tuned, int32_t row, int32_t part)
{
    return tuned->lora->lows + host_lows_index(&tuned->host, row, part);
}

/* Some rows of the input against some lines of a matrix [lines, inputs]. The caller says where the sums go.
 */
static struct thin_product plan_dots(const struct lora_job *job, struct range rows, size_t matrix,
                                     struct range lines)
{
    const struct lora_site *site = job->site;
    size_t inputs = (size_t)site->inputs;
    return (struct thin_product){
        .in = job->in + rows.first * inputs,
        .in_stride = inputs,
        .rows = rows.count,
        .matrix =
            lora_find(site, job->slots[rows.first], matrix + lines.first * inputs * dtype_size(site->dtype)),
        .dtype = site->dtype,
        .stride = inputs,
        .lines = lines.count,
        .columns = inputs,
        .scale = 1,
    };
}

/* As the base product does it: each block of inputs is summed by itself, and rounded to the grid. */
static void shrink_exactly(const struct lora_job *job, struct thin_product product, double *units)
{
    const struct cpu_kernels *kernels = job->tuned->kernels;
    size_t block = (size_t)job->site->block;
    for (size_t left = product.columns; left > 0; left -= product.columns) {
        product.columns = MIN(left, block);
        kernels->shrink(&product);
        for (size_t row = 0; row < (size_t)product.rows; row++)
            kernels->add_grid_units(units + row * job->tuned->host.options.max_lora_rank,
                                    product.out + row * product.out_stride, (size_t)product.lines);
        product.in += product.columns;
        product.matrix += product.columns * dtype_size(product.dtype);
    }
}

static void shrink_segment(void *argument, int32_t item, int32_t thread)
{
    (void)thread;
    const struct lora_job *job = argument;
    const struct tuned *tuned = job->tuned;
    struct range rows = tuned->lora->segments[item / job->shares];
    for (int32_t part = 0; part < job->site->part_count; part++) {
        struct lora_state state = lora_state_of(job->site, job->slots[rows.first], part);
        struct range lines = share_of(job, item, state.rank, LINE_STEP);
        if (lines.count == 0)
            continue;
        struct thin_product product = plan_dots(job, rows, job->site->parts[part].a, lines);
        product.out = lows_of(tuned, rows.first, part) + lines.first;
        product.out_stride = host_lows_stride(&tuned->host);
        product.scale = state.scale;
        if (job->units)
            shrink_exactly(job, product,
                           job->units + (size_t)rows.first * tuned->host.options.max_lora_rank + lines.first);
        else
            tuned->kernels->shrink(&product);
    }
}

static void expand_part(const struct lora_job *job, struct range rows, int32_t index, struct range columns)
{
    const struct lora_site *site = job->site;
    const struct lora_part *part = &site->parts[index];
    int32_t slot = job->slots[rows.first];
    struct lora_state state = lora_state_of(site, slot, index);
    if (state.rank == 0 && !state.has_shifts)
        return;
    job->tuned->kernels->expand(&(struct thin_product){
        .in = lows_of(job->tuned, rows.first, index),
        .in_stride = host_lows_stride(&job->tuned->host),
        .rows = rows.count,
        .matrix = lora_find(site, slot, part->b + columns.first * dtype_size(site->dtype)),
        .dtype = site->dtype,
        .stride = (size_t)part->outputs.count,
        .lines = state.rank,
        .columns = (size_t)columns.count,
        .factors =
            state.has_factors ? (const float *)lora_find(site, slot, part->factors) + columns.first : NULL,
        .shifts =
            state.has_shifts ? (const float *)lora_find(site, slot, part->shifts) + columns.first : NULL,
        .out = job->products + (size_t)rows.first * job->shape.outputs + part->outputs.first + columns.first,
        .out_stride = (size_t)job->shape.outputs,
    });
}

static void finish_segment(void *argument, int32_t item, int32_t thread)
{
    (void)thread;
    const struct lora_job *job = argument;
    const struct tuned *tuned = job->tuned;
    struct range rows = tuned->lora->segments[item / job->shares];
    size_t outputs = (size_t)job->shape.outputs;
    struct range columns = {0};
    for (int32_t index = 0; index < job->site->part_count; index++) {
        const struct lora_part *part = &job->site->parts[index];
        columns = share_of(job, item, part->outputs.count, COLUMN_STEP);
        if (lora_state_of(job->site, job->slots[rows.first], index).has_whole) {
            struct thin_product product = plan_dots(job, rows, part->whole, columns);
            product.out = job->products + rows.first * outputs + part->outputs.first + columns.first;
            product.out_stride = outputs;
            tuned->kernels->shrink(&product);
        }
        expand_part(job, rows, index, columns);
    }
    for (int32_t row = rows.first; job->shape.gated && row < rows.first + rows.count; row++) {
        float *gate = job->products + row * outputs + columns.first;
        tuned_gate(tuned->kernels, &job->shape, job->gated + row * outputs / 2 + columns.first, gate,
                   gate + outputs / 2, (size_t)columns.count);
    }
}

void tuned_adapted_linear(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                          const struct lora_site *site, const int32_t *slots, void *out, enum dtype out_dtype)
{
    CHECK(out_dtype == DTYPE_FLOAT32);
    struct tuned *tuned = (struct tuned *)backend;
    struct weight_shape shape = weight->shape;
    struct lora_job job = {.tuned = tuned,
                           .site = site,
                           .slots = slots,
                           .shape = shape,
                           .in = in,
                           .products = shape.gated ? tuned->lora->gate_and_up : out,
                           .gated = out};
    if (shape.exact_block)
        job.units = host_clear_low_units(&tuned->host, rows, shape.outputs);
    list_segments(&job, rows);
    tuned_multiply_ungated(tuned, rows, in, weight, job.products);
    pool_run(tuned->pool, job.segment_count * job.shares, shrink_segment, &job);
    if (!shape.exact_block || host_sum_with_lows(&tuned->host, rows, shape.outputs, out, tuned->lora->lows))
        pool_run(tuned->pool, job.segment_count * job.shares, finish_segment, &job);
}

struct embedding_job {
    struct lora_job lora;
    const int32_t *tokens;
};

static void adapt_embedded_rows(void *argument, struct range rows, int32_t thread)
{
    (void)thread;
    const struct embedding_job *embedding = argument;
    const struct lora_job *job = &embedding->lora;
    int32_t hidden = job->shape.outputs;
    for (int32_t row = rows.first; row < rows.first + rows.count; row++)
        if (host_shrink_token(&job->tuned->host, job->site, job->slots[row], embedding->tokens[row],
                              job->products + (size_t)row * hidden, lows_of(job->tuned, row, 0)))
            expand_part(job, (struct range){row, 1}, 0, (struct range){0, hidden});
}

void tuned_adapt_embedding(struct backend *backend, const struct batch *batch, const struct lora_site *site,
                           float *partial)
{
    struct tuned *tuned = (struct tuned *)backend;
    struct embedding_job job = {{.tuned = tuned,
                                 .site = site,
                                 .slots = batch->adapters,
                                 .shape.outputs = site->parts[0].outputs.count,
                                 .products = partial},
                                batch->tokens};
    tuned_for_rows(tuned, batch->row_count, (size_t)job.lora.shape.outputs, adapt_embedded_rows, &job);
}
