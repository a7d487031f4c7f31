#include "model/drafter_config.h"

#include <fnmatch.h>
#include <string.h>

#include "model/blocks/kind.h"
#include "model/families/family.h"

#define UNSUPPORTED(error, ...) (error_format(error, __VA_ARGS__), DRAFTER_UNSUPPORTED)

static enum drafter_verdict wrong_unless(bool ok)
{
    return ok ? DRAFTER_FITS : DRAFTER_WRONG;
}

/* MTP */

static const struct {
    const char *model_types; /* a shell pattern */
    enum mtp_layout layout;
} mtp_families[] = {{"deepseek_v3*", MTP_AFTER_LAYERS}, {"kimi_k2*", MTP_AFTER_LAYERS},
                    {"glm4_moe", MTP_AFTER_LAYERS},     {"glm_moe_dsa", MTP_AFTER_LAYERS},
                    {"qwen3_next", MTP_APART},          {"qwen3_5*", MTP_APART},
                    {"deepseek_v4", MTP_OF_STREAMS}};

/* DeepSeek-V4's MTP layer attends only to its window, and its router never goes by the token. */
static void adapt_to_streams(struct model_config *model, struct compressed_spec *attention,
                             struct experts_spec *experts)
{
    attention->period = 0;
    attention->rope = 1;
    attention->indexer = (struct indexer_spec){0};
    experts->tabled_tokens = 0;
    experts->rank_biases = true;
    model->stack.streams.start_apart = true;
    model->drafter.window = attention->window;
}

/* Turns a whole model into its drafter. That has one layer, with the model's first attention and its last
 * MLP or mixture. */
static enum drafter_verdict keep_mtp_layer(struct model_config *model, struct error *error)
{
    const char *type = family_of(model)->model_type;
    size_t i = 0;
    while (i < COUNT_OF(mtp_families) && fnmatch(mtp_families[i].model_types, type, 0) != 0)
        i++;
    if (i == COUNT_OF(mtp_families))
        return UNSUPPORTED(error, "the method mtp is not supported for model_type %s", type);
    enum mtp_layout layout = mtp_families[i].layout;
    if (layout != MTP_APART && model->drafting_layers == 0)
        return UNSUPPORTED(error, "num_nextn_predict_layers is 0");

    struct stack_spec *stack = &model->stack;
    const struct layer_spec *last = &stack->layers[stack->layer_count - 1];
    struct block_spec blocks[] = {stack->blocks[stack_find_attention(stack)],
                                  stack->blocks[last->blocks[last->block_count - 1]]};
    model->drafter =
        (struct drafter_spec){DRAFTER_MTP, layout, layout == MTP_AFTER_LAYERS ? stack->layer_count : 0,
                              .hands_on_normalized = true};
    if (layout == MTP_OF_STREAMS)
        adapt_to_streams(model, &blocks[0].compressed, &blocks[1].experts);
    stack->block_count = stack->layer_count = 0;
    return wrong_unless(stack_add_layer(stack, blocks, COUNT_OF(blocks), error));
}

/* EAGLE-3 */

struct taps {
    int32_t count;
    int32_t layers[STACK_MAX_TAPS];
};

static bool read_taps(const cJSON *root, int32_t layers, struct taps *taps, struct error *error)
{
    static const char key[] = "eagle_aux_hidden_state_layer_ids";
    const cJSON *list =
        json_get(root, key) ? json_get(root, key) : json_get(json_get(root, "eagle_config"), key);
    if (!list) {
        *taps = (struct taps){3, {2, layers / 2, layers - 3}};
        return layers >= 3 || FAIL(error, "it needs %s for a model of only %d layers", key, layers);
    }
    bool ok = cJSON_IsArray(list) && list->child;
    for (const cJSON *item = list->child; ok && item; item = item->next) {
        int64_t layer;
        ok = taps->count < STACK_MAX_TAPS && json_to_integer(item, &layer) && layer >= 0 && layer < layers;
        if (ok)
            taps->layers[taps->count++] = (int32_t)layer;
    }
    return ok || FAIL(error, "%s must list up to %d of the served model's layers, which are 0 to %d", key,
                      STACK_MAX_TAPS, layers - 1);
}

/* The layers are those of a Llama or a Qwen3, whatever the architecture is called. */
static enum drafter_verdict read_eagle3_layers(const cJSON *shape, struct model_config *drafter,
                                               struct error *error)
{
    const char *type = json_get_string(shape, "model_type");
    if (type && strcmp(type, "llama") != 0 && strcmp(type, "qwen3") != 0)
        return UNSUPPORTED(error, "EAGLE-3 is supported only with layers of model_type llama or qwen3");
    if (!cJSON_IsObject(shape))
        return wrong_unless(FAIL(error, "transformer_layer_config must be an object"));
    cJSON *copy = cJSON_Duplicate(shape, true);
    json_set(copy, "architectures", cJSON_CreateNull());
    json_set(copy, "model_type", cJSON_CreateString(type ? type : "llama"));
    bool ok = model_config_read(copy, drafter, error);
    cJSON_Delete(copy);
    return wrong_unless(ok);
}

static enum drafter_verdict read_eagle3(const cJSON *root, const struct model_config *target,
                                        struct model_config *drafter, struct taps *taps, struct error *error)
{
    if (target->stack.streams.count > 0)
        return UNSUPPORTED(error, "EAGLE-3 is not supported for a model with several residual streams");
    const cJSON *nested = json_get(root, "transformer_layer_config");
    enum drafter_verdict verdict = read_eagle3_layers(nested ? nested : root, drafter, error);
    if (verdict != DRAFTER_FITS)
        return verdict;
    struct drafter_spec *spec = &drafter->drafter;
    *spec = (struct drafter_spec){DRAFTER_EAGLE3, .tap_width = drafter->stack.hidden_size,
                                  .head_tokens = drafter->vocabulary_size, .norms_residual = nested};
    bool ok =
        read_taps(root, target->stack.layer_count, taps, error) &&
        json_read_int32(root, "target_hidden_size", 1, CONFIG_MAX_WIDTH, &spec->tap_width, error) &&
        json_read_int32(root, "draft_vocab_size", 1, drafter->vocabulary_size, &spec->head_tokens, error) &&
        json_read_bool(root, "norm_before_residual", &spec->norms_residual, error) &&
        json_read_bool(root, "norm_before_fc", &spec->norms_all_taps, error) &&
        json_read_bool(root, "fc_norm", &spec->norms_each_tap, error) &&
        json_read_bool(root, "norm_output", &spec->hands_on_normalized, error);
    spec->tap_count = taps->count;
    return wrong_unless(ok && (!spec->norms_all_taps || !spec->norms_each_tap ||
                               FAIL(error, "norm_before_fc and fc_norm cannot both be true")));
}

/* Any drafter */

/* DRAFTER_NONE for a method that does not exist here. */
static enum drafter_kind kind_of(const cJSON *root)
{
    const char *method = json_get_string(root, "speculators_model_type");
    const cJSON *list = json_get(root, "architectures");
    const char *name = cJSON_IsArray(list) ? cJSON_GetStringValue(list->child) : NULL;
    name = name ? name : "";
    if (method)
        return strcmp(method, "eagle3") == 0 ? DRAFTER_EAGLE3 : DRAFTER_NONE;
    if (json_get(root, "dflash_config") || json_get(root, "medusa_num_heads") || strcasestr(name, "dspark"))
        return DRAFTER_NONE;
    if (strcasestr(name, "eagle3") || json_get(root, "draft_vocab_size"))
        return DRAFTER_EAGLE3;
    return strcasestr(name, "eagle") || strcasestr(name, "speculator") ? DRAFTER_NONE : DRAFTER_MODEL;
}

static enum drafter_verdict read_draft_model(const cJSON *root, struct model_config *drafter,
                                             struct error *error)
{
    if (!model_config_read(root, drafter, error))
        return DRAFTER_WRONG;
    drafter->drafter.kind = DRAFTER_MODEL;
    if (drafter->encoder)
        return wrong_unless(FAIL(error, "it is an encoder, which cannot draft"));
    /* Only pages can be taken back to an earlier token at no cost. */
    if (model_has_states(drafter) || stack_find_block(&drafter->stack, BLOCK_COMPRESSED) >= 0)
        return UNSUPPORTED(error,
                           "a draft model with recurrent layers or a compressed cache is not supported");
    return DRAFTER_FITS;
}

static enum drafter_verdict read_folder(const char *folder, enum drafter_kind kind,
                                        const struct model_config *target, struct model_config *drafter,
                                        struct taps *taps, struct error *error)
{
    cJSON *root = model_config_parse(folder, NULL, error);
    if (!root)
        return DRAFTER_WRONG;
    enum drafter_verdict verdict = DRAFTER_WRONG;
    switch (kind ? kind : kind_of(root)) {
    case DRAFTER_NONE:
        verdict = UNSUPPORTED(error, "its method is not supported");
        break;
    case DRAFTER_MODEL:
        verdict = read_draft_model(root, drafter, error);
        break;
    case DRAFTER_EAGLE3:
        verdict = read_eagle3(root, target, drafter, taps, error);
        break;
    case DRAFTER_MTP:
        verdict = model_config_read(root, drafter, error) ? keep_mtp_layer(drafter, error) : DRAFTER_WRONG;
        break;
    }
    if (verdict == DRAFTER_FITS)
        verdict = wrong_unless(quantization_config_read(folder, root, &drafter->quantization, error));
    if (verdict != DRAFTER_FITS)
        error_prefix(error, "%s/config.json", folder);
    cJSON_Delete(root);
    return verdict;
}

static int32_t kinds_of_attention(const struct stack_spec *stack)
{
    return stack_head_geometries(stack) + (stack_find_block(stack, BLOCK_LATENT) >= 0);
}

static bool check_sizes(const struct model_config *drafter, const struct model_config *target,
                        struct error *error)
{
    const struct drafter_spec *spec = &drafter->drafter;
    int32_t width = spec->kind == DRAFTER_EAGLE3 ? spec->tap_width : drafter->stack.hidden_size;
    if (drafter->vocabulary_size != target->vocabulary_size)
        return FAIL(error, "the drafter's vocab_size is %d and the served model's is %d; they must be equal",
                    drafter->vocabulary_size, target->vocabulary_size);
    if (drafter_reads_features(spec) && width != target->stack.hidden_size)
        return FAIL(error,
                    "the drafter was made for a model whose hidden_size is %d; the served model's is %d",
                    width, target->stack.hidden_size);
    return kinds_of_attention(&drafter->stack) + kinds_of_attention(&target->stack) <= MAX_ATTENTION_KINDS ||
           FAIL(error, "the two models have more than %d shapes of attention heads, which is the most",
                MAX_ATTENTION_KINDS);
}

enum drafter_verdict drafter_config_load(const char *folder, enum drafter_kind kind,
                                         struct model_config *target, struct model_config *drafter,
                                         struct error *error)
{
    struct taps taps = {0};
    if (target->stored_vocabulary_size)
        return UNSUPPORTED(error, "an adapter has resized the vocabulary");
    *drafter = *target;
    enum drafter_verdict verdict =
        folder ? read_folder(folder, kind, target, drafter, &taps, error) : keep_mtp_layer(drafter, error);
    if (verdict != DRAFTER_FITS)
        return verdict;
    if (!check_sizes(drafter, target, error))
        return DRAFTER_WRONG;

    drafter->tower = (struct tower_config){0};
    drafter->expert_parallel = target->expert_parallel;
    if (drafter_reads_features(&drafter->drafter)) {
        drafter->embedding.tied = false;
        target->lends_embedding = true;
    }
    target->stack.tap_count = taps.count;
    memcpy(target->stack.taps, taps.layers, sizeof taps.layers);
    return DRAFTER_FITS;
}

/* What a token's step reads, in weights of 16 bits. */
static double weights_read(const struct model_config *model, enum weight_format format)
{
    const struct stack_spec *stack = &model->stack;
    double work = model->drafter.head_tokens ? model->drafter.head_tokens : model->vocabulary_size;
    for (const struct layer_spec *layer = stack->layers; layer < stack->layers + stack->layer_count;
         layer++) {
        for (int32_t i = 0; i < layer->block_count; i++) {
            const struct block_spec *block = &stack->blocks[layer->blocks[i]];
            work += block_kind_of(block)->work(block);
        }
    }
    format = model->quantization.method ? model->quantization.format : format;
    double size = format == WEIGHT_FLOAT ? 1 : format == WEIGHT_INT8 || format == WEIGHT_FP8 ? 0.55 : 0.3;
    return work * stack->hidden_size * size;
}

float drafter_cost(const struct model_config *drafter, enum weight_format drafter_format,
                   const struct model_config *target, enum weight_format target_format, bool on_gpu)
{
    /* However small a layer is, starting its kernels takes time. So do the sampler and the round trip. */
    double least_layer = on_gpu ? 0.5 : 0.2;
    double least_pass = 0.02;
    return (float)(least_pass +
                   MAX(weights_read(drafter, drafter_format) / weights_read(target, target_format),
                       least_layer * drafter->stack.layer_count / target->stack.layer_count));
}
