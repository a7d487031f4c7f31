/* The loop over a stack's blocks. A decoder and an encoder run it, and a vision tower uses its parts. */
#pragma once

#include "shard/layers/block.h"

/* Raises `options` to what the blocks need, whichever pipeline stage they are in: all stages must warm up
 * with steps of one size. */
void stack_raise_limits(const struct stack_spec *spec, const struct block_share *shares, int32_t longest_run,
                        struct backend_options *options);

/* The caller sets a stack's fields up to `leads_stage`. These three calls then complete the stack, in this
 * order. False means that the device is out of memory. */
bool stack_create_shared(struct stack *stack);
void stack_bind_buffers(struct stack *stack);
bool stack_bind_weights(struct stack *stack);
/* Frees its host memory. All zeros is fine. */
void stack_free(struct stack *stack);

/* Computes the RoPE angles of a step's positions. */
void stack_rotate(const struct stack *stack, const struct batch *batch);
/* Adds the last block's output to the residual stream, and fills `stack->normalized`. Collective. */
void stack_sum_and_normalize(const struct stack *stack, const struct norm *norm, const struct batch *batch);
/* Runs this shard's blocks in the layers from `first_layer` up to `end_layer`. */
void stack_forward(const struct stack *stack, const struct batch *batch, int32_t first_layer,
                   int32_t end_layer);
/* Runs all of its blocks after the first. */
void stack_forward_rest(const struct stack *stack, const struct batch *batch);
/* Sets `partial` or `residual` to zeros. */
void stack_clear(const struct stack *stack, const struct batch *batch, float *rows);
/* Fills `stack->normalized` with the final hidden states. Collective, like `stack_forward`. */
void stack_finish(const struct stack *stack, const struct batch *batch);

/* A stage hands on its state as it stands between two layers, so the arithmetic is that of one stage. */
void stack_send_to_next_stage(const struct stack *stack, const struct batch *batch);
void stack_receive_from_previous_stage(const struct stack *stack, const struct batch *batch);
