#include "tests/unit/conformance/rig.h"

#include <math.h>
#include <stdlib.h>

#include "kernels/cpu/cpu.h"

#define GUARD_BYTES 64
#define GUARD_VALUE 0xA5
/* Float32 sums of a few hundred terms, in another order. */
#define FLOAT32_UNIT 0x1p-19F

const struct subject *rig_subject;

const struct precision rig_precisions[4] = {
    {DTYPE_AUTO, DTYPE_BFLOAT16},
    {DTYPE_AUTO, DTYPE_FLOAT16},
    {DTYPE_FLOAT32, DTYPE_FLOAT32},
    {DTYPE_FLOAT32, DTYPE_BFLOAT16},
};

static struct backend *create_reference(const struct subject *subject, const struct backend_options *options,
                                        struct error *error)
{
    (void)subject;
    return cpu_backend_create(options, CPU_KERNELS_SCALAR, error);
}

const struct subject rig_reference = {"reference", create_reference, NULL};

static void do_nothing(void *context, const struct batch *batch)
{
    (void)context, (void)batch;
}

void rig_open(struct rig *rig, const struct subject *subject, struct rig_shape shape)
{
    *rig = (struct rig){.collectives = collectives_alone(),
                        .vocabulary = shape.vocabulary.count ? shape.vocabulary : (struct range){0, 64}};
    shape.hidden_size = shape.hidden_size ? shape.hidden_size : 64;
    rig->shape = shape;
    rig->is_reference = subject == &rig_reference;
    rig->stores_widened = shape.widens_integer_weights && rig->is_reference;
    rig->collectives.team = shape.members;
    rig->options = (struct backend_options){
        .collectives = &rig->collectives,
        .compute = {.dtype = shape.precision.dtype,
                    .kv_cache_dtype = shape.fp8_kv ? KV_CACHE_FP8 : KV_CACHE_AUTO,
                    .deterministic = shape.deterministic,
                    .enforce_eager = true,
                    .gpu_memory_utilization = 0.9},
        .checkpoint_dtype = shape.precision.checkpoint_dtype,
        .quantized = shape.quantized,
        .threads = 2,
        .max_rows = MAX(shape.max_rows, 64),
        .max_slots = COUNT_OF(rig->samples),
        .max_context = MAX(shape.max_context, 256),
        .page_tables = shape.page_tables,
        .max_run_pages = shape.page_tables * DIVIDE_UP(shape.max_context, KV_PAGE_TOKENS),
        .max_hidden_size = shape.hidden_size,
        .max_linear_inputs = MAX(shape.max_linear_inputs, 64),
        .max_linear_outputs = MAX(shape.max_linear_outputs, 64),
        .mixtures = mixture_limits_with((struct mixture_limits){0}, shape.routing),
        .max_lora_rank = shape.max_lora_rank,
        .vocabulary = &rig->vocabulary,
        .whole_runs = shape.whole_runs,
        .max_vectors = shape.vector_width ? COUNT_OF(rig->samples) : 0,
        .vector_width = shape.vector_width,
        .has_states = shape.has_states,
        .has_coordinates = shape.has_coordinates,
        .team_shards = rig_team(rig).size,
    };
    struct error error;
    rig->backend = subject->create(subject, &rig->options, &error);
    if (!rig->backend || !rig->backend->ops->prepare(rig->backend, do_nothing, NULL, &error))
        fail_msg("%s: %s", subject->name, error.message);
    CHECK(rig->backend);
    rig->ops = rig->backend->ops;
}

void rig_close(struct rig *rig)
{
    rig->ops->destroy(rig->backend);
    free(rig->results.items);
}

void rig_require_integer_weights(void)
{
    struct rig rig;
    rig_open(&rig, rig_subject, (struct rig_shape){.precision = rig_precisions[0]});
    bool has_them = rig.backend->takes_integer_weights;
    rig_close(&rig);
    if (!has_them)
        skip();
}

bool rig_subject_is_cpu(void)
{
    struct rig rig;
    rig_open(&rig, rig_subject, (struct rig_shape){.precision = rig_precisions[0]});
    bool is_cpu = rig.backend->host_memory;
    rig_close(&rig);
    return is_cpu;
}

float *rig_random(struct rig *rig, size_t count, float scale)
{
    float *values = memory_new(count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = (float)((int)(random_at(1, rig->drawn++) % 255) - 127) / 128 * scale;
    return values;
}

void *rig_upload(struct rig *rig, const float *values, size_t count, enum dtype dtype)
{
    size_t bytes = count * dtype_size(dtype);
    char *host = memory_new(bytes + GUARD_BYTES, 1);
    dtype_convert(host, dtype, values, DTYPE_FLOAT32, count);
    memset(host + bytes, GUARD_VALUE, GUARD_BYTES);
    void *device = rig->ops->allocate(rig->backend, bytes + GUARD_BYTES);
    assert_non_null(device);
    rig->ops->upload(rig->backend, device, host, bytes + GUARD_BYTES);
    free(host);
    return device;
}

void *rig_upload_rows(struct rig *rig, const float *all, size_t width, const size_t *places, int32_t rows,
                      enum dtype dtype)
{
    float *values = memory_new(rows * width, sizeof *values);
    for (int32_t row = 0; row < rows; row++)
        memcpy(values + row * width, all + places[row] * width, width * sizeof *values);
    void *device = rig_upload(rig, values, rows * width, dtype);
    free(values);
    return device;
}

void *rig_random_array(struct rig *rig, size_t count, float scale, enum dtype dtype)
{
    float *values = rig_random(rig, count, scale);
    void *device = rig_upload(rig, values, count, dtype);
    free(values);
    return device;
}

struct weight *rig_random_weight(struct rig *rig, struct weight_shape shape, float scale)
{
    shape.activation = rig->shape.activation;
    shape.gate_limit = shape.gated ? rig->shape.gate_limit : 0;
    enum weight_format widened = rig->stores_widened ? shape.format : WEIGHT_FLOAT;
    if (rig->stores_widened)
        shape.format = WEIGHT_FLOAT;
    struct weight *weight = rig->ops->weight_create(rig->backend, shape);
    assert_non_null(weight);
    /* In uneven pieces, of which every other one needs converting. */
    for (int32_t first = 0, piece = 0; shape.inputs > 0 && first < shape.outputs; first += 23, piece++) {
        struct range rows = {first, MIN(23, shape.outputs - first)};
        size_t count = (size_t)rows.count * shape.inputs;
        enum dtype dtype = piece % 2 ? DTYPE_FLOAT32 : rig->options.checkpoint_dtype;
        float *values = rig_random(rig, count, scale);
        for (int32_t row = 0; widened != WEIGHT_FLOAT && row < rows.count; row++)
            quantize_and_restore(widened, values + (size_t)row * shape.inputs, (size_t)shape.inputs);
        void *stored = memory_new(count, dtype_size(dtype));
        dtype_convert(stored, dtype, values, DTYPE_FLOAT32, count);
        rig->ops->weight_write(rig->backend, weight, rows, stored, dtype);
        free(stored);
        free(values);
    }
    return weight;
}

void rig_step(struct rig *rig, const struct batch *batch, forward_function forward, void *context)
{
    struct error error;
    rig->ops->submit(rig->backend, batch, forward, context);
    if (rig->ops->collect(rig->backend, true, rig->samples, &error) != STEP_DONE)
        fail_msg("%s", error.message);
}

void rig_step_rows(struct rig *rig, int32_t rows, forward_function forward, void *context)
{
    int32_t *counting = memory_new((size_t)rows, sizeof *counting);
    for (int32_t i = 0; i < rows; i++)
        counting[i] = i;
    rig_step(rig,
             &(struct batch){.row_count = rows,
                             .run_count = 1,
                             .page_count = DIVIDE_UP(rows, KV_PAGE_TOKENS),
                             .tokens = counting,
                             .positions = counting,
                             .kv_rows = counting,
                             .runs = &(struct batch_run){.row_count = rows},
                             .pages = counting},
             forward, context);
    free(counting);
}

void rig_record(struct rig *rig, const void *device, size_t count, enum dtype dtype)
{
    size_t bytes = count * dtype_size(dtype);
    unsigned char *host = memory_new(bytes + GUARD_BYTES, 1);
    rig->ops->download(rig->backend, host, device, bytes + GUARD_BYTES);
    for (size_t i = 0; i < GUARD_BYTES; i++)
        assert_int_equal(host[bytes + i], GUARD_VALUE);
    ARRAY_RESERVE(&rig->results, rig->results.count + count);
    dtype_convert(rig->results.items + rig->results.count, DTYPE_FLOAT32, host, dtype, count);
    rig->results.count += count;
    free(host);
}

static float unit_of(const struct rig *rig)
{
    enum dtype dtype = rig->backend->activation_dtype;
    if (rig->rounds_inputs)
        return 0x1p-8F;
    /* Two float32 values that nearly agree can round to neighbours in a float16 KV pool. */
    if (dtype == DTYPE_FLOAT32 && rig->reads_kv)
        dtype = rig->backend->kv_dtype;
    return dtype == DTYPE_BFLOAT16 ? 0x1p-8F : dtype == DTYPE_FLOAT16 ? 0x1p-11F : FLOAT32_UNIT;
}

void rig_compare(struct rig_shape shape, void (*run)(struct rig *rig, const void *detail), const void *detail,
                 float roundings)
{
    struct rig wanted;
    struct rig got;
    rig_open(&wanted, &rig_reference, shape);
    rig_open(&got, rig_subject, shape);
    run(&wanted, detail);
    run(&got, detail);

    size_t count = wanted.results.count;
    assert_int_equal(got.results.count, count);
    double squares = 0;
    for (size_t i = 0; i < count; i++)
        squares += (double)wanted.results.items[i] * wanted.results.items[i];
    for (size_t i = 0; i < count; i++) {
        double expected = wanted.results.items[i];
        double allowed = (double)roundings * unit_of(&got) * (fabs(expected) + sqrt(squares / (double)count));
        if (!(fabs(got.results.items[i] - expected) <= allowed))
            fail_msg("--dtype %s, %s checkpoint: result %zu of %zu is %g, not %g within %g",
                     dtype_name(shape.precision.dtype), dtype_name(shape.precision.checkpoint_dtype), i,
                     count, got.results.items[i], expected, allowed);
    }
    rig_close(&wanted);
    rig_close(&got);
}
