/* Linear layers. Each shape and row count gets a plan once, from linear_plans.c, and this file runs it. */
#include "kernels/cuda/linear.h"

#include <stdlib.h>

#include "base/log.h"
#include "kernels/cuda/check_kernels.h"

void cuda_linear_start(struct cuda_backend *cuda)
{
    if (linear_may_use(cuda, METHOD_BLAS))
        blas_start(cuda);
    cuda->gate_and_up = cuda_buffer(cuda, SCRATCH_GATE_AND_UP);
    if (cuda->options.quantized && !cuda_grow(cuda, &cuda->stretch, cuda_buffer_bytes(cuda, SCRATCH_STRETCH)))
        cuda_fail(cuda, "no room for the scratch memory of quantized weights; free the GPU");
    if (cuda_buffer_bytes(cuda, SCRATCH_SPLIT_SUMS) > 0)
        cuda->split_sums = cuda_buffer(cuda, SCRATCH_SPLIT_SUMS);
    if (cuda_buffer_bytes(cuda, SCRATCH_ROUNDED_INPUTS) > 0)
        cuda->rounded = (struct rounded_rows){
            .codes = cuda_buffer(cuda, SCRATCH_ROUNDED_INPUTS),
            .scales = cuda_buffer(cuda, SCRATCH_INPUT_SCALES),
            .code_sums = cuda_scratch(cuda, (size_t)cuda->options.max_rows, sizeof(int32_t))};
}

void cuda_linear_stop(struct cuda_backend *cuda)
{
    blas_stop(cuda);
    for (size_t i = 0; i < cuda->linear_shapes.count; i++) {
        free(cuda->linear_shapes.items[i]->plans);
        free(cuda->linear_shapes.items[i]);
    }
    free(cuda->linear_shapes.items);
}

struct linear_shape *cuda_linear_plans(struct cuda_backend *cuda, struct weight_shape shape)
{
    for (size_t i = 0; i < cuda->linear_shapes.count; i++) {
        struct linear_shape *known = cuda->linear_shapes.items[i];
        if (known->shape.outputs == shape.outputs && known->shape.inputs == shape.inputs &&
            known->shape.gated == shape.gated && known->shape.format == shape.format &&
            known->shape.scale_span == shape.scale_span && known->shape.activation == shape.activation &&
            known->shape.gate_limit == shape.gate_limit)
            return known;
    }
    struct linear_shape *added = memory_new(1, sizeof *added);
    added->shape = shape;
    added->plans = memory_new((size_t)cuda->options.max_rows + 1, sizeof *added->plans);
    ARRAY_PUSH(&cuda->linear_shapes, added);
    return added;
}

int32_t linear_outputs_at_once(const struct cuda_backend *cuda, enum linear_method method,
                               const struct linear_call *call)
{
    struct weight_shape shape = call->weight->matrix.shape;
    if (shape.format == WEIGHT_FLOAT || (method_is_eight_bit(method) && method != METHOD_INT8))
        return shape.outputs;
    size_t output_bytes = method == METHOD_INT8 ? (size_t)call->rows * sizeof(int32_t)
                                                : (size_t)shape.inputs * dtype_size(cuda->base.weight_dtype);
    int32_t most =
        (int32_t)(cuda->stretch.bytes / output_bytes) / CUDA_STRETCH_MULTIPLE * CUDA_STRETCH_MULTIPLE;
    int32_t share = DIVIDE_UP(shape.outputs, DIVIDE_UP(shape.outputs, most));
    return MIN(ROUND_UP(share, CUDA_STRETCH_MULTIPLE), shape.outputs);
}

struct thin_linear_arguments linear_thin_arguments(const struct linear_call *call)
{
    struct device_weight matrix = call->weight->matrix;
    matrix.shape.gated = call->gated;
    return (struct thin_linear_arguments){call->in, matrix, call->out, call->out_dtype, call->rows};
}

static void multiply_stretch(struct cuda_backend *cuda, const struct linear_plan *plan,
                             const struct linear_call *call, const void *weight, void *out)
{
    if (method_is_blas(plan->method)) {
        blas_multiply(cuda, plan, call, weight, out);
        return;
    }
    struct weight_shape shape = call->weight->matrix.shape;
    struct ordered_linear_arguments arguments = {.in = call->in,
                                                 .weight = weight,
                                                 .out = out,
                                                 .dtype = cuda->base.weight_dtype,
                                                 .out_dtype = call->out_dtype,
                                                 .rows = call->rows,
                                                 .inputs = shape.inputs,
                                                 .outputs = linear_outputs_at_once(cuda, plan->method, call),
                                                 .out_stride = shape.outputs,
                                                 .multiprocessors = cuda->properties.multiProcessorCount,
                                                 .plain = plan->method == METHOD_PLAIN};
    CUDA_TRY(cuda, launch_ordered_linear(&arguments, cuda_queue(cuda)));
}

/* Here a quantized weight is dequantized and multiplied a stretch at a time. The last overlaps the one
 * before, so that one algorithm serves them all. */
static void run_floats(struct cuda_backend *cuda, const struct linear_plan *plan,
                       const struct linear_call *call, char *product)
{
    const struct device_weight *matrix = &call->weight->matrix;
    bool is_float = matrix->shape.format == WEIGHT_FLOAT;
    int32_t stretch = linear_outputs_at_once(cuda, plan->method, call);
    for (int32_t done = 0; done < matrix->shape.outputs; done += stretch) {
        struct range rows = {MIN(done, matrix->shape.outputs - stretch), stretch};
        if (!is_float) {
            struct quantize_arguments arguments = {*matrix, rows, cuda->stretch.data, matrix->dtype};
            CUDA_TRY(cuda, launch_dequantize(&arguments, cuda_queue(cuda)));
        }
        multiply_stretch(cuda, plan, call, is_float ? matrix->data : cuda->stretch.data,
                         product + (size_t)rows.first * dtype_size(call->out_dtype));
    }
}

void cuda_gate(struct cuda_backend *cuda, int32_t rows, struct weight_shape shape, void *out)
{
    struct gate_arguments arguments = {.in = cuda->gate_and_up,
                                       .out = out,
                                       .dtype = cuda->base.activation_dtype,
                                       .activation = shape.activation,
                                       .rows = rows,
                                       .width = shape.outputs / 2,
                                       .limit = shape.gate_limit};
    arguments.rounded = cuda_rounding_wanted(cuda, out, rows, arguments.width);
    CUDA_TRY(cuda, launch_gate(&arguments, cuda_queue(cuda)));
    cuda_note_rounding(cuda, out, arguments.width, arguments.rounded);
}

void linear_run(struct cuda_backend *cuda, const struct linear_plan *plan, const struct linear_call *call)
{
    struct weight_shape shape = call->weight->matrix.shape;
    if (plan->method == METHOD_THIN) {
        struct thin_linear_arguments arguments = linear_thin_arguments(call);
        CUDA_TRY(cuda, launch_thin_linear(&arguments, cuda_queue(cuda)));
    } else if (plan->method == METHOD_PIPELINED) {
        pipelined_run(cuda, plan, call);
    } else if (call->gated) {
        (method_is_eight_bit(plan->method) ? eight_bit_run : run_floats)(cuda, plan, call, cuda->gate_and_up);
        cuda_gate(cuda, call->rows, shape, call->out);
    } else {
        (method_is_eight_bit(plan->method) ? eight_bit_run : run_floats)(cuda, plan, call, call->out);
    }
}

/* cuBLASLt may refuse an algorithm that it has offered. The project's own kernel then takes its place for
 * good. */
static void run_or_fall_back(struct cuda_backend *cuda, struct linear_plan *plan,
                             const struct linear_call *call)
{
    struct error refusal;
    linear_run(cuda, plan, call);
    if (!method_is_blas(plan->method) || !cuda_forgive(cuda, &refusal))
        return;
    *plan = linear_own_plan(cuda, plan->alignment);
    linear_run(cuda, plan, call);
    if (!cuda->failed)
        cuda_replace(cuda, VARIANT_BLAS_ALGORITHM, "with %d rows, %s", call->rows, refusal.message);
}

/* What is replaced during the start goes into the shard's report. Later there is only the log, once. */
static void warn_if_new(const struct cuda_backend *cuda, unsigned replaced_before)
{
    if (cuda->replaced != replaced_before && !cuda->tuning && !cuda->recording)
        log_warning("a cuBLASLt algorithm has been replaced by a plainer product, which is slower: %s",
                    cuda->faults[VARIANT_BLAS_ALGORITHM]);
}

static void multiply(struct cuda_backend *cuda, struct linear_call *call)
{
    const struct weight *weight = call->weight;
    struct weight_shape shape = weight->matrix.shape;
    enum dtype in_dtype = cuda->base.activation_dtype;
    CHECK(call->rows <= cuda->options.max_rows);
    if (cuda->failed || call->rows == 0 || shape.outputs == 0)
        return;
    if (shape.inputs == 0) {
        CUDA_TRY(cuda, cudaMemsetAsync(call->out, 0, linear_result_count(call) * dtype_size(call->out_dtype),
                                       cuda->stream));
        return;
    }
    call->in = weight->matrix.sources ? cuda->reordered.data : call->original;
    struct linear_plan *plan = &weight->plans->plans[call->rows][call->out_dtype == DTYPE_FLOAT32];
    uint32_t alignment = alignment_of((uintptr_t)call->in | (uintptr_t)call->out);
    bool needs_plan = !linear_may_use(cuda, plan->method) || plan->alignment > alignment;
    if (needs_plan && cuda->tuning && cuda->checking) {
        /* A warm-up's activations mean nothing, and may be NaNs. */
        struct seed_arguments seeds = {(void *)call->original, in_dtype,
                                       (int64_t)call->rows * weight_input_width(weight)};
        CUDA_TRY(cuda, launch_seed(&seeds, cuda_queue(cuda)));
    }
    if (weight->matrix.sources) {
        struct reorder_arguments arguments = {
            call->original, weight->matrix.sources, cuda->reordered.data, in_dtype,
            call->rows,     weight->source_width,   shape.inputs};
        CUDA_TRY(cuda, launch_reorder(&arguments, cuda_queue(cuda)));
    }
    unsigned replaced_before = cuda->replaced;
    if (needs_plan)
        *plan = linear_choose_plan(cuda, call, alignment);
    if (!cuda->failed)
        run_or_fall_back(cuda, plan, call);
    warn_if_new(cuda, replaced_before);
}

void cuda_multiply_ungated(struct cuda_backend *cuda, int32_t rows, const void *in,
                           const struct weight *weight, void *out, enum dtype out_dtype)
{
    multiply(cuda, &(struct linear_call){weight, NULL, in, out, out_dtype, rows, false});
}

void cuda_linear(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                 void *out, enum dtype out_dtype)
{
    CHECK(!weight->matrix.shape.gated &&
          (out_dtype == DTYPE_FLOAT32 || out_dtype == backend->activation_dtype));
    cuda_multiply_ungated(cuda_of(backend), rows, in, weight, out, out_dtype);
}

void cuda_gated_linear(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                       void *out)
{
    CHECK(weight->matrix.shape.gated &&
          weight->matrix.shape.outputs <= cuda_of(backend)->options.max_linear_outputs);
    multiply(cuda_of(backend),
             &(struct linear_call){weight, NULL, in, out, backend->activation_dtype, rows, true});
}
