/* Only attention needs a whole tile. All that lies between two layers' attention runs on one band of patches
 * after the other, so a large image needs no more of the back end's scratch memory than a step does. */
#include "shard/models/tower.h"

#include <stdlib.h>

#include "base/activity.h"
#include "shard/models/stack.h"

enum {
    LEAST_BAND = 128,
    LAYER_BLOCKS = 2, /* attention, then an MLP */
};

/* Some patches of the tile that is being encoded. */
struct band {
    const struct tower *tower;
    struct range patches;
    struct batch batch; /* has only their count */
    struct stack stack; /* the tower's, with `residual` at the band's first patch */
    int32_t groups;
    size_t stored_at; /* where the first group's output goes in the store, in floats */
};

int32_t tower_least_band(const struct tower_config *config)
{
    int32_t most = tower_most_patches(config);
    return config->tile_side ? most : MIN(most, ROUND_UP(LEAST_BAND, tower_group_patches(config)));
}

static void *buffer_of(const struct tower *tower, buffer_id id)
{
    return tower->stack.buffers[id];
}

static const struct head_layout *heads_of(const struct tower *tower)
{
    return &tower->slice->stack.blocks.items[0].share->heads;
}

bool tower_bind_buffers(struct tower *tower, int32_t band)
{
    struct backend *backend = tower->stack.backend;
    const struct tower_config *config = tower->config;
    size_t hidden = (size_t)config->stack.hidden_size;
    size_t values = (size_t)tower->own_values.count;
    tower->band = band;
    tower->positions = memory_new(hidden * config->table_side * config->table_side, sizeof(float));
    tower->floats = memory_new(band * MAX(values, hidden), sizeof(float));
    tower->converted = memory_new(band * values, dtype_size(backend->activation_dtype));
    if (tower->slice->rotations) {
        int32_t longest = config->most_rows * config->group_side;
        tower->angles = memory_new((size_t)longest * heads_of(tower)->head_size / 2, sizeof(float));
        tile_input_angles(config, longest, tower->angles);
    }
    if (tower->slice->zeros)
        backend->ops->upload(backend, buffer_of(tower, tower->slice->zeros), tower->floats,
                             band * hidden * sizeof(float));
    stack_bind_buffers(&tower->stack);
    tower->run = backend->ops->allocate(backend, sizeof *tower->run);
    return tower->run;
}

void tower_free(struct tower *tower)
{
    stack_free(&tower->stack);
    free(tower->positions);
    free(tower->angles);
    free(tower->floats);
    free(tower->converted);
    *tower = (struct tower){0};
}

float *tower_tap_rows(const struct tower *tower, int32_t tap)
{
    return buffer_of(tower, tower->slice->taps[tap].supplied);
}

/* The band's part of a buffer of activations that has a row for each of the tile's patches. */
static void *part_of(const struct band *band, buffer_id id, int32_t width)
{
    size_t size = dtype_size(band->stack.backend->activation_dtype);
    return (char *)buffer_of(band->tower, id) + size * width * band->patches.first;
}

static float *rotations_of(const struct band *band)
{
    float *all = buffer_of(band->tower, band->tower->slice->rotations);
    return all + (size_t)band->patches.first * heads_of(band->tower)->head_size;
}

/* Starts the stack's `partial` and `residual`. */
static void embed_patches(const struct band *band, const struct tile_input *input)
{
    const struct tower *tower = band->tower;
    const struct stack *stack = &band->stack;
    struct backend *backend = stack->backend;
    const struct ops *ops = backend->ops;
    void *patches = buffer_of(tower, tower->slice->patches);
    int32_t rows = band->patches.count;
    int32_t hidden = tower->config->stack.hidden_size;
    size_t count = (size_t)rows * tower->own_values.count;

    tile_input_values(input, band->patches, tower->own_values, tower->floats);
    dtype_convert(tower->converted, backend->activation_dtype, tower->floats, DTYPE_FLOAT32, count);
    ops->upload(backend, patches, tower->converted, count * dtype_size(backend->activation_dtype));
    tile_input_positions(input, band->patches, tower->positions, tower->floats);
    ops->upload(backend, stack->residual, tower->floats, sizeof(float) * rows * hidden);
    if (tower->angles) {
        tile_input_rotations(input, band->patches, tower->angles, tower->floats);
        ops->upload(backend, rotations_of(band), tower->floats,
                    sizeof(float) * rows * heads_of(tower)->head_size);
    }
    ops->pointwise(backend, rows, hidden, stack->residual, DTYPE_FLOAT32,
                   (struct pointwise){.bias = stack->tensors[tower->slice->patch_bias].values});
    ops->linear(backend, rows, patches, stack->tensors[tower->slice->patch_embedding].weight, stack->partial,
                DTYPE_FLOAT32);
}

static const struct block *attention_of(const struct tower *tower, int32_t layer)
{
    return &tower->stack.blocks[(size_t)layer * LAYER_BLOCKS];
}

/* A layer up to its attention. A shard that has no head takes part only in the sum. */
static void begin_layer(const struct band *band, int32_t layer)
{
    const struct block *block = attention_of(band->tower, layer);
    const struct head_layout *heads = heads_of(band->tower);
    struct backend *backend = band->stack.backend;
    int32_t rows = band->patches.count;
    void *qkv = part_of(band, band->tower->slice->qkv, qkv_width(heads));

    stack_sum_and_normalize(&band->stack, &block->norm, &band->batch);
    if (heads->queries.count == 0)
        return;
    backend->ops->linear(backend, rows, band->stack.normalized, block->tensors[ATTENTION_QKV]->weight, qkv,
                         backend->activation_dtype);
    backend->ops->pointwise(backend, rows, qkv_width(heads), qkv, backend->activation_dtype,
                            (struct pointwise){.bias = block->tensors[ATTENTION_QKV_BIAS]->values});
    if (band->tower->angles)
        backend->ops->rotate_heads(backend, rows, qkv, heads, rotations_of(band));
}

static void attend(const struct tower *tower, int32_t patches)
{
    struct backend *backend = tower->stack.backend;
    struct batch batch = {.row_count = patches, .run_count = 1, .runs = tower->run};
    if (heads_of(tower)->queries.count > 0)
        backend->ops->whole_attention(backend, &batch, buffer_of(tower, tower->slice->qkv), heads_of(tower),
                                      tower->config->stack.blocks[0].attention.scale,
                                      buffer_of(tower, tower->slice->attended));
}

static void finish_layer(const struct band *band, int32_t layer)
{
    const struct block *block = attention_of(band->tower, layer);
    const struct block *mlp = block + 1;
    const struct head_layout *heads = heads_of(band->tower);
    const void *attended =
        part_of(band, band->tower->slice->attended, heads->queries.count * heads->head_size);
    block_project_out(&band->stack, &band->batch, attended, block->tensors[ATTENTION_OUTPUT],
                      block->tensors[ATTENTION_OUTPUT_BIAS]);
    stack_sum_and_normalize(&band->stack, &mlp->norm, &band->batch);
    mlp->runner->forward(&band->stack, mlp, &band->batch);
}

/* From the groups in `normalized` to their rows of `store`, which only the first shard has. */
static void merge(const struct band *band, const struct merger_slice *merger, float *store)
{
    const struct stack *stack = &band->stack;
    const struct device_tensor *tensors = stack->tensors;
    struct backend *backend = stack->backend;
    const struct ops *ops = backend->ops;
    int32_t outputs = band->tower->config->output_size;
    void *activated = stack->scratch[0];
    float *merged = stack->float_scratch;

    ops->linear(backend, band->groups, stack->normalized, tensors[merger->up].weight, activated,
                backend->activation_dtype);
    ops->pointwise(backend, band->groups, band->tower->merger_width, activated, backend->activation_dtype,
                   (struct pointwise){.bias = tensors[merger->up_bias].values,
                                      .function = POINTWISE_ACTIVATE,
                                      .activation = ACTIVATION_GELU});
    ops->linear(backend, band->groups, activated, tensors[merger->down].weight, merged, DTYPE_FLOAT32);
    ops->sum_over_shards(backend, band->groups, outputs, merged);
    if (!store)
        return;
    ops->pointwise(backend, band->groups, outputs, merged, DTYPE_FLOAT32,
                   (struct pointwise){.bias = tensors[merger->down_bias].values});
    ops->copy(backend, store + band->stored_at, merged, sizeof(float) * band->groups * outputs);
}

static void clear_partial(const struct band *band)
{
    struct backend *backend = band->stack.backend;
    backend->ops->copy(backend, band->stack.partial, buffer_of(band->tower, band->tower->slice->zeros),
                       sizeof(float) * band->patches.count * band->tower->config->stack.hidden_size);
}

/* A tap's norm is over whole groups, and a shard may have only some rows of the residual stream. So every
 * shard first gets the stream without a norm, and the identity matrix makes a float32 copy of that. */
static void run_tap(const struct band *band, int32_t index)
{
    const struct tower *tower = band->tower;
    const struct tap_slice *tap = &tower->slice->taps[index];
    const struct stack *stack = &band->stack;
    struct backend *backend = stack->backend;
    struct norm norm = {.scale = stack->tensors[tap->norm_scale].values,
                        .bias = stack->tensors[tap->norm_bias].values,
                        .epsilon = stack->final_norm.epsilon,
                        .width = tower_group_size(tower->config)};

    stack_sum_and_normalize(stack, &(struct norm){.width = stack->final_norm.width}, &band->batch);
    backend->ops->linear(backend, band->patches.count, stack->normalized,
                         stack->tensors[tower->slice->identity].weight, stack->float_scratch, DTYPE_FLOAT32);
    clear_partial(band);
    backend->ops->sum_and_normalize(backend, band->groups, stack->partial, stack->float_scratch, &norm,
                                    stack->normalized);
    clear_partial(band);
    merge(band, &tap->merger, tower_tap_rows(tower, index));
}

static void connect_to_text(const struct band *band, float *store)
{
    const struct tower *tower = band->tower;
    const struct stack *stack = &band->stack;
    stack_finish(stack, &band->batch);
    if (tower->config->has_mergers)
        merge(band, &tower->slice->merger, store);
    else if (store)
        stack->backend->ops->linear(stack->backend, band->groups, stack->normalized,
                                    stack->tensors[tower->slice->connector].weight, store + band->stored_at,
                                    DTYPE_FLOAT32);
}

static struct band band_of(const struct tower *tower, struct range patches, int32_t first_row)
{
    const struct tower_config *config = tower->config;
    int32_t group = tower_group_patches(config);
    struct band band = {tower,
                        patches,
                        {.row_count = patches.count},
                        tower->stack,
                        patches.count / group,
                        (size_t)(first_row + patches.first / group) * config->output_size};
    band.stack.residual += (size_t)patches.first * config->stack.hidden_size;
    return band;
}

/* From the attention of the layer before `layer`, or from the pixels, to that of `layer`, or to the end. */
static void advance(const struct band *band, int32_t layer, const struct tile_input *input, float *store)
{
    const struct tower_config *config = band->tower->config;
    if (layer == 0)
        embed_patches(band, input);
    else
        finish_layer(band, layer - 1);
    for (int32_t tap = 0; tap < config->tap_count; tap++)
        if (config->taps[tap] == layer - 1)
            run_tap(band, tap);
    if (layer < config->stack.layer_count)
        begin_layer(band, layer);
    else
        connect_to_text(band, store);
}

void tower_encode(const struct tower *tower, const struct tile_input *input, float *store, int32_t first_row)
{
    struct backend *backend = tower->stack.backend;
    int32_t patches = input->width * input->height;
    backend->ops->upload(backend, tower->run, &(struct batch_run){.row_count = patches}, sizeof *tower->run);
    for (int32_t layer = 0; layer <= tower->config->stack.layer_count; layer++) {
        if (layer > 0)
            attend(tower, patches);
        for (int32_t first = 0; first < patches; first += tower->band) {
            struct band band =
                band_of(tower, (struct range){first, MIN(tower->band, patches - first)}, first_row);
            advance(&band, layer, input, store);
            activity_note();
        }
    }
}

void tower_prepare(const struct tower *tower, float *store)
{
    if (!tower->slice)
        return;
    const struct tower_config *config = tower->config;
    struct backend *backend = tower->stack.backend;
    backend->ops->download(backend, tower->positions, tower->stack.tensors[tower->slice->positions].values,
                           sizeof(float) * config->table_side * config->table_side *
                               config->stack.hidden_size);
    if (backend->host_memory)
        return;
    int32_t side = config->tile_side ? config->tile_side : config->patch_side * config->group_side;
    uint8_t *black = memory_new((size_t)side * side, TOWER_CHANNELS);
    struct link_tile tile = {.width = side, .height = side};
    struct tile_input input = tile_input_of(config, &tile, black);
    tower_encode(tower, &input, store, 0);
    free(black);
}
