/* Attention does not depend on the order of its rows. So the patches are laid out group by group from the
 * start, and the pixel shuffle only has to read each group's rows as one row. */
#include "shard/models/tower.h"

#include <stdlib.h>

#include "shard/models/stack.h"

/* Which of the tile's patches, counted along its rows, stands in this row. */
static int32_t patch_in_row(const struct tower_config *config, int32_t row)
{
    int32_t along = tower_patches_along(config);
    int32_t side = config->group_side;
    int32_t group = row / (side * side);
    int32_t y = group / (along / side) * side + row / side % side;
    int32_t x = group % (along / side) * side + row % side;
    return y * along + x;
}

static const void *copy_to_device(struct backend *backend, const void *host, size_t bytes)
{
    void *device = backend->ops->allocate(backend, bytes);
    if (device)
        backend->ops->upload(backend, device, host, bytes);
    return device;
}

static bool create_batch(struct tower *tower)
{
    struct backend *backend = tower->stack.backend;
    int32_t rows = tower_patches(tower->config);
    int32_t *positions = memory_new((size_t)rows, sizeof *positions);
    for (int32_t row = 0; row < rows; row++)
        positions[row] = patch_in_row(tower->config, row);
    struct batch_run run = {.row_count = rows};
    tower->batch = (struct batch){.row_count = rows,
                                  .run_count = 1,
                                  .positions = copy_to_device(backend, positions, rows * sizeof *positions),
                                  .runs = copy_to_device(backend, &run, sizeof run)};
    free(positions);
    return tower->batch.positions && tower->batch.runs;
}

bool tower_bind_buffers(struct tower *tower)
{
    size_t rows = (size_t)tower_patches(tower->config);
    size_t values = rows * tower->own_values.count;
    tower->floats = memory_new(values, sizeof(float));
    tower->converted = memory_new(values, dtype_size(tower->stack.backend->activation_dtype));
    tower->zeros = memory_new(rows * tower->config->stack.hidden_size, sizeof(float));
    stack_bind_buffers(&tower->stack);
    return create_batch(tower);
}

void tower_free(struct tower *tower)
{
    stack_free(&tower->stack);
    free(tower->floats);
    free(tower->converted);
    free(tower->zeros);
    *tower = (struct tower){0};
}

size_t tower_tile_bytes(const struct tower *tower)
{
    size_t side = (size_t)tower->config->tile_side;
    return side * side * TOWER_CHANNELS;
}

/* A patch's values stand as a convolution's weights do: by channel, then row, then column. */
static void upload_patches(const struct tower *tower, const struct link_tile *tile, const uint8_t *pixels)
{
    struct backend *backend = tower->stack.backend;
    const struct tower_config *config = tower->config;
    struct range own = tower->own_values;
    int32_t side = config->patch_side;
    int32_t along = tower_patches_along(config);
    size_t count = 0;
    for (int32_t row = 0; row < tower->batch.row_count; row++) {
        int32_t patch = patch_in_row(config, row);
        for (int32_t value = own.first; value < own.first + own.count; value++) {
            int32_t channel = value / (side * side);
            int32_t y = patch / along * side + value / side % side;
            int32_t x = patch % along * side + value % side;
            float level = pixels[((size_t)y * config->tile_side + x) * TOWER_CHANNELS + channel];
            tower->floats[count++] = level * tile->scale[channel] + tile->offset[channel];
        }
    }
    dtype_convert(tower->converted, backend->activation_dtype, tower->floats, DTYPE_FLOAT32, count);
    backend->ops->upload(backend, tower->stack.buffers[tower->slice->patches], tower->converted,
                         count * dtype_size(backend->activation_dtype));
}

/* Starts the stack's `partial` and `residual`. */
static void embed_patches(const struct tower *tower)
{
    const struct stack *stack = &tower->stack;
    const struct tower_slice *slice = tower->slice;
    struct backend *backend = stack->backend;
    const struct ops *ops = backend->ops;
    int32_t rows = tower->batch.row_count;
    int32_t hidden = tower->config->stack.hidden_size;

    ops->upload(backend, stack->residual, tower->zeros, sizeof(float) * rows * hidden);
    ops->add_rows(backend, rows, hidden, stack->residual, stack->tensors[slice->positions].values,
                  DTYPE_FLOAT32, tower->batch.positions);
    ops->pointwise(backend, rows, hidden, stack->residual, DTYPE_FLOAT32,
                   (struct pointwise){.bias = stack->tensors[slice->patch_bias].values});
    ops->linear(backend, rows, stack->buffers[slice->patches], stack->tensors[slice->patch_embedding].weight,
                stack->partial, DTYPE_FLOAT32);
}

void tower_encode(const struct tower *tower, const struct link_tile *tile, const uint8_t *pixels, float *out)
{
    const struct stack *stack = &tower->stack;
    upload_patches(tower, tile, pixels);
    embed_patches(tower);
    stack_forward(stack, &tower->batch);
    stack_finish(stack, &tower->batch);
    if (out)
        stack->backend->ops->linear(stack->backend, tower_output_rows(tower->config), stack->normalized,
                                    stack->tensors[tower->slice->connector].weight, out, DTYPE_FLOAT32);
}

void tower_warm_up(const struct tower *tower, float *out)
{
    if (!tower->slice || tower->stack.backend->host_memory)
        return;
    uint8_t *black = memory_new(tower_tile_bytes(tower), 1);
    tower_encode(tower, &(struct link_tile){0}, black, out);
    free(black);
}
