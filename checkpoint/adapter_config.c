#include "checkpoint/adapter_config.h"

#define PCRE2_CODE_UNIT_WIDTH 8

#include <fnmatch.h>
#include <math.h>
#include <pcre2.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/hash.h"
#include "checkpoint/fingerprint.h"
#include "model/families/family.h"

#define MAX_ALPHA 1e9
#define MAX_VIRTUAL_TOKENS (1 << 16)
/* Module paths are short, so only a pattern that backtracks without end comes near this. */
#define MATCH_LIMIT "(*LIMIT_MATCH=100000)"

struct adapter_override {
    pcre2_code *pattern;
    double value;
};

/* Keys that are read below, that matter only in training, or whose effect the saved tensors show. Each list
 * has a space on both sides of every word. */
static const char common_keys[] = " peft_type peft_version task_type base_model_name_or_path revision "
                                  "inference_mode auto_mapping ";
static const char lora_keys[] =
    " r lora_alpha use_rslora use_dora rank_pattern alpha_pattern bias init_lora_weights target_modules "
    "exclude_modules layers_to_transform layers_pattern modules_to_save fan_in_fan_out lora_dropout "
    "megatron_core qalora_group_size eva_config runtime_config merge_weights lora_dtype lorap_lr_ratio "
    "lorap_emb_lr ";
static const char prompt_keys[] =
    " num_virtual_tokens token_dim num_transformer_submodules num_attention_heads num_layers "
    "prompt_tuning_init prompt_tuning_init_text tokenizer_name_or_path tokenizer_kwargs "
    "encoder_reparameterization_type encoder_hidden_size encoder_num_layers encoder_dropout ";

static bool is_listed(const char *words, const char *word)
{
    size_t length = strlen(word);
    for (const char *found = words; length > 0 && (found = strstr(found + 1, word));)
        if (found[-1] == ' ' && found[length] == ' ')
            return true;
    return false;
}

/* Releases of PEFT keep adding keys, and write those that are off as null, false or an empty container. */
static bool refuse_other_options(const cJSON *json, const char *known, struct error *error)
{
    for (const cJSON *item = json->child; item; item = item->next) {
        bool empty = (cJSON_IsObject(item) || cJSON_IsArray(item)) && !item->child;
        if (!cJSON_IsNull(item) && !cJSON_IsFalse(item) && !empty && !is_listed(common_keys, item->string) &&
            !is_listed(known, item->string))
            return FAIL(error, "%s is not supported; merge the adapter into its base, and serve that",
                        item->string);
    }
    return true;
}

static bool check_choices(const cJSON *json, struct error *error)
{
    const char *bias = "none";
    if (!json_read_string(json, "bias", &bias, error))
        return false;
    if (strcmp(bias, "none") != 0)
        return FAIL(error, "bias \"%s\" is not supported; merge the adapter into its base, and serve that",
                    bias);
    const char *start = json_get_string(json, "init_lora_weights");
    return !start || is_listed(" gaussian eva orthogonal ", start) ||
           FAIL(error,
                "init_lora_weights \"%s\" is not supported, because it alters the base weights; convert the "
                "adapter with save_pretrained(path_initial_model_for_weight_conversion=...)",
                start);
}

/* A key must match the end of a module's path, from its start or after a dot. */
static bool read_overrides(const cJSON *json, const char *key, double highest, adapter_overrides *overrides,
                           struct error *error)
{
    const cJSON *map = json_get(json, key);
    if (map && !cJSON_IsObject(map))
        return FAIL(error, "%s must be an object", key);
    for (const cJSON *item = map ? map->child : NULL; item; item = item->next) {
        if (!cJSON_IsNumber(item) || !(fabs(item->valuedouble) <= highest))
            return FAIL(error, "%s must give \"%s\" a number up to %g", key, item->string, highest);
        struct buffer text = {0};
        buffer_printf(&text, MATCH_LIMIT "(.*\\.)?(%s)$", item->string);
        int code;
        PCRE2_SIZE offset;
        pcre2_code *pattern =
            pcre2_compile((PCRE2_SPTR)text.data, text.length, PCRE2_ANCHORED, &code, &offset, NULL);
        buffer_free(&text);
        if (!pattern)
            return FAIL(error, "%s has \"%s\", which is not a regular expression", key, item->string);
        ARRAY_PUSH(overrides, (struct adapter_override){pattern, item->valuedouble});
    }
    return true;
}

static bool read_lora(const cJSON *json, struct adapter_config *config, struct error *error)
{
    config->rank = 8;
    config->alpha = 8;
    return refuse_other_options(json, lora_keys, error) && check_choices(json, error) &&
           json_read_int32(json, "r", 1, ADAPTER_MAX_RANK, &config->rank, error) &&
           json_read_number(json, "lora_alpha", -MAX_ALPHA, MAX_ALPHA, &config->alpha, error) &&
           json_read_bool(json, "use_rslora", &config->rank_stabilized, error) &&
           json_read_bool(json, "use_dora", &config->dora, error) &&
           read_overrides(json, "rank_pattern", ADAPTER_MAX_RANK, &config->ranks, error) &&
           read_overrides(json, "alpha_pattern", MAX_ALPHA, &config->alphas, error);
}

static bool read_prompt(const cJSON *json, struct adapter_config *config, struct error *error)
{
    config->kind = ADAPTER_PROMPT;
    return refuse_other_options(json, prompt_keys, error) &&
           json_read_int32(json, "num_virtual_tokens", 1, MAX_VIRTUAL_TOKENS, &config->virtual_tokens,
                           error) &&
           (config->virtual_tokens > 0 || FAIL(error, "num_virtual_tokens is missing"));
}

static bool read_options(const cJSON *json, struct adapter_config *config, struct error *error)
{
    const char *type = "LORA";
    if (!cJSON_IsObject(json))
        return FAIL(error, "it is no JSON object");
    if (!json_read_string(json, "peft_type", &type, error) ||
        !json_read_string(json, "task_type", &config->task_type, error) ||
        !json_read_string(json, "base_model_name_or_path", &config->base_model, error) ||
        !json_read_string(json, "revision", &config->base_revision, error))
        return false;
    if (strcmp(type, "LORA") == 0)
        return read_lora(json, config, error);
    if (is_listed(" PROMPT_TUNING P_TUNING ", type))
        return read_prompt(json, config, error);
    return FAIL(error, "peft_type %s is not supported; supported: LORA, PROMPT_TUNING, P_TUNING", type);
}

static bool read_config(const char *folder, struct adapter_config *config, struct error *error)
{
    if (!file_is_folder(folder))
        return FAIL(error, "there is no folder %s", folder);
    if (!file_exists(folder, ADAPTER_CONFIG_FILE))
        return FAIL(error, "%s has no " ADAPTER_CONFIG_FILE "; give a folder that PEFT saved", folder);
    config->json = json_parse_file(folder, ADAPTER_CONFIG_FILE, error);
    if (!config->json)
        return false;
    if (read_options(config->json, config, error))
        return true;
    error_prefix(error, "%s/" ADAPTER_CONFIG_FILE, folder);
    return false;
}

static bool is_named(const struct tensor *tensor, const char *pattern)
{
    return fnmatch(pattern, tensor->name, 0) == 0;
}

/* PEFT saves an adapted module's own weight under base_layer. */
static bool is_whole_embedding(const struct tensor *tensor)
{
    static const char *const patterns[] = {"*.embed_tokens.?(base_layer.)weight",
                                           "*.wte.?(base_layer.)weight",
                                           "*.word_embeddings.?(base_layer.)weight"};
    for (size_t i = 0; i < COUNT_OF(patterns); i++)
        if (fnmatch(patterns[i], tensor->name, FNM_EXTMATCH) == 0)
            return tensor->rank == 2 && tensor->shape[0] <= CONFIG_MAX_VOCABULARY;
    return false;
}

static bool open_tensors(const char *folder, struct adapter_config *config, struct checkpoint *tensors,
                         struct error *error)
{
    if (!file_exists(folder, ADAPTER_WEIGHTS_FILE) && file_exists(folder, "adapter_model.bin"))
        return FAIL(error,
                    "%s has only PyTorch pickle weights (adapter_model.bin), and Trireme reads safetensors; "
                    "load the adapter with PEFT and save it again",
                    folder);
    if (!safetensors_open(tensors, folder, ADAPTER_WEIGHTS_FILE, error))
        return false;
    for (size_t i = 0; i < tensors->tensors.count; i++) {
        const struct tensor *tensor = &tensors->tensors.items[i];
        if (is_named(tensor, "*.lora_A.weight") || is_named(tensor, "*.lora_embedding_A"))
            config->largest_rank = (int32_t)MIN(MAX(config->largest_rank, tensor->shape[0]), INT32_MAX);
        if (is_named(tensor, "*.score.weight") || is_named(tensor, "*.score.2.weight") ||
            is_named(tensor, "*.classifier.weight") || is_named(tensor, "*.classifier.out_proj.weight"))
            config->labels = (int32_t)MIN(tensor->shape[0], INT32_MAX);
        if (is_whole_embedding(tensor))
            config->vocabulary_size = (int32_t)tensor->shape[0];
        config->saves_modules |= is_named(tensor, "*.lm_head.weight") ||
                                 is_named(tensor, "*.embed_tokens.weight") ||
                                 is_named(tensor, "*.wte.weight");
    }
    return true;
}

static bool take_fingerprint(struct adapter_config *config, const struct checkpoint *tensors,
                             struct error *error)
{
    if (!fingerprint_contents(tensors, &config->fingerprint, error))
        return false;
    struct buffer text = {0};
    json_write_value(&text, config->json);
    config->fingerprint = hash_bytes(config->fingerprint, text.data, text.length);
    buffer_free(&text);
    return true;
}

bool adapter_config_load(const char *folder, struct adapter_config *config, struct checkpoint *tensors,
                         struct error *error)
{
    struct checkpoint opened = {0};
    *config = (struct adapter_config){0};
    bool ok = read_config(folder, config, error) && open_tensors(folder, config, &opened, error) &&
              (!tensors || take_fingerprint(config, &opened, error));
    if (ok && tensors)
        *tensors = opened;
    else
        safetensors_close(&opened);
    if (!ok)
        adapter_config_free(config);
    return ok;
}

static void free_overrides(adapter_overrides *overrides)
{
    for (size_t i = 0; i < overrides->count; i++)
        pcre2_code_free(overrides->items[i].pattern);
    free(overrides->items);
}

void adapter_config_free(struct adapter_config *config)
{
    free_overrides(&config->ranks);
    free_overrides(&config->alphas);
    cJSON_Delete(config->json);
    *config = (struct adapter_config){0};
}

bool adapter_config_read_task(const char *folder, struct adapter_task *task, struct error *error)
{
    *task = (struct adapter_task){.folder = folder};
    if (!folder)
        return true;
    struct adapter_config config;
    if (!adapter_config_load(folder, &config, NULL, error))
        return false;
    snprintf(task->type, sizeof task->type, "%s", config.task_type ? config.task_type : "");
    task->labels = config.labels;
    adapter_config_free(&config);
    return true;
}

bool adapter_config_check_rank(const struct adapter_config *config, int32_t max_rank, struct error *error)
{
    return config->largest_rank <= max_rank ||
           FAIL(error, "the adapter has rank %d; the limit is %d; raise --max-lora-rank",
                config->largest_rank, max_rank);
}

static double overridden(const adapter_overrides *overrides, const char *module, double value)
{
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    CHECK(match);
    for (size_t i = 0; i < overrides->count; i++) {
        if (pcre2_match(overrides->items[i].pattern, (PCRE2_SPTR)module, strlen(module), 0, 0, match, NULL) >=
            0) {
            value = overrides->items[i].value;
            break;
        }
    }
    pcre2_match_data_free(match);
    return value;
}

struct adapter_scaling adapter_config_scaling(const struct adapter_config *config, const char *module)
{
    double rank = overridden(&config->ranks, module, config->rank);
    double alpha = overridden(&config->alphas, module, config->alpha);
    return (struct adapter_scaling){(int32_t)rank, alpha / (config->rank_stabilized ? sqrt(rank) : rank)};
}

bool adapter_config_names_target(const struct adapter_config *config, const char *module)
{
    const cJSON *targets = json_get(config->json, "target_modules");
    if (!cJSON_IsArray(targets) || json_get(config->json, "exclude_modules") ||
        json_get(config->json, "layers_to_transform"))
        return false;
    for (const cJSON *target = targets->child; target; target = target->next)
        for (const char *dot = module; cJSON_IsString(target) && dot; dot = strchr(dot + 1, '.'))
            if (strcmp(dot + (*dot == '.'), target->valuestring) == 0)
                return true;
    return false;
}
