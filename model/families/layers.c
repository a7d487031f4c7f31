/* From a family's settings to the list of layers. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "model/families/family.h"

/* The attention, MLP and mixture that one layer may have. */
struct layer_settings {
    struct attention_spec attention;
    struct mlp_spec mlp;
    struct experts_spec experts;
};

/* per_layer_config is transformers' way to give single layers other values than the rest, such as
 * {"5": {"head_dim": 512}}. This finds each layer's entry. */
static bool find_changes(const cJSON *config, int32_t layers, const cJSON **changes, struct error *error)
{
    const cJSON *all = json_get(config, "per_layer_config");
    if (all && all->child && !cJSON_IsObject(all))
        return FAIL(error, "per_layer_config must be an object whose keys are layer numbers");
    for (const cJSON *entry = all ? all->child : NULL; entry; entry = entry->next) {
        char *end;
        long layer = strtol(entry->string, &end, 10);
        if (end == entry->string || *end || layer < 0 || layer >= layers || changes[layer] ||
            !cJSON_IsObject(entry))
            return FAIL(
                error, "per_layer_config has the key %s; it must give one object each to layers from 0 to %d",
                entry->string, layers - 1);
        changes[layer] = entry;
    }
    return true;
}

static bool change_layer(const cJSON *changes, const struct family_settings *settings,
                         struct layer_settings *layer, struct error *error)
{
    const struct {
        const char *key;
        int32_t most;
        int32_t *field;
    } known[] = {{"head_dim", CONFIG_MAX_HEADS, &layer->attention.head_size},
                 {"num_key_value_heads", CONFIG_MAX_HEADS, &layer->attention.kv_heads},
                 {"intermediate_size", CONFIG_MAX_WIDTH, &layer->mlp.width}};
    for (const cJSON *change = changes->child; change; change = change->next) {
        size_t i = 0;
        while (i < COUNT_OF(known) && strcmp(change->string, known[i].key) != 0)
            i++;
        if (i == COUNT_OF(known))
            return FAIL(error,
                        "%s is not supported; supported: head_dim, num_key_value_heads, intermediate_size",
                        change->string);
        if (!json_read_int32(changes, known[i].key, 1, known[i].most, known[i].field, error))
            return false;
    }
    /* These models tie their other sizes, or their RoPE's factors, to the one shape of head. */
    if (settings->attention.unrotated > 0 || settings->rope.type == ROPE_LONG)
        return FAIL(error, "it needs a model whose RoPE turns whole heads, and is not LongRoPE");
    return config_check_heads(&layer->attention, error);
}

static void complete_attention(const struct family_settings *settings, int32_t index,
                               struct attention_spec *attention)
{
    if (attention->scale == 0)
        attention->scale = 1 / sqrtf((float)attention->head_size);
    if (!settings->slides[index]) {
        attention->window = 0;
        attention->window_form = WINDOW_SLIDES;
    }
    attention->rope = settings->slides[index] && settings->has_sliding_rope;
    if (settings->lacks_rope[index]) {
        attention->unrotated = attention->head_size;
        attention->head_norms = false;
        attention->temperature = settings->temperature_without_rope;
    }
}

static struct block_spec mixer_block(const struct family_settings *settings, enum layer_mixer mixer,
                                     const struct attention_spec *attention)
{
    struct compressed_spec compressed = settings->compressed;
    switch (mixer) {
    case MIXER_RECURRENT:
        return (struct block_spec){BLOCK_RECURRENT, .recurrent = settings->recurrent};
    case MIXER_LATENT:
        return (struct block_spec){BLOCK_LATENT, .latent = settings->latent};
    case MIXER_SPARSE:
    case MIXER_SPARSE_WITHOUT_INDEXER:
        return (struct block_spec){BLOCK_SPARSE,
                                   .sparse = {settings->latent, settings->indexer, settings->index_pairs,
                                              mixer == MIXER_SPARSE ? SELECTION_OWN : SELECTION_EARLIER}};
    case MIXER_WINDOWED:
        compressed.period = 0;
        compressed.rope = 1;
        return (struct block_spec){BLOCK_COMPRESSED, .compressed = compressed};
    case MIXER_COMPRESSED:
        return (struct block_spec){BLOCK_COMPRESSED, .compressed = compressed};
    case MIXER_COMPRESSED_SPARSE:
        compressed.period = settings->sparse_period;
        compressed.indexer = settings->indexer;
        return (struct block_spec){BLOCK_COMPRESSED, .compressed = compressed};
    default:
        return (struct block_spec){BLOCK_ATTENTION, .attention = *attention};
    }
}

static bool add_layer(const struct family_settings *settings, int32_t index, const cJSON *changes,
                      struct stack_spec *stack, struct error *error)
{
    struct layer_settings layer = {settings->attention, settings->mlp, settings->experts};
    if (settings->slides[index] && settings->sliding_attention.query_heads > 0)
        layer.attention = settings->sliding_attention;
    if (changes && !change_layer(changes, settings, &layer, error)) {
        error_prefix(error, "per_layer_config of layer %d", index);
        return false;
    }
    complete_attention(settings, index, &layer.attention);
    if (layer.experts.width == 0)
        layer.experts.width = layer.mlp.width;
    layer.experts.function.activation = layer.mlp.activation;
    if (settings->routes_by_token[index]) {
        layer.experts.tabled_tokens = settings->vocabulary_size;
        layer.experts.rank_biases = false;
    }

    struct block_spec blocks[LAYER_MAX_BLOCKS];
    int32_t count = 0;
    if (settings->mixers[index] != MIXER_NONE)
        blocks[count++] = mixer_block(settings, settings->mixers[index], &layer.attention);
    if (!settings->lacks_mlp[index])
        blocks[count++] = layer.experts.count > 0 && !settings->dense[index]
                              ? (struct block_spec){BLOCK_EXPERTS, .experts = layer.experts}
                              : (struct block_spec){BLOCK_MLP, .mlp = layer.mlp};
    return stack_add_layer(stack, blocks, count, error);
}

bool family_list_layers(const cJSON *config, const struct family_settings *settings, struct stack_spec *stack,
                        struct error *error)
{
    const cJSON *changes[STACK_MAX_LAYERS] = {0};
    *stack = (struct stack_spec){.hidden_size = settings->hidden_size,
                                 .norms = settings->norms,
                                 .streams = settings->streams,
                                 .block_output_scale = settings->block_output_scale,
                                 .has_layer_factors = settings->has_layer_factors,
                                 .ropes = {settings->rope, settings->sliding_rope}};
    bool ok = find_changes(config, settings->layers, changes, error);
    for (int32_t index = 0; ok && index < settings->layers; index++)
        ok = add_layer(settings, index, changes[index], stack, error);
    return ok && (stack_find_attention(stack) >= 0 ||
                  FAIL(error, "a model without any layer of attention is not supported"));
}
