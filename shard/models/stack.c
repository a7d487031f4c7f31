#include "shard/models/stack.h"

#include <stdlib.h>

#include "model/blocks/kind.h"
#include "model/rope_frequencies.h"

void stack_raise_limits(const struct stack_spec *spec, const struct block_share *shares, int32_t longest_run,
                        struct backend_options *options)
{
    options->max_hidden_size = MAX(options->max_hidden_size, spec->hidden_size);
    for (int32_t i = 0; i < spec->block_count; i++) {
        const struct block_runner *runner = block_runner_of(&spec->blocks[i]);
        if (runner->raise_limits)
            runner->raise_limits(&spec->blocks[i], &shares[i], longest_run, options);
    }
}

bool stack_create_shared(struct stack *stack)
{
    const struct stack_spec *spec = stack->slice->spec;
    for (int32_t i = 0; i < spec->block_count; i++) {
        const struct block_runner *runner = block_runner_of(&spec->blocks[i]);
        if (runner->create_shared && !runner->create_shared(stack, i))
            return false;
    }
    return true;
}

void stack_bind_buffers(struct stack *stack)
{
    const struct stack_slice *slice = stack->slice;
    stack->residual = stack->buffers[slice->residual];
    stack->partial = stack->buffers[slice->partial];
    stack->normalized = stack->buffers[slice->normalized];
    for (int i = 0; i < STACK_SCRATCH_BUFFERS; i++)
        stack->scratch[i] = stack->buffers[slice->scratch[i]];
    stack->float_scratch = stack->buffers[slice->float_scratch];
    stack->stream_weights = stack->buffers[slice->stream_weights];
    stack->selection = stack->buffers[slice->selection];

    for (size_t i = 0; i < slice->rotaries.count; i++) {
        const struct rotary_slice *rotary = &slice->rotaries.items[i];
        size_t count = (size_t)rotary->rotated / 2;
        float *frequencies = memory_new(count, sizeof *frequencies);
        rope_frequencies(rotary->rope, rotary->rotated, frequencies);
        stack->backend->ops->upload(stack->backend, stack->buffers[rotary->frequencies], frequencies,
                                    count * sizeof *frequencies);
        free(frequencies);
    }
}

static struct norm norm_of(const struct stack *stack, struct norm_slice norm)
{
    const struct stack_spec *spec = stack->slice->spec;
    return (struct norm){.scale = stack->tensors[norm.scale].values,
                         .bias = stack->tensors[norm.bias].values,
                         .sum_scale = stack->tensors[norm.output_scale].values,
                         .epsilon = (float)spec->norms.epsilon,
                         .width = spec->hidden_size,
                         .replaces_residual = spec->norms.placement == NORM_OF_STREAM,
                         .residual_factor = stack->tensors[norm.layer_factor].values};
}

static struct stream_mixing mixing_of(const struct stack *stack, struct norm_slice norm)
{
    struct streams_spec streams = stack->slice->spec->streams;
    return (struct stream_mixing){streams.count,
                                  streams.rounds,
                                  streams.epsilon,
                                  .projection = stack->tensors[norm.mixing_projection].values,
                                  .biases = stack->tensors[norm.mixing_biases].values,
                                  .scales = stack->tensors[norm.mixing_scales].values};
}

static void describe_entry_caches(const struct stack *stack, struct block *block)
{
    const struct block_kind *kind = block_kind_of(block->slice->spec);
    struct entry_specs specs =
        kind->entry_caches ? kind->entry_caches(block->slice->spec) : (struct entry_specs){0};
    for (int i = 0; i < LAYER_MAX_ENTRY_CACHES; i++)
        block->cache.entries[i] =
            (struct entry_cache){.layout = specs.items[i].layout,
                                 .dtype = entry_dtype(specs.items[i].layout, stack->backend->kv_dtype)};
}

bool stack_bind_weights(struct stack *stack)
{
    stack->final_norm = norm_of(stack, stack->slice->final_norm);
    stack->final_mixing = mixing_of(stack, stack->slice->final_norm);
    stack->final_mixing.is_last = true;
    stack->blocks = memory_new(stack->slice->blocks.count, sizeof *stack->blocks);
    for (size_t i = 0; i < stack->slice->blocks.count; i++) {
        const struct block_slice *slice = &stack->slice->blocks.items[i];
        struct block *block = &stack->blocks[i];
        *block = (struct block){.slice = slice,
                                .runner = block_runner_of(slice->spec),
                                .norm = norm_of(stack, slice->norm),
                                .mixing = mixing_of(stack, slice->norm),
                                .object = stack->shared[slice->spec - stack->slice->spec->blocks]};
        block->mixing.is_first = i == 0 && slice->layer == 0 && !stack->slice->spec->streams.start_apart;
        describe_entry_caches(stack, block);
        for (int place = 0; place < BLOCK_MAX_TENSORS; place++)
            block->tensors[place] = &stack->tensors[slice->tensors[place]];
        if (block->runner->create && !block->runner->create(stack, block))
            return false;
    }
    return true;
}

void stack_free(struct stack *stack)
{
    free(stack->blocks);
    *stack = (struct stack){0};
}

void stack_rotate(const struct stack *stack, const struct batch *batch)
{
    for (size_t i = 0; i < stack->slice->rotaries.count; i++) {
        const struct rotary_slice *rotary = &stack->slice->rotaries.items[i];
        const struct rope_config *rope = rotary->rope;
        const float *frequencies = stack->buffers[rotary->frequencies];
        float *rotations = stack->buffers[rotary->rotations];
        if (batch->coordinates)
            stack->backend->ops->rope_rotations_by_axis(
                stack->backend, batch, rotary->rotated, frequencies, (float)rope->amplitude,
                (struct rope_sections){rope->row_section, rope->column_section}, rotations);
        else
            stack->backend->ops->rope_rotations(stack->backend, batch, rotary->rotated, frequencies,
                                                (float)rope->amplitude, rotations);
    }
}

void stack_sum_and_normalize(const struct stack *stack, const struct norm *norm, const struct batch *batch)
{
    stack->backend->ops->sum_and_normalize(stack->backend, batch->row_count, stack->partial, stack->residual,
                                           norm, stack->normalized);
}

static void enter(const struct stack *stack, const struct stream_mixing *mixing, const struct norm *norm,
                  const struct batch *batch)
{
    if (mixing->streams > 0)
        stack->backend->ops->sum_and_mix(stack->backend, batch->row_count, stack->partial, stack->residual,
                                         stack->stream_weights, mixing, norm, stack->normalized);
    else
        stack_sum_and_normalize(stack, norm, batch);
}

void stack_clear(const struct stack *stack, const struct batch *batch, float *rows)
{
    int32_t hidden = stack->slice->spec->hidden_size;
    stack->backend->ops->move_rows(
        stack->backend, batch->row_count,
        &(struct row_move){.out = {rows, DTYPE_FLOAT32, .width = hidden}, .columns = hidden});
}

/* A shard may have only some rows of the residual stream, so it is read through a sum that adds nothing. */
static void fill_taps(const struct stack *stack, const struct batch *batch, int32_t layer)
{
    const struct stack_spec *spec = stack->slice->spec;
    for (int32_t i = 0; i < spec->tap_count; i++) {
        if (spec->taps[i] != layer)
            continue;
        stack_clear(stack, batch, stack->partial);
        stack->backend->ops->sum_and_normalize(stack->backend, batch->row_count, stack->partial,
                                               stack->residual, &(struct norm){.width = spec->hidden_size},
                                               stack->buffers[stack->slice->taps[i]]);
    }
}

static void run_block(const struct stack *stack, const struct block *block, const struct batch *batch)
{
    const struct stack_spec *spec = stack->slice->spec;
    struct pointwise scaling = {.function = POINTWISE_SCALE, .amount = spec->block_output_scale};
    enter(stack, &block->mixing, &block->norm, batch);
    if (block == stack->blocks || block[-1].slice->layer != block->slice->layer)
        fill_taps(stack, batch, block->slice->layer);
    block->runner->forward(stack, block, batch);
    if (scaling.amount > 0)
        stack->backend->ops->pointwise(stack->backend, batch->row_count, spec->hidden_size, stack->partial,
                                       DTYPE_FLOAT32, scaling);
}

void stack_forward(const struct stack *stack, const struct batch *batch, int32_t first_layer,
                   int32_t end_layer)
{
    for (const struct block *block = stack->blocks; block < stack->blocks + stack->slice->blocks.count;
         block++)
        if (block->slice->layer >= first_layer && block->slice->layer < end_layer)
            run_block(stack, block, batch);
}

void stack_forward_rest(const struct stack *stack, const struct batch *batch)
{
    for (size_t i = 1; i < stack->slice->blocks.count; i++)
        run_block(stack, &stack->blocks[i], batch);
}

void stack_finish(const struct stack *stack, const struct batch *batch)
{
    enter(stack, &stack->final_mixing, &stack->final_norm, batch);
}

/* Each of a stage's sends, and the next one's receives, is one of these arrays of [rows, width] words. */
struct handed_on {
    struct {
        void *data;
        int32_t width;
    } arrays[4];
};

static struct handed_on list_handed_on(const struct stack *stack)
{
    struct stage_handover widths = stack_handover(stack->slice->spec);
    return (struct handed_on){{{stack->partial, widths.partial},
                               {stack->residual, widths.residual},
                               {stack->stream_weights, widths.stream_weights},
                               {stack->selection, widths.selection}}};
}

static size_t tap_bytes(const struct stack *stack, const struct batch *batch)
{
    return dtype_size(stack->backend->activation_dtype) * batch->row_count * stack->slice->spec->hidden_size;
}

void stack_send_to_next_stage(const struct stack *stack, const struct batch *batch)
{
    struct handed_on all = list_handed_on(stack);
    for (size_t i = 0; i < COUNT_OF(all.arrays); i++)
        if (all.arrays[i].width > 0)
            stack->backend->ops->send(stack->backend, all.arrays[i].data,
                                      sizeof(float) * batch->row_count * all.arrays[i].width);
    const struct stack_slice *slice = stack->slice;
    for (int32_t i = 0; i < slice->spec->tap_count; i++)
        if (slice->spec->taps[i] <= slice->blocks.items[slice->blocks.count - 1].layer)
            stack->backend->ops->send(stack->backend, stack->buffers[slice->taps[i]],
                                      tap_bytes(stack, batch));
}

void stack_receive_from_previous_stage(const struct stack *stack, const struct batch *batch)
{
    struct handed_on all = list_handed_on(stack);
    for (size_t i = 0; i < COUNT_OF(all.arrays); i++)
        if (all.arrays[i].width > 0)
            stack->backend->ops->receive(stack->backend, all.arrays[i].data,
                                         sizeof(float) * batch->row_count * all.arrays[i].width);
    const struct stack_slice *slice = stack->slice;
    for (int32_t i = 0; i < slice->spec->tap_count; i++)
        if (slice->spec->taps[i] < slice->blocks.items[0].layer)
            stack->backend->ops->receive(stack->backend, stack->buffers[slice->taps[i]],
                                         tap_bytes(stack, batch));
}
