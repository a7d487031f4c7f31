/* Attention does not care in which order its rows stand. So the patches are laid out group by group from the
 * start, and the pixel shuffle is no more than reading each group's rows as one. */
#include "shard/models/tower.h"

#include <stdlib.h>

#include "base/memory.h"
#include "shard/models/blocks.h"
#include "shard/models/encoder.h"

enum {
    CHANNELS = 3
};

struct tower tower_create(const struct model_config *model, const struct layout *layout, int32_t shard)
{
    if (!model->tower.kind)
        return (struct tower){0};
    struct tower tower = {.encoder.config = model_config_of_tower(model),
                          .is_here = shard < layout->tensor_shards};
    struct layout first_stage = *layout;
    first_stage.stages = 1;
    tower.encoder.partition =
        partition_model(&tower.encoder.config, &first_stage, shard % layout->tensor_shards);
    return tower;
}

void tower_describe(const struct tower *tower, struct backend_options *options)
{
    const struct model_config *config = &tower->encoder.config;
    if (!config->is_tower)
        return;
    decoder_describe(config, &tower->encoder.partition, options);
    options->max_linear_inputs =
        MAX(options->max_linear_inputs, MAX(config->vocabulary_size, tower_group_size(&config->tower)));
}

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
    struct backend *backend = tower->encoder.backend;
    int32_t rows = tower->encoder.config.max_context;
    int32_t *positions = memory_new((size_t)rows, sizeof *positions);
    for (int32_t row = 0; row < rows; row++)
        positions[row] = patch_in_row(&tower->encoder.config.tower, row);
    struct batch_run run = {.row_count = rows};
    tower->batch = (struct batch){.row_count = rows,
                                  .run_count = 1,
                                  .positions = copy_to_device(backend, positions, rows * sizeof *positions),
                                  .runs = copy_to_device(backend, &run, sizeof run)};
    free(positions);
    return tower->batch.positions && tower->batch.runs;
}

bool tower_allocate_scratch(struct tower *tower, struct backend *backend)
{
    struct decoder *encoder = &tower->encoder;
    int32_t rows = encoder->config.max_context;
    size_t values = (size_t)rows * encoder->partition.vocabulary.count;
    encoder->backend = backend;
    tower->floats = memory_new(values, sizeof(float));
    tower->converted = memory_new(values, dtype_size(backend->activation_dtype));
    tower->zeros = memory_new((size_t)rows * encoder->config.hidden_size, sizeof(float));
    tower->patches = backend->ops->allocate(backend, values * dtype_size(backend->activation_dtype));
    return tower->patches && create_batch(tower) && decoder_allocate_scratch(encoder, rows, 0);
}

void tower_free(struct tower *tower)
{
    free(tower->encoder.weights.layers);
    free(tower->floats);
    free(tower->converted);
    free(tower->zeros);
    *tower = (struct tower){0};
}

size_t tower_tile_bytes(const struct tower *tower)
{
    size_t side = (size_t)tower->encoder.config.tower.tile_side;
    return side * side * CHANNELS;
}

/* A patch's values stand as a convolution's weights do: by channel, then row, then column. */
static void upload_patches(const struct tower *tower, const struct link_tile *tile, const uint8_t *pixels)
{
    struct backend *backend = tower->encoder.backend;
    const struct tower_config *config = &tower->encoder.config.tower;
    struct range own = tower->encoder.partition.vocabulary;
    int32_t side = config->patch_side;
    int32_t along = tower_patches_along(config);
    size_t count = 0;
    for (int32_t row = 0; row < tower->batch.row_count; row++) {
        int32_t patch = patch_in_row(config, row);
        for (int32_t value = own.first; value < own.first + own.count; value++) {
            int32_t channel = value / (side * side);
            int32_t y = patch / along * side + value / side % side;
            int32_t x = patch % along * side + value % side;
            float level = pixels[((size_t)y * config->tile_side + x) * CHANNELS + channel];
            tower->floats[count++] = level * tile->scale[channel] + tile->offset[channel];
        }
    }
    dtype_convert(tower->converted, backend->activation_dtype, tower->floats, DTYPE_FLOAT32, count);
    backend->ops->upload(backend, tower->patches, tower->converted,
                         count * dtype_size(backend->activation_dtype));
}

/* Starts `partial` and `residual`. */
static void embed_patches(const struct tower *tower)
{
    struct backend *backend = tower->encoder.backend;
    const struct ops *ops = backend->ops;
    const struct decoder_weights *weights = &tower->encoder.weights;
    const struct activations *act = &tower->encoder.act;
    int32_t rows = tower->batch.row_count;
    int32_t hidden = tower->encoder.config.hidden_size;

    ops->upload(backend, act->residual, tower->zeros, sizeof(float) * rows * hidden);
    ops->add_rows(backend, rows, hidden, act->residual, weights->positions, DTYPE_FLOAT32,
                  tower->batch.positions);
    ops->pointwise(backend, rows, hidden, act->residual, DTYPE_FLOAT32,
                   (struct pointwise){.bias = weights->embedding_bias});
    ops->linear(backend, rows, tower->patches, weights->embedding, act->partial, DTYPE_FLOAT32);
}

void tower_encode(const struct tower *tower, const struct link_tile *tile, const uint8_t *pixels, float *out)
{
    const struct decoder *encoder = &tower->encoder;
    upload_patches(tower, tile, pixels);
    embed_patches(tower);
    encoder_run_layers(encoder, &tower->batch);
    block_sum_and_normalize(encoder, &encoder->weights.final_norm, &tower->batch);
    if (out)
        encoder->backend->ops->linear(encoder->backend, tower_output_rows(&encoder->config.tower),
                                      encoder->act.normalized, encoder->weights.head, out, DTYPE_FLOAT32);
}

void tower_warm_up(const struct tower *tower, float *out)
{
    if (!tower->is_here || tower->encoder.backend->host_memory)
        return;
    uint8_t *black = memory_new(tower_tile_bytes(tower), 1);
    tower_encode(tower, &(struct link_tile){0}, black, out);
    free(black);
}
