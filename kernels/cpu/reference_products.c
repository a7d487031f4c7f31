/* The reference back end's weights, and its products with them. */
#include "kernels/cpu/reference.h"
#include "kernels/cpu/reference_lora.h"
#include "kernels/exact.h"

static struct weight *weight_create(struct backend *backend, struct weight_shape shape)
{
    enum dtype dtype = shape.format == WEIGHT_FLOAT ? backend->weight_dtype : DTYPE_FLOAT32;
    struct weight *weight = host_backend_allocate(backend, sizeof *weight);
    void *values = host_backend_allocate(backend, (size_t)shape.outputs * shape.inputs * dtype_size(dtype));
    if (!weight || !values)
        return NULL;
    *weight = (struct weight){shape, dtype, values, NULL, shape.inputs};
    return weight;
}

static void weight_write(struct backend *backend, struct weight *weight, struct range rows,
                         const void *source, enum dtype source_dtype)
{
    (void)backend;
    size_t inputs = (size_t)weight->shape.inputs;
    void *target = (char *)weight->values + rows.first * inputs * dtype_size(weight->dtype);
    dtype_convert(target, weight->dtype, source, source_dtype, rows.count * inputs);
    for (int32_t row = 0; weight->shape.format != WEIGHT_FLOAT && row < rows.count; row++)
        quantize_and_restore(weight->shape.format, (float *)target + row * inputs, inputs);
}

static void weight_write_codes(struct backend *backend, struct weight *weight, struct range rows,
                               const struct weight_codes *codes)
{
    (void)backend;
    struct weight_shape shape = weight->shape;
    size_t spans = (size_t)DIVIDE_UP(shape.inputs, shape.scale_span);
    for (size_t row = 0; row < (size_t)rows.count; row++) {
        const uint8_t *bytes = codes->codes + row * quantize_row_bytes(shape.format, shape.inputs);
        float *values = (float *)weight->values + (rows.first + row) * shape.inputs;
        for (int32_t i = 0; i < shape.inputs; i++) {
            size_t span = row * spans + i / shape.scale_span;
            values[i] = quantize_coded_value(shape.format, quantize_code_at(shape.format, bytes, (size_t)i),
                                             codes->scales[span], codes->zeros[span]);
        }
    }
}

static bool weight_reorder(struct backend *backend, struct weight *weight, const int32_t *sources,
                           int32_t width)
{
    CHECK(width <= weight->shape.inputs);
    size_t bytes = weight->shape.inputs * sizeof *sources;
    weight->source_width = width;
    weight->sources = host_backend_allocate(backend, bytes);
    return weight->sources && memcpy(weight->sources, sources, bytes);
}

static void embed(struct backend *backend, const struct batch *batch, const struct weight *table,
                  float *partial, float *residual)
{
    size_t hidden = (size_t)table->shape.inputs;
    for (int32_t row = 0; row < batch->row_count; row++) {
        int32_t found = host_backend_embedding_row((struct host_backend *)backend, batch->tokens[row]);
        for (size_t i = 0; i < hidden; i++) {
            partial[row * hidden + i] =
                found < 0 ? 0 : dtype_load(table->values, table->dtype, found * hidden + i);
            residual[row * hidden + i] = 0;
        }
    }
}

static double dot_over(struct range some, const void *in, int32_t row, const struct weight *weight,
                       int32_t output)
{
    size_t inputs = (size_t)weight->shape.inputs;
    double sum = 0;
    for (int32_t i = some.first; i < some.first + some.count; i++) {
        int32_t source = weight->sources ? weight->sources[i] : i;
        if (source >= 0)
            sum += (double)((const float *)in)[(size_t)row * weight->source_width + source] *
                   dtype_load(weight->values, weight->dtype, output * inputs + i);
    }
    return sum;
}

static double dot(const void *in, int32_t row, const struct weight *weight, int32_t output)
{
    return dot_over((struct range){0, weight->shape.inputs}, in, row, weight, output);
}

static double dot_in_grid_units(const void *in, int32_t row, const struct weight *weight, int32_t output)
{
    struct weight_shape shape = weight->shape;
    double units = 0;
    for (int32_t first = 0; first < shape.inputs; first += shape.exact_block) {
        struct range block = {first, MIN(shape.exact_block, shape.inputs - first)};
        units += exact_grid_units((float)dot_over(block, in, row, weight, output));
    }
    return units;
}

static void linear(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                   void *out, enum dtype out_dtype)
{
    CHECK(out_dtype == backend->activation_dtype);
    struct host_backend *host = (struct host_backend *)backend;
    size_t next = 0;
    for (int32_t row = 0; row < rows; row++) {
        for (int32_t output = 0; output < weight->shape.outputs; output++, next++) {
            if (weight->shape.exact_block)
                host->grid_units[next] = dot_in_grid_units(in, row, weight, output);
            else
                ((float *)out)[next] = (float)dot(in, row, weight, output);
        }
    }
    if (weight->shape.exact_block)
        host_backend_sum_exactly(host, next, 0, out);
}

static double gate(const struct weight_shape *shape, double gate_value, double up)
{
    double limit = shape->gate_limit > 0 ? shape->gate_limit : INFINITY;
    return reference_activate(shape->activation, gate_value > limit ? limit : gate_value) *
           (fabs(up) > limit ? copysign(limit, up) : up);
}

static void gated_linear(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                         void *out)
{
    (void)backend;
    int32_t width = weight->shape.outputs / 2;
    float *next = out;
    for (int32_t row = 0; row < rows; row++)
        for (int32_t output = 0; output < width; output++)
            *next++ = (float)gate(&weight->shape, dot(in, row, weight, output),
                                  dot(in, row, weight, width + output));
}

static void adapted_linear(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                           const struct lora_site *site, const int32_t *slots, void *out,
                           enum dtype out_dtype)
{
    CHECK(out_dtype == backend->activation_dtype);
    struct reference *reference = (struct reference *)backend;
    struct adapted_rows adapted = {&reference->host, site, slots, in, reference->lows};
    struct weight_shape shape = weight->shape;
    int32_t width = shape.gated ? shape.outputs / 2 : shape.outputs;
    for (int32_t i = 0; shape.exact_block && i < rows * width; i++)
        reference->host.grid_units[i] = dot_in_grid_units(in, i / width, weight, i % width);
    if (!shape.exact_block)
        reference_shrink(&adapted, rows);
    else if (!reference_shrink_exactly(&adapted, rows, width, out))
        return;
    float *next = out;
    for (int32_t row = 0; row < rows; row++) {
        for (int32_t output = 0; output < width; output++, next++) {
            double x = shape.exact_block ? *next : dot(in, row, weight, output);
            x = reference_expand(&adapted, row, output, x);
            if (shape.gated)
                x = gate(
                    &shape, x,
                    reference_expand(&adapted, row, width + output, dot(in, row, weight, width + output)));
            *next = (float)x;
        }
    }
}

static void adapt_embedding(struct backend *backend, const struct batch *batch, const struct lora_site *site,
                            float *partial)
{
    struct reference *reference = (struct reference *)backend;
    struct adapted_rows adapted = {&reference->host, site, batch->adapters, NULL, reference->lows};
    int32_t hidden = site->parts[0].outputs.count;
    for (int32_t row = 0; row < batch->row_count; row++, partial += hidden)
        if (host_shrink_token(adapted.host, site, batch->adapters[row], batch->tokens[row], partial,
                              adapted.lows + host_lows_index(adapted.host, row, 0)))
            for (int32_t i = 0; i < hidden; i++)
                partial[i] = (float)reference_expand(&adapted, row, i, partial[i]);
}

void reference_add_products(struct ops *ops)
{
    ops->weight_create = weight_create;
    ops->weight_write = weight_write;
    ops->weight_write_codes = weight_write_codes;
    ops->weight_reorder = weight_reorder;
    ops->embed = embed;
    ops->linear = linear;
    ops->gated_linear = gated_linear;
    ops->adapted_linear = adapted_linear;
    ops->adapt_embedding = adapt_embedding;
}
