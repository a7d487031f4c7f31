#include "benchmarks/gpu/path_model.h"

#include <math.h>

#include "base/clock.h"
#include "base/memory.h"
#include "kernels/check/random_codes.h"

enum {
    TOKENS = 64,
    PIECE_ROWS = 256, /* every weight repeats so many rows */
    TIMED_STEPS = 3,
};

static const double LONG_STEP_SECONDS = 0.1; /* which is not worth timing again */

static void *seeded_values(size_t count, enum dtype dtype, float scale, uint64_t key)
{
    void *values = memory_new(count, dtype_size(dtype));
    for (size_t i = 0; i < count; i++)
        dtype_store(values, dtype, i, ((float)(random_at(key, i) >> 40) * 0x1p-23F - 1) * scale);
    return values;
}

static void *seeded_array(const struct path_model *model, size_t count, enum dtype dtype)
{
    const struct ops *ops = model->backend->ops;
    size_t size = dtype_size(dtype);
    char *device = ops->allocate(model->backend, count * size);
    require(device, "the GPU has too little free memory");
    size_t piece = MIN(count, (size_t)RANDOM_VALUES - 3); /* which no row's width divides */
    void *values = seeded_values(piece, dtype, 1, 0);
    for (size_t done = 0; done < count; done += piece)
        ops->upload(model->backend, device + done * size, values, MIN(count - done, piece) * size);
    free(values);
    return device;
}

/* Any byte is an integer code, and so is an FP8 one without its lowest bit, which is no NaN. */
static void write_codes(struct backend *backend, struct weight *weight, struct weight_shape shape,
                        float scale)
{
    size_t words = PIECE_ROWS * quantize_row_bytes(shape.format, shape.inputs) / sizeof(uint64_t);
    size_t spans = (size_t)PIECE_ROWS * DIVIDE_UP(shape.inputs, shape.scale_span);
    int levels = shape.format == WEIGHT_INT4 ? 16 : 256;
    uint64_t *codes = memory_new(words, sizeof *codes);
    float *scales = seeded_values(spans, DTYPE_FLOAT32, 4 * scale / (float)levels, 1);
    uint8_t *zeros = memory_new(spans, 1);
    for (size_t i = 0; i < words; i++)
        codes[i] = random_at(2, i) & (shape.format == WEIGHT_FP8 ? 0xFEFEFEFEFEFEFEFEU : UINT64_MAX);
    memset(zeros, shape.format == WEIGHT_FP8 ? 0 : levels / 2, spans);
    if (random_codes_cover(shape.format))
        random_codes_fill(shape.format, PIECE_ROWS, shape.inputs, shape.scale_span, ldexpf(4, ilogbf(scale)),
                          2, (uint8_t *)codes, scales, zeros);
    for (int32_t first = 0; first < shape.outputs; first += PIECE_ROWS)
        backend->ops->weight_write_codes(backend, weight,
                                         (struct range){first, MIN(PIECE_ROWS, shape.outputs - first)},
                                         &(struct weight_codes){(uint8_t *)codes, scales, zeros});
    free(codes), free(scales), free(zeros);
}

static struct weight *seeded_weight(const struct path_model *model, struct weight_shape shape,
                                    enum weight_format format)
{
    struct backend *backend = model->backend;
    float scale = 1 / sqrtf((float)shape.inputs);
    shape.format = format;
    if (format != WEIGHT_FLOAT)
        shape.scale_span = model->path.span ? model->path.span : quantize_whole_row(shape.inputs);
    struct weight *weight = backend->ops->weight_create(backend, shape);
    require(weight, "the GPU has too little free memory");
    if (format != WEIGHT_FLOAT) {
        write_codes(backend, weight, shape, scale);
        return weight;
    }
    void *values = seeded_values((size_t)PIECE_ROWS * shape.inputs, DTYPE_BFLOAT16, scale, 3);
    for (int32_t first = 0; first < shape.outputs; first += PIECE_ROWS)
        backend->ops->weight_write(backend, weight,
                                   (struct range){first, MIN(PIECE_ROWS, shape.outputs - first)}, values,
                                   DTYPE_BFLOAT16);
    free(values);
    return weight;
}

static void create_mixture(struct path_model *model)
{
    struct expert_routing routing = model->size.routing;
    int32_t hidden = model->size.expert_hidden;
    struct expert *experts = memory_new((size_t)routing.experts, sizeof *experts);
    struct weight_shape gate_up = {2 * routing.width, hidden, true, .experts = routing.experts};
    struct weight_shape down = {hidden, routing.width, .experts = routing.experts};
    for (int32_t i = 0; i < routing.experts; i++) {
        experts[i].gate_up = seeded_weight(model, gate_up, model->path.format);
        experts[i].down = seeded_weight(model, down, model->path.format);
    }
    struct weight *router =
        seeded_weight(model, (struct weight_shape){routing.experts, .inputs = hidden}, WEIGHT_FLOAT);
    model->mixture = model->backend->ops->mixture_create(model->backend, routing, router, experts);
    require(model->mixture, "the GPU has too little free memory");
    free(experts);
}

static void create_weights(struct path_model *model)
{
    struct path_sizes size = model->size;
    enum path_work work = model->path.work;
    const struct weight_shape shapes[] = {[QKV] = {qkv_width(&size.heads), .inputs = size.hidden},
                                          [OUTPUT] = {size.hidden, .inputs = size.hidden},
                                          [GATE_UP] = {2 * size.mlp, size.hidden, .gated = true},
                                          [DOWN] = {size.hidden, .inputs = size.mlp}};
    model->table = seeded_weight(model, (struct weight_shape){TOKENS, .inputs = size.hidden}, WEIGHT_FLOAT);
    for (int32_t layer = 0; layer < size.layers; layer++)
        for (enum matrix matrix = QKV; matrix <= DOWN; matrix++)
            if (work == WORK_LAYER || (work == WORK_PRODUCT && matrix == GATE_UP))
                model->weights[layer][matrix] = seeded_weight(model, shapes[matrix], model->path.format);
    if (work == WORK_EXPERTS)
        create_mixture(model);
}

static void normalize(const struct path_model *model, int32_t rows)
{
    model->backend->ops->sum_and_normalize(
        model->backend, rows, model->partial, model->residual,
        &(struct norm){.scale = model->scales, .epsilon = 1e-5F, .width = model->size.hidden}, model->out);
}

static void attend(const struct path_model *model, const struct batch *batch, const void *qkv, int32_t layer)
{
    model->backend->ops->attention(
        model->backend, batch, model->kind, qkv, model->pool, layer,
        (struct attention_rule){.scale = 4 / sqrtf((float)model->size.heads.head_size)}, model->out);
}

static void run_layer(const struct path_model *model, const struct batch *batch, int32_t layer)
{
    struct backend *backend = model->backend;
    const struct ops *ops = backend->ops;
    struct weight *const *weights = model->weights[layer];
    int32_t rows = batch->row_count;
    if (layer == 0) {
        ops->embed(backend, batch, model->table, model->partial, model->residual);
        normalize(model, rows);
    }
    ops->linear(backend, rows, model->out, weights[QKV], model->qkv, DTYPE_BFLOAT16);
    ops->normalize_and_store(backend, batch, model->kind, &model->size.heads,
                             &(struct head_norms){model->scales, model->scales, .epsilon = 1e-5F},
                             model->rotations, model->qkv, model->pool, layer);
    attend(model, batch, model->qkv, layer);
    ops->linear(backend, rows, model->out, weights[OUTPUT], model->partial, DTYPE_FLOAT32);
    normalize(model, rows);
    ops->gated_linear(backend, rows, model->out, weights[GATE_UP], model->activated);
    ops->linear(backend, rows, model->activated, weights[DOWN], model->partial, DTYPE_FLOAT32);
    normalize(model, rows);
}

/* A product is so short that a step goes over the layers several times, to dwarf its own upload and wait. */
static int32_t repeats_of(const struct path_model *model)
{
    return model->size.layers * (model->path.work == WORK_PRODUCT ? model->size.layers : 1);
}

static void forward(void *context, const struct batch *batch)
{
    const struct path_model *model = context;
    struct backend *backend = model->backend;
    int32_t rows = batch->row_count;
    for (int32_t repeat = 0; repeat < repeats_of(model); repeat++) {
        int32_t layer = repeat % model->size.layers;
        switch (model->path.work) {
        case WORK_PRODUCT:
            backend->ops->gated_linear(backend, rows, model->in, model->weights[layer][GATE_UP], model->out);
            break;
        case WORK_EXPERTS:
            backend->ops->run_mixture(backend, rows, model->mixture,
                                      (struct mixture_rows){model->in, model->in, model->partial,
                                                            model->size.expert_hidden,
                                                            .out_dtype = DTYPE_FLOAT32});
            break;
        case WORK_ATTENTION:
            attend(model, batch, model->in, layer);
            break;
        case WORK_LAYER:
            run_layer(model, batch, layer);
            break;
        case WORK_SUM:
            backend->ops->embed(backend, batch, model->table, model->partial, model->residual);
            normalize(model, rows);
            break;
        }
    }
}

static void store_keys(void *context, const struct batch *batch)
{
    const struct path_model *model = context;
    for (int32_t layer = 0; layer < model->size.layers; layer++)
        model->backend->ops->rope_and_store(model->backend, batch, model->kind, model->rotations, model->in,
                                            model->pool, layer);
}

/* Each run has pages of its own. */
static double run_step(struct path_model *model, forward_function work, int32_t run_count, int32_t rows,
                       int32_t context)
{
    int32_t run_pages = DIVIDE_UP(context, KV_PAGE_TOKENS);
    int32_t count = run_count * rows;
    int32_t page_count = run_count * run_pages;
    int32_t *tokens = memory_new((size_t)3 * count + page_count, sizeof *tokens);
    int32_t *positions = tokens + count;
    int32_t *kv_rows = positions + count;
    int32_t *pages = kv_rows + count;
    struct batch_run *runs = memory_new((size_t)run_count, sizeof *runs);
    for (int32_t i = 0; i < page_count; i++)
        pages[i] = i;
    for (int32_t row = 0; row < count; row++) {
        int32_t run = row / rows;
        runs[run] = (struct batch_run){run * rows, rows, context - rows, run * run_pages};
        tokens[row] = row % TOKENS;
        positions[row] = context - rows + row % rows;
        kv_rows[row] = run * run_pages * KV_PAGE_TOKENS + positions[row];
    }
    struct batch batch = {count, run_count, page_count, 0, tokens, positions, kv_rows, runs, .pages = pages};
    struct error error;
    double started = clock_seconds();
    model->backend->ops->submit(model->backend, &batch, work, model);
    require(model->backend->ops->collect(model->backend, true, NULL, &error) == STEP_DONE, error.message);
    double seconds = clock_seconds() - started;
    free(tokens), free(runs);
    return seconds;
}

void path_model_start(struct path_model *model, const struct cuda_plugin *plugin, struct collectives *shards,
                      const char *without)
{
    struct path_sizes size = model->size;
    struct range vocabulary[CUDA_MAX_DEVICES];
    for (int32_t rank = 0; rank < shards->count; rank++)
        vocabulary[rank] = range_split(TOKENS, shards->count, rank);
    struct backend_options options = {.collectives = shards,
                                      .checkpoint_dtype = DTYPE_BFLOAT16,
                                      .compute = {.gpu_memory_utilization = 0.9},
                                      .quantized = model->path.format != WEIGHT_FLOAT,
                                      .max_rows = size.rows,
                                      .max_slots = size.slots,
                                      .max_context = size.context,
                                      .max_hidden_size = size.hidden,
                                      .max_linear_inputs = size.mlp,
                                      .max_linear_outputs = 2 * size.mlp,
                                      .mixtures =
                                          mixture_limits_with((struct mixture_limits){0}, size.routing),
                                      .vocabulary = vocabulary};
    struct error error;
    struct backend *backend = model->backend = plugin->create_without(&options, without, &error);
    require(backend, error.message);
    model->kind = backend->ops->attention_kind_create(backend, (struct attention_shape){.heads = size.heads});
    create_weights(model);
    size_t rows = (size_t)size.rows;
    size_t widest = rows * (size_t)MAX(size.mlp, qkv_width(&size.heads));
    void **activations[] = {&model->in, &model->qkv, &model->activated, &model->out};
    for (size_t i = 0; i < COUNT_OF(activations); i++)
        *activations[i] = seeded_array(model, widest, DTYPE_BFLOAT16);
    model->scales = seeded_array(model, (size_t)size.hidden, DTYPE_FLOAT32);
    model->rotations = seeded_array(model, rows * size.heads.head_size, DTYPE_FLOAT32);
    model->partial = seeded_array(model, rows * size.hidden, DTYPE_FLOAT32);
    model->residual = seeded_array(model, rows * size.hidden, DTYPE_FLOAT32);
    require(backend->ops->prepare(backend, forward, model, &error), error.message);

    model->pool =
        backend->ops->kv_pool_create(backend, &size.heads, size.layers, size.context / KV_PAGE_TOKENS);
    require(model->kind && model->pool, "the GPU has too little free memory");
    require(backend->ops->record(backend, forward, model, &error), error.message);
    require(backend->replaced.count == 0, backend->replaced.items[0].reason);
    for (int32_t end = size.rows; end <= size.context; end += size.rows)
        run_step(model, store_keys, 1, size.rows, end);
}

double path_model_time(struct path_model *model, int32_t runs, int32_t rows, int32_t context)
{
    double best = run_step(model, forward, runs, rows, context);
    for (int step = 1; step < MIN(model->size.layers, TIMED_STEPS) && best < LONG_STEP_SECONDS; step++)
        best = fmin(best, run_step(model, forward, runs, rows, context));
    return best / repeats_of(model);
}

float *path_model_results(const struct path_model *model, int32_t rows, size_t *count)
{
    enum path_work work = model->path.work;
    enum dtype dtype = work == WORK_EXPERTS ? DTYPE_FLOAT32 : DTYPE_BFLOAT16;
    struct path_sizes size = model->size;
    *count = (size_t)rows * (size_t)(work == WORK_PRODUCT   ? size.mlp
                                     : work == WORK_EXPERTS ? size.expert_hidden
                                                            : size.hidden);
    void *stored = memory_new(*count, dtype_size(dtype));
    float *values = memory_new(*count, sizeof *values);
    model->backend->ops->download(model->backend, stored, work == WORK_EXPERTS ? model->partial : model->out,
                                  *count * dtype_size(dtype));
    dtype_convert(values, DTYPE_FLOAT32, stored, dtype, *count);
    free(stored);
    return values;
}
