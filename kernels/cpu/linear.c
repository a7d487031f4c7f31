/* Cuts a matrix product into work items: a band of rows that stays in a core's cache, times a run of weight
 * blocks. */
#include "kernels/cpu/tuned.h"

#define BAND_BYTES (256 * KIB)
#define MIN_BAND_ROWS (8 * TILE_ROWS)
#define MAX_BAND_ROWS (16 * TILE_ROWS)
/* Work items per thread when arithmetic, not memory, sets the pace. More even out the finish, but restart the
 * streams. */
#define ITEMS_PER_THREAD 8

struct linear_job {
    const struct tuned *tuned;
    const struct weight *weight;
    const float *source;
    const char *in;
    size_t in_stride;
    float *out;
    bool ungated;       /* a gated weight's products are stored as they are */
    bool splits_blocks; /* a run may begin or end between a block's two panels */
    int32_t rows;
    int32_t bands;
    int32_t runs; /* per band */
};

const struct matrix_kernel *tuned_matrix_kernel(const struct tuned *tuned, enum weight_format format)
{
    enum dtype dtype = tuned->host.base.weight_dtype;
    if (format != WEIGHT_FLOAT)
        return &tuned->set.integers->matrix[format];
    if (tuned->set.bfloat16_dot && dtype == DTYPE_BFLOAT16 &&
        tuned->host.options.compute.dtype != DTYPE_FLOAT32)
        return tuned->set.bfloat16_dot;
    return &tuned->kernels->matrix[dtype];
}

/* A group of rounded inputs must not cross a block of an exact sum. */
const struct matrix_kernel *tuned_coded_kernel(const struct tuned *tuned, struct weight_shape shape)
{
    bool rounds_inputs = tuned->set.integers && !quantize_has_fp8_codes(shape.format) &&
                         tuned->host.options.compute.dtype != DTYPE_FLOAT32 &&
                         shape.exact_block % QUANTIZE_GROUP == 0;
    return rounds_inputs ? &tuned->set.integers->coded[shape.format] : &tuned->kernels->coded[shape.format];
}

/* An odd number of cache lines, so that a band's rows spread over the cache's sets. */
static size_t prepared_row_bytes(size_t inputs, size_t group_bytes)
{
    return (DIVIDE_UP(DIVIDE_UP(inputs, QUANTIZE_GROUP) * group_bytes, 64) | 1) * 64;
}

bool tuned_linear_reserve(struct tuned *tuned, int32_t inputs)
{
    const struct backend_options *options = &tuned->host.options;
    if (tuned->prepared_rows && inputs <= tuned->prepared_width)
        return true;
    size_t group_bytes = MAX(tuned_matrix_kernel(tuned, WEIGHT_FLOAT)->group_bytes,
                             options->quantized ? sizeof(struct input_group) : 0);
    tuned->prepared_width = inputs;
    tuned->prepared_rows =
        tuned_allocate(tuned, (size_t)options->max_rows, prepared_row_bytes((size_t)inputs, group_bytes));
    return tuned->prepared_rows;
}

static void prepare_rows(void *argument, struct range rows, int32_t thread)
{
    (void)thread;
    const struct linear_job *job = argument;
    size_t inputs = (size_t)job->weight->shape.inputs;
    for (int32_t row = rows.first; row < rows.first + rows.count; row++)
        job->weight->kernel->prepare(job->tuned->prepared_rows + row * job->in_stride,
                                     job->source + row * inputs, inputs);
}

/* A band of rows times a block of outputs, over `inputs`. The caller says where the sums go. */
static struct product plan_product(const struct linear_job *job, struct range band, int32_t block,
                                   struct range inputs)
{
    const struct weight *weight = job->weight;
    const struct matrix_kernel *kernel = weight->kernel;
    enum weight_format format = weight->shape.format;
    size_t width = (size_t)kernel->panel_width;
    size_t input_bytes = width * dtype_size(job->tuned->host.base.weight_dtype); /* across a panel */
    if (format != WEIGHT_FLOAT)
        input_bytes = width / (size_t)quantize_codes_per_byte(format);
    int32_t span = weight->shape.scale_span;
    size_t header_at = span ? panel_span_offset(format, width, (size_t)(inputs.first / span))
                            : inputs.first / QUANTIZE_GROUP * panel_group_header_bytes(format, width);
    size_t in_group_bytes = kernel->prepare ? kernel->group_bytes : QUANTIZE_GROUP * sizeof(float);
    struct product product = {
        .in = job->in + band.first * job->in_stride + inputs.first * in_group_bytes / QUANTIZE_GROUP,
        .in_stride = job->in_stride,
        .rows = band.count,
        .inputs = inputs.count,
        .panel_bytes =
            inputs.count == weight->shape.inputs ? weight->panel_bytes : inputs.count * input_bytes,
        .out_stride = 2 * width,
        .scale_span = span,
        .first_span = span ? span - inputs.first % span : 0,
    };
    for (int half = 0; half < 2; half++) {
        const char *panel = weight->panels + (half * weight->blocks + block) * weight->panel_bytes;
        product.panels[half] = panel + weight->codes_offset + inputs.first * input_bytes;
        product.headers[half] = panel + header_at;
        product.factors[half] = (const float *)panel;
    }
    return product;
}

static void multiply_block(const struct linear_job *job, struct range band, int32_t block)
{
    const struct weight *weight = job->weight;
    const struct cpu_kernels *kernels = job->tuned->kernels;
    bool gated = weight->shape.gated;
    size_t width = (size_t)weight->kernel->panel_width;
    size_t columns = (size_t)(gated ? weight->shape.outputs / 2 : weight->shape.outputs);
    size_t out_stride = job->ungated ? (size_t)weight->shape.outputs : columns;
    size_t first = block * (gated ? width : 2 * width);
    float *out = job->out + band.first * out_stride + first;

    _Alignas(64) float staging[MAX_BAND_ROWS * 2 * MAX_PANEL_WIDTH];
    bool direct = !gated && first + 2 * width <= out_stride;
    struct product product = plan_product(job, band, block, (struct range){0, weight->shape.inputs});
    product.out = direct ? out : staging;
    product.out_stride = direct ? out_stride : 2 * width;
    weight->kernel->multiply(&product);
    for (int32_t row = 0; !direct && row < band.count; row++) {
        float *sums = staging + row * product.out_stride;
        size_t count = gated ? MIN(width, columns - first) : columns - first;
        if (gated && !job->ungated) {
            tuned_gate(kernels, &weight->shape, out + row * out_stride, sums, sums + width, count);
            continue;
        }
        memcpy(out + row * out_stride, sums, count * sizeof(float));
        if (gated)
            memcpy(out + row * out_stride + columns, sums + width, count * sizeof(float));
    }
}

/* One panel of an ungated block. The kernel multiplies that panel twice, and reads it from memory once. */
static void multiply_panel(const struct linear_job *job, struct range band, int32_t panel)
{
    const struct weight *weight = job->weight;
    size_t width = (size_t)weight->kernel->panel_width;
    size_t outputs = (size_t)weight->shape.outputs;
    size_t first = panel * width;
    _Alignas(64) float staging[TILE_ROWS * 2 * MAX_PANEL_WIDTH];
    struct product product = plan_product(job, band, panel / 2, (struct range){0, weight->shape.inputs});
    product.panels[1 - panel % 2] = product.panels[panel % 2];
    product.headers[1 - panel % 2] = product.headers[panel % 2];
    product.factors[1 - panel % 2] = product.factors[panel % 2];
    product.out = staging;
    weight->kernel->multiply(&product);
    for (int32_t row = 0; first < outputs && row < band.count; row++)
        memcpy(job->out + (band.first + row) * outputs + first, staging + row * product.out_stride,
               MIN(width, outputs - first) * sizeof *staging);
}

/* `multiply_block` into the host's `grid_units`, a block of inputs at a time. */
static void multiply_block_exactly(const struct linear_job *job, struct range band, int32_t block)
{
    struct weight_shape shape = job->weight->shape;
    size_t width = 2 * (size_t)job->weight->kernel->panel_width;
    _Alignas(64) float sums[MAX_BAND_ROWS * 2 * MAX_PANEL_WIDTH];
    _Alignas(64) double totals[MAX_BAND_ROWS * 2 * MAX_PANEL_WIDTH];
    memset(totals, 0, band.count * width * sizeof *totals);
    for (int32_t first = 0; first < shape.inputs; first += shape.exact_block) {
        struct range inputs = {first, MIN(shape.exact_block, shape.inputs - first)};
        struct product product = plan_product(job, band, block, inputs);
        product.out = sums;
        job->weight->kernel->multiply(&product);
        job->tuned->kernels->add_grid_units(totals, sums, band.count * width);
    }
    size_t outputs = (size_t)shape.outputs;
    for (int32_t row = 0; row < band.count; row++)
        memcpy(job->tuned->host.grid_units + (band.first + row) * outputs + block * width,
               totals + row * width, MIN(width, outputs - block * width) * sizeof *totals);
}

static void run_item(void *argument, int32_t item, int32_t thread)
{
    (void)thread;
    const struct linear_job *job = argument;
    /* Bands are cut on whole tiles. */
    int32_t tile_rows = job->weight->kernel->tile_rows;
    struct range tiles = range_split(DIVIDE_UP(job->rows, tile_rows), job->bands, item / job->runs);
    struct range band = {tiles.first * tile_rows,
                         MIN(tiles.count * tile_rows, job->rows - tiles.first * tile_rows)};
    int32_t unit = job->splits_blocks ? 1 : 2;
    struct range units = range_split(2 * job->weight->blocks / unit, job->runs, item % job->runs);
    int32_t panel = units.first * unit;
    int32_t end = panel + units.count * unit;
    if (panel % 2 && panel < end)
        multiply_panel(job, band, panel++);
    for (; panel + 2 <= end; panel += 2)
        (job->weight->shape.exact_block ? multiply_block_exactly : multiply_block)(job, band, panel / 2);
    if (panel < end)
        multiply_panel(job, band, panel);
}

static void multiply(struct tuned *tuned, int32_t rows, const float *in, const struct weight *weight,
                     float *out, bool ungated)
{
    if (rows == 0 || weight->blocks == 0)
        return;
    in = tuned_reorder_inputs(tuned, weight, rows, in);
    size_t inputs = (size_t)weight->shape.inputs;
    struct linear_job job = {
        .tuned = tuned,
        .weight = weight,
        .source = in,
        .in = (const char *)in,
        .in_stride = inputs * sizeof(float),
        .out = out,
        .ungated = ungated,
        .rows = rows,
    };
    if (weight->kernel->prepare) {
        job.in = tuned->prepared_rows;
        job.in_stride = prepared_row_bytes(inputs, weight->kernel->group_bytes);
        tuned_for_rows(tuned, rows, inputs, prepare_rows, &job);
    }

    int32_t tile_rows = weight->kernel->tile_rows;
    int32_t fitting = (int32_t)(BAND_BYTES / MAX(job.in_stride, (size_t)1));
    int32_t band_tiles = MAX(MIN_BAND_ROWS, MIN(fitting, MAX_BAND_ROWS)) / tile_rows;
    job.bands = DIVIDE_UP(DIVIDE_UP(rows, tile_rows), band_tiles);
    int32_t items = tuned->threads * (rows > tile_rows && tuned->threads > 1 ? ITEMS_PER_THREAD : 1);
    /* With a row or two, a product lasts as long as its largest share takes to read. */
    job.splits_blocks = rows <= 2 && !weight->shape.gated && !weight->shape.exact_block;
    job.runs = MIN(DIVIDE_UP(items, job.bands), weight->blocks * (job.splits_blocks ? 2 : 1));
    pool_run(tuned->pool, job.bands * job.runs, run_item, &job);
}

void tuned_multiply_ungated(struct tuned *tuned, int32_t rows, const float *in, const struct weight *weight,
                            float *out)
{
    multiply(tuned, rows, in, weight, out, true);
}

void tuned_linear(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                  void *out, enum dtype out_dtype)
{
    CHECK(out_dtype == DTYPE_FLOAT32 && !weight->shape.gated);
    struct tuned *tuned = (struct tuned *)backend;
    multiply(tuned, rows, in, weight, out, false);
    if (weight->shape.exact_block)
        host_backend_sum_exactly(&tuned->host, (size_t)rows * weight->shape.outputs, 0, out);
}

void tuned_gated_linear(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                        void *out)
{
    CHECK(weight->shape.gated);
    multiply((struct tuned *)backend, rows, in, weight, out, false);
}
