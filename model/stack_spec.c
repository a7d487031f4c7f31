#include "model/stack_spec.h"

#include <string.h>

#include "base/types/heads.h"

#define SPEC_SIZE(type, name) [type] = sizeof(struct name##_spec),

static bool same_block(const struct block_spec *first, const struct block_spec *second)
{
    static const size_t sizes[] = {FOR_EACH_BLOCK(SPEC_SIZE)};
    /* All members of the union have the address of `mlp`. */
    return first->type == second->type && memcmp(&first->mlp, &second->mlp, sizes[first->type]) == 0;
}

int32_t stack_head_geometries(const struct stack_spec *stack)
{
    int32_t count = 0;
    for (const struct block_spec *block = stack->blocks; block < stack->blocks + stack->block_count;
         block++) {
        bool is_new = block->type == BLOCK_ATTENTION;
        for (const struct block_spec *earlier = stack->blocks; is_new && earlier < block; earlier++)
            is_new = earlier->type != BLOCK_ATTENTION ||
                     !attention_same_heads(&earlier->attention, &block->attention);
        count += is_new;
    }
    return count;
}

bool stack_add_layer(struct stack_spec *stack, const struct block_spec *blocks, int32_t count,
                     struct error *error)
{
    CHECK(stack->layer_count < STACK_MAX_LAYERS && count <= LAYER_MAX_BLOCKS);
    struct layer_spec layer = {.block_count = (uint8_t)count};
    for (int32_t i = 0; i < count; i++) {
        int32_t index = 0;
        while (index < stack->block_count && !same_block(&stack->blocks[index], &blocks[i]))
            index++;
        if (index == STACK_MAX_BLOCK_SPECS)
            return FAIL(error, "by layer %d the model has more than %d different blocks, which is the most",
                        stack->layer_count, STACK_MAX_BLOCK_SPECS);
        if (index == stack->block_count)
            stack->blocks[stack->block_count++] = blocks[i];
        layer.blocks[i] = (uint8_t)index;
    }
    if (stack_head_geometries(stack) > MAX_ATTENTION_KINDS)
        return FAIL(error,
                    "by layer %d the model has more than %d shapes of attention heads, which is the most",
                    stack->layer_count, MAX_ATTENTION_KINDS);
    stack->layers[stack->layer_count++] = layer;
    return true;
}

int32_t stack_find_block(const struct stack_spec *stack, enum block_type type)
{
    for (int32_t index = 0; index < stack->block_count; index++)
        if (stack->blocks[index].type == type)
            return index;
    return -1;
}

/* 0 in a block that is no attention. */
static int32_t query_heads_of(const struct block_spec *block)
{
    switch (block->type) {
    case BLOCK_ATTENTION:
        return block->attention.query_heads;
    case BLOCK_LATENT:
        return block->latent.heads;
    case BLOCK_SPARSE:
        return block->sparse.latent.heads;
    case BLOCK_COMPRESSED:
        return block->compressed.heads;
    default:
        return 0;
    }
}

int32_t stack_find_attention(const struct stack_spec *stack)
{
    for (int32_t index = 0; index < stack->block_count; index++)
        if (query_heads_of(&stack->blocks[index]) > 0)
            return index;
    return -1;
}

int32_t stack_most_shards(const struct stack_spec *stack)
{
    int32_t most = INT32_MAX;
    for (const struct block_spec *block = stack->blocks; block < stack->blocks + stack->block_count; block++)
        if (query_heads_of(block) > 0)
            most = MIN(most, query_heads_of(block));
    return most;
}

struct stage_handover stack_handover(const struct stack_spec *stack)
{
    int32_t streams = stack->streams.count;
    struct stage_handover widths = {stack->hidden_size, MAX(streams, 1) * stack->hidden_size,
                                    streams * (1 + streams), 0};
    for (const struct block_spec *block = stack->blocks; block < stack->blocks + stack->block_count; block++)
        if (block->type == BLOCK_SPARSE && block->sparse.selection == SELECTION_EARLIER)
            widths.selection = block->sparse.indexer.most_selected;
    return widths;
}
