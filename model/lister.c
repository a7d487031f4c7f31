#include "model/lister.h"

#include "model/blocks/kind.h"

tensor_id list_tensor(struct lister *lister, struct tensor_spec spec)
{
    spec.owner = lister->owner;
    /* --quantization leaves a tower alone. */
    if (spec.owner == OWNER_TOWER && spec.precision != PRECISION_FLOAT)
        spec.precision = PRECISION_AS_SAVED;
    if (tensor_is_vector(&spec))
        spec.columns = axis_whole(1);
    ARRAY_PUSH(&lister->slice->tensors, spec);
    return (tensor_id)lister->slice->tensors.count - 1;
}

buffer_id list_buffer(struct lister *lister, enum buffer_rows rows, int64_t width, enum dtype dtype)
{
    ARRAY_PUSH(&lister->slice->buffers, (struct buffer_spec){rows, width, dtype});
    return (buffer_id)lister->slice->buffers.count - 1;
}

tensor_id list_in_layer(struct lister *lister, struct tensor_spec spec)
{
    if (lister->layer >= 0) {
        spec.scope = spec.experts ? SCOPE_EXPERT : SCOPE_LAYER;
        spec.layer = lister->layer;
        spec.block = lister->block;
    }
    return list_tensor(lister, spec);
}

tensor_id list_projection(struct lister *lister, struct tensor_spec matrix)
{
    matrix.takes_adapters = lister->owner == OWNER_TEXT_MODEL;
    return list_in_layer(lister, matrix);
}

tensor_id list_bias(struct lister *lister, struct tensor_spec matrix)
{
    matrix.kind = TENSOR_BIAS;
    return list_in_layer(lister, matrix);
}

tensor_id list_norm_scale(struct lister *lister, const char *module, int32_t width)
{
    return list_in_layer(lister,
                         (struct tensor_spec){.kind = TENSOR_NORM_SCALE,
                                              .parts = {{module, axis_whole(width)}},
                                              .counts_from_one = lister->stack->spec->norms.counts_from_one});
}

tensor_id list_offsets(struct lister *lister, const char *name, struct tensor_axis axis)
{
    return list_in_layer(
        lister, (struct tensor_spec){.kind = TENSOR_BIAS, .parts = {{name, axis}}, .has_bare_name = true});
}

static void widen_buffer(struct lister *lister, buffer_id id, int32_t width)
{
    struct buffer_spec *buffer = &lister->slice->buffers.items[id];
    buffer->width = MAX(buffer->width, width);
}

void list_scratch(struct lister *lister, int index, int32_t width)
{
    widen_buffer(lister, lister->stack->scratch[index], width);
}

void list_float_scratch(struct lister *lister, int32_t width)
{
    widen_buffer(lister, lister->stack->float_scratch, width);
}

void list_selection(struct lister *lister, int32_t most_selected)
{
    if (!lister->stack->selection)
        lister->stack->selection = list_buffer(lister, lister->rows, 0, DTYPE_FLOAT32);
    widen_buffer(lister, lister->stack->selection, most_selected);
}

buffer_id list_rotary(struct lister *lister, int32_t rope, int32_t rotated)
{
    struct stack_slice *stack = lister->stack;
    struct rotary_slice rotary = {.rope = &stack->spec->ropes[rope], .rotated = rotated};
    for (size_t i = 0; i < stack->rotaries.count; i++)
        if (stack->rotaries.items[i].rope == rotary.rope && stack->rotaries.items[i].rotated == rotated)
            return stack->rotaries.items[i].rotations;
    rotary.frequencies = list_buffer(lister, ROW_ONCE, rotated / 2, DTYPE_FLOAT32);
    rotary.rotations = list_buffer(lister, lister->rows, rotated, DTYPE_FLOAT32);
    ARRAY_PUSH(&stack->rotaries, rotary);
    return rotary.rotations;
}

static void list_scale_and_bias(struct lister *lister, const char *module, struct norm_slice *norm)
{
    norm->scale = list_norm_scale(lister, module, lister->stack->spec->hidden_size);
    if (lister->stack->spec->norms.layer_norm)
        norm->bias = list_bias(lister, (struct tensor_spec){.parts = {{module, lister_hidden(lister)}}});
}

/* Makes block `position` of a layer the current block. */
static const struct block_spec *enter_block(struct lister *lister, int32_t layer, int32_t position)
{
    const struct stack_spec *stack = lister->stack->spec;
    lister->layer = layer;
    lister->block = stack->layers[layer].blocks[position];
    return &stack->blocks[lister->block];
}

/* Lists the norm that the checkpoint has after the current block, or after the embedding if there is no
 * current block. */
static struct norm_slice list_norm_after(struct lister *lister, bool ends_layer)
{
    const struct stack_spec *stack = lister->stack->spec;
    bool in_layer = lister->layer >= 0;
    const char *module =
        in_layer ? block_kind_of(&stack->blocks[lister->block])->norm_after : NAME_EMBEDDING_NORM;
    struct norm_slice norm = {0};
    if (stack->norms.placement == NORM_OF_STREAM)
        list_scale_and_bias(lister, module, &norm);
    if ((stack->norms.placement == NORM_BEFORE_AND_AFTER || stack->norms.placement == NORM_AFTER) && in_layer)
        norm.output_scale = list_norm_scale(lister, module, stack->hidden_size);
    if (stack->has_layer_factors && in_layer && ends_layer)
        norm.layer_factor =
            list_in_layer(lister, (struct tensor_spec){.kind = TENSOR_NORM_SCALE,
                                                       .parts = {{NAME_LAYER_FACTOR, axis_whole(1)}},
                                                       .has_bare_name = true});
    return norm;
}

/* `position` is that of the block in its layer, or LAYER_MAX_BLOCKS after the last layer. */
static void list_mixing(struct lister *lister, int32_t position, struct norm_slice *norm)
{
    static const char *const names[LAYER_MAX_BLOCKS + 1][3] = {
        {"hc_attn_fn", "hc_attn_base", "hc_attn_scale"},
        {"hc_ffn_fn", "hc_ffn_base", "hc_ffn_scale"},
        {"hc_head_fn", "hc_head_base", "hc_head_scale"}};
    static const char *const head_aliases[] = {"hc_head.hc_fn", "hc_head.hc_base", "hc_head.hc_scale"};
    const struct stack_spec *stack = lister->stack->spec;
    int32_t streams = stack->streams.count;
    bool is_last = position == LAYER_MAX_BLOCKS;
    int32_t logits = streams * (is_last ? 1 : 2 + streams);
    int32_t rows[] = {logits, logits, is_last ? 1 : 3};
    tensor_id *tensors[] = {&norm->mixing_projection, &norm->mixing_biases, &norm->mixing_scales};
    for (size_t i = 0; streams > 0 && i < COUNT_OF(tensors); i++)
        *tensors[i] =
            list_in_layer(lister, (struct tensor_spec){.kind = i == 0 ? TENSOR_TABLE : TENSOR_BIAS,
                                                       .parts = {{names[position][i], axis_whole(rows[i]),
                                                                  .alias = is_last ? head_aliases[i] : NULL}},
                                                       .columns = axis_whole(streams * stack->hidden_size),
                                                       .has_bare_name = true});
}

static bool has_norm_before(const struct stack_spec *stack, const struct block_spec *block)
{
    const struct block_kind *kind = block_kind_of(block);
    return (stack->norms.placement == NORM_BEFORE || stack->norms.placement == NORM_BEFORE_AND_AFTER) &&
           !(kind->reads_stream && kind->reads_stream(block));
}

void list_stack(struct lister *lister, const struct stack_spec *spec, struct range layers,
                const struct block_share *shares, bool ends)
{
    struct stack_slice *stack = lister->stack;
    stack->spec = spec;
    int64_t streams = spec->streams.count;
    stack->residual = list_buffer(lister, lister->rows, MAX(streams, 1) * spec->hidden_size, DTYPE_FLOAT32);
    if (streams > 0)
        stack->stream_weights = list_buffer(lister, lister->rows, streams * (1 + streams), DTYPE_FLOAT32);
    stack->partial = list_buffer(lister, lister->rows, spec->hidden_size, DTYPE_FLOAT32);
    stack->normalized = list_buffer(lister, lister->rows, spec->hidden_size, DTYPE_AUTO);
    for (int i = 0; i < STACK_SCRATCH_BUFFERS; i++)
        stack->scratch[i] = list_buffer(lister, lister->rows, 0, DTYPE_AUTO);
    stack->float_scratch = list_buffer(lister, lister->rows, 0, DTYPE_FLOAT32);
    for (int32_t i = 0; i < spec->tap_count; i++)
        stack->taps[i] = list_buffer(lister, lister->rows, spec->hidden_size, DTYPE_AUTO);

    lister->layer = -1;
    if (layers.first > 0)
        enter_block(lister, layers.first - 1, spec->layers[layers.first - 1].block_count - 1);
    for (int32_t layer = layers.first; layer < layers.first + layers.count; layer++) {
        for (int32_t position = 0; position < spec->layers[layer].block_count; position++) {
            struct block_slice block = {.layer = layer, .norm = list_norm_after(lister, position == 0)};
            block.spec = enter_block(lister, layer, position);
            block.share = &shares[lister->block];
            if (has_norm_before(spec, block.spec))
                list_scale_and_bias(lister, block_kind_of(block.spec)->norm_before, &block.norm);
            list_mixing(lister, position, &block.norm);
            block_kind_of(block.spec)->list(lister, &block);
            ARRAY_PUSH(&stack->blocks, block);
        }
    }
    if (ends)
        stack->final_norm = list_norm_after(lister, true);
    lister->layer = -1;
    if (ends && spec->norms.placement != NORM_OF_STREAM)
        list_scale_and_bias(lister, NAME_FINAL_NORM, &stack->final_norm);
    if (ends)
        list_mixing(lister, LAYER_MAX_BLOCKS, &stack->final_norm);
}

struct tensor_spec vocabulary_matrix(const struct model_slice *slice, const char *module)
{
    const struct model_config *config = slice->config;
    return (struct tensor_spec){
        .parts = {{module, axis_in_blocks(config->vocabulary_size, slice->partition.vocabulary)}},
        .columns = axis_whole(config->stack.hidden_size),
        .precision = PRECISION_EIGHT_BITS,
        .takes_adapters = true,
        .has_token_rows = true};
}
