#include "model/model_config.h"

#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "model/families/family.h"

#define FAMILY_ADDRESS(name) &family_##name,
static const struct family *const families[] = {FOR_EACH_FAMILY(FAMILY_ADDRESS)};

const struct family *family_of(const struct model_config *model)
{
    CHECK(model->family >= 0 && (size_t)model->family < COUNT_OF(families));
    return families[model->family];
}

/* Whether `name` is the family's body with one of the heads that transformers gives it, or with none. */
static bool has_body_of(const struct family *family, const char *name, bool *two_layer_score)
{
    static const struct {
        const char *suffix;
        bool two_layer_score;
    } heads[] = {{"Model", false},
                 {"TextModel", false},
                 {"ForMaskedLM", false},
                 {"ForPreTraining", false},
                 {"ForSequenceClassification", false},
                 {"TextForSequenceClassification", false},
                 {"ForTokenClassification", false},
                 {"ForRewardModel", true},
                 {"ForProcessRewardModel", true}};
    const char *end = strstr(family->architecture, "For");
    end = end ? end : strstr(family->architecture, "LMHead");
    size_t stem = (size_t)((end ? end : strstr(family->architecture, "Model")) - family->architecture);
    for (size_t i = 0; strncmp(name, family->architecture, stem) == 0 && i < COUNT_OF(heads); i++) {
        if (strcmp(name + stem, heads[i].suffix) == 0) {
            *two_layer_score = heads[i].two_layer_score;
            return true;
        }
    }
    return false;
}

static bool find_family(const cJSON *root, struct model_config *model, struct error *error)
{
    const char *type = json_get_string(root, "model_type");
    const cJSON *list = json_get(root, "architectures");
    const char *name = cJSON_IsArray(list) ? cJSON_GetStringValue(list->child) : NULL;
    if (!name && !type)
        return FAIL(error,
                    "it has neither architectures nor model_type, so it describes no Hugging Face model");
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        bool two_layer_score = false;
        if ((!name || strcmp(name, families[i]->architecture) == 0 ||
             (families[i]->other_architecture && strcmp(name, families[i]->other_architecture) == 0) ||
             has_body_of(families[i], name, &two_layer_score)) &&
            (!type || strcmp(type, families[i]->model_type) == 0)) {
            *model = (struct model_config){.family = (int32_t)i, .two_layer_score = two_layer_score};
            return true;
        }
    }
    struct buffer known = {0};
    for (size_t i = 0; i < COUNT_OF(families); i++)
        buffer_printf(&known, "%s%s", i ? ", " : "", families[i]->model_type);
    error_format(error, "architecture %s (model_type %s) is not supported; supported model types: %s",
                 name ? name : "unnamed", type ? type : "unnamed", known.data);
    buffer_free(&known);
    return false;
}

static enum dtype read_dtype(const cJSON *root)
{
    static const enum dtype floats[] = {DTYPE_FLOAT32, DTYPE_FLOAT16, DTYPE_BFLOAT16};
    const char *name = json_get_string(root, json_get(root, "dtype") ? "dtype" : "torch_dtype");
    for (size_t i = 0; name && i < COUNT_OF(floats); i++)
        if (strcmp(name, dtype_name(floats[i])) == 0)
            return floats[i];
    return DTYPE_AUTO;
}

/* transformers heeds this key in every family. */
static bool check_weights_file(const cJSON *root, struct error *error)
{
    const char *file = json_get_string(root, "transformers_weights");
    return !file || strcmp(file, "model.safetensors") == 0 ||
           strcmp(file, "model.safetensors.index.json") == 0 ||
           FAIL(error,
                "transformers_weights is not supported; rename %s to model.safetensors, or an index to "
                "model.safetensors.index.json, and remove the key",
                file);
}

static bool read_text_model(const cJSON *text, struct model_config *model, struct error *error)
{
    const struct family *family = family_of(model);
    struct family_settings settings = family->defaults;
    model->encoder = settings.attention.reach == REACH_WHOLE_RUN;
    if (!model->encoder && cJSON_IsFalse(json_get(text, "is_causal")))
        return FAIL(error, "is_causal is false; a decoder that attends both ways is not supported");
    if (!family->read(text, &settings, error))
        return false;
    model->vocabulary_size = settings.vocabulary_size;
    model->max_context = settings.max_context;
    model->embedding = settings.embedding;
    model->logits = settings.logits;
    model->drafting_layers = settings.drafting_layers;
    return family_list_layers(text, &settings, &model->stack, error);
}

bool model_config_read(const cJSON *root, struct model_config *model, struct error *error)
{
    if (!find_family(root, model, error))
        return false;
    const struct family *family = family_of(model);
    const cJSON *text = family->nested_in ? json_get(root, family->nested_in) : root;
    if (!cJSON_IsObject(text))
        return FAIL(error, "%s needs a %s", family->architecture, family->nested_in);
    model->dtype = read_dtype(root) == DTYPE_AUTO ? read_dtype(text) : read_dtype(root);
    struct error unused; /* some configs say -1, which is also the result for a list or a missing key */
    model->pad_token = -1;
    json_read_int32(text, "pad_token_id", 0, INT32_MAX, &model->pad_token, &unused);
    return check_weights_file(root, error) && read_text_model(text, model, error) &&
           (!family->read_tower || family->read_tower(root, model, error)) &&
           json_read_bool(text, "tie_word_embeddings", &model->embedding.tied, error) &&
           json_read_bool(root, "tie_word_embeddings", &model->embedding.tied, error);
}

/* A rope_scaling from the command line adds to the file's rope_parameters, whereas a rope_scaling in the file
 * replaces them. */
static void keep_rope_parameters(const cJSON *config, const cJSON *changes)
{
    static const char *const keys[] = {"rope_theta", "partial_rotary_factor"};
    cJSON *scaling = json_get(changes, "rope_scaling");
    for (size_t i = 0; cJSON_IsObject(scaling) && scaling->child && i < COUNT_OF(keys); i++) {
        const cJSON *kept = json_get(json_get(config, "rope_parameters"), keys[i]);
        if (kept && !json_get(scaling, keys[i]) && !json_get(changes, "rope_parameters"))
            json_set(scaling, keys[i],
                     cJSON_Duplicate(json_get(changes, keys[i]) ? json_get(changes, keys[i]) : kept, true));
    }
}

/* As in transformers, the keys under text_config are changed one by one, and any other object as a whole. */
static bool apply_overrides(cJSON *root, const char *text, struct error *error)
{
    cJSON *changes = json_parse(text, strlen(text), error);
    bool ok = changes && (cJSON_IsObject(changes) || FAIL(error, "it must be a JSON object")) &&
              (!json_get(changes, "eos_token_id") ||
               FAIL(error, "give eos_token_id in --override-generation-config"));
    cJSON *nested = json_get(root, "text_config");
    if (ok && cJSON_IsObject(nested)) {
        keep_rope_parameters(nested, json_get(changes, "text_config"));
        json_merge(nested, json_get(changes, "text_config"));
        cJSON_DeleteItemFromObjectCaseSensitive(changes, "text_config");
    }
    if (ok && cJSON_IsObject(root)) {
        keep_rope_parameters(root, changes);
        json_merge(root, changes);
    }
    if (!ok)
        error_prefix(error, "--hf-overrides");
    cJSON_Delete(changes);
    return ok;
}

cJSON *model_config_parse(const char *folder, const char *overrides, struct error *error)
{
    cJSON *root = json_parse_file(folder, "config.json", error);
    if (!root || !overrides || apply_overrides(root, overrides, error))
        return root;
    cJSON_Delete(root);
    return NULL;
}

bool model_config_load(const char *folder, struct model_config *model, struct generation_config *generation,
                       struct error *error)
{
    return model_config_load_overridden(folder, NULL, model, generation, error);
}

bool model_config_load_overridden(const char *folder, const char *overrides, struct model_config *model,
                                  struct generation_config *generation, struct error *error)
{
    cJSON *root = model_config_parse(folder, overrides, error);
    if (!root)
        return false;
    bool ok = model_config_read(root, model, error) &&
              quantization_config_read(folder, root, &model->quantization, error);
    if (!ok)
        error_prefix(error, "%s/config.json%s", folder, overrides ? " with --hf-overrides" : "");
    cJSON_Delete(root);
    return ok && generation_config_load(folder, generation, error);
}

int32_t model_config_most_shards(const struct model_config *model)
{
    return stack_most_shards(&model->stack);
}

bool model_config_has_coordinates(const struct model_config *model)
{
    const struct rope_config *rope = &model->stack.ropes[0];
    return model->tower.kind && (rope->row_section > 0 || rope->column_section > 0);
}

bool model_config_choose_context(struct model_config *model, int32_t wanted, struct error *error)
{
    if (wanted > model->max_context)
        return FAIL(error,
                    "--max-model-len is %d; the model's max_position_embeddings is %d, so that is the most",
                    wanted, model->max_context);
    struct rope_config *rope = &model->stack.ropes[0];
    if (rope->type != ROPE_LONG || rope->original_context >= model->max_context)
        return true;
    rope->takes_long_factors = wanted > rope->original_context;
    if (rope->takes_long_factors) {
        log_warning("--max-model-len is above %d, so all requests get LongRoPE's long factors; transformers "
                    "gives them only to sequences longer than that",
                    rope->original_context);
    } else if (wanted == 0) {
        log_info("the context is the original %d tokens; --max-model-len raises it to at most %d",
                 rope->original_context, model->max_context);
        model->max_context = rope->original_context;
    }
    return true;
}
