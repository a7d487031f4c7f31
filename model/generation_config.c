#include "model/generation_config.h"

#include <float.h>
#include <string.h>

#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"

static const struct generation_config no_defaults = {.temperature = 1, .top_p = 1};

bool generation_config_is_end_token(const struct generation_config *generation, int32_t token)
{
    for (int32_t i = 0; i < generation->end_token_count; i++)
        if (generation->end_tokens[i] == token)
            return true;
    return false;
}

bool generation_config_add_end_token(struct generation_config *generation, int32_t token)
{
    if (generation_config_is_end_token(generation, token))
        return true;
    if (generation->end_token_count == GENERATION_MAX_END_TOKENS)
        return false;
    generation->end_tokens[generation->end_token_count++] = token;
    return true;
}

static bool read_end_tokens(const cJSON *root, struct generation_config *generation, struct error *error)
{
    const cJSON *value = json_get(root, "eos_token_id");
    bool list = cJSON_IsArray(value);
    for (const cJSON *item = list ? value->child : value; item; item = list ? item->next : NULL) {
        int64_t token;
        if (!json_to_integer(item, &token) || token > INT32_MAX)
            return FAIL(error, "eos_token_id must be a token id or a list of them");
        if (token >= 0 && !generation_config_add_end_token(generation, (int32_t)token))
            return FAIL(error, "eos_token_id has more than %d tokens", GENERATION_MAX_END_TOKENS);
    }
    return true;
}

/* A checkpoint with a vision tower may name them in either place. */
static bool read_model_end_tokens(const cJSON *root, struct generation_config *generation,
                                  struct error *error)
{
    return read_end_tokens(root, generation, error) &&
           read_end_tokens(json_get(root, "text_config"), generation, error);
}

/* The keys that `read_all` takes. */
static const char *const known_keys[] = {"eos_token_id", "temperature",    "top_p",
                                         "top_k",        "min_p",          "repetition_penalty",
                                         "do_sample",    "max_new_tokens", GENERATION_RULE_KEYS};

static bool read_defaults(const cJSON *root, struct generation_config *generation, struct error *error)
{
    return read_end_tokens(root, generation, error) &&
           json_read_number(root, "temperature", 0, FLT_MAX, &generation->temperature, error) &&
           json_read_number(root, "top_p", 0, 1, &generation->top_p, error) &&
           json_read_int32(root, "top_k", -1, INT32_MAX, &generation->top_k, error) &&
           json_read_number(root, "min_p", 0, 1, &generation->min_p, error) &&
           json_read_number(root, "repetition_penalty", 0.001, 1000, &generation->repetition_penalty,
                            error) &&
           json_read_int32(root, "max_new_tokens", 1, INT32_MAX, &generation->max_new_tokens, error) &&
           json_read_bool(root, "do_sample", &generation->samples, error);
}

static bool read_all(const cJSON *root, struct generation_config *generation, struct error *error)
{
    return read_defaults(root, generation, error) && generation_rules_read(&generation->rules, root, error);
}

/* Before there was a generation_config.json, its keys were saved in config.json. Those at the top win over
 * those of the text model. */
static bool read_all_in_model(const cJSON *root, struct generation_config *generation, struct error *error)
{
    cJSON *keys = cJSON_CreateObject();
    if (cJSON_IsObject(json_get(root, "text_config")))
        json_merge(keys, json_get(root, "text_config"));
    for (const cJSON *item = cJSON_IsObject(root) ? root->child : NULL; item; item = item->next)
        if (!cJSON_IsNull(item))
            json_set(keys, item->string, cJSON_Duplicate(item, true));
    bool ok = read_all(keys, generation, error);
    cJSON_Delete(keys);
    return ok;
}

static bool read_file(const char *folder, const char *name,
                      bool (*read)(const cJSON *, struct generation_config *, struct error *),
                      struct generation_config *generation, struct error *error)
{
    cJSON *root = json_parse_file(folder, name, error);
    if (!root)
        return false;
    bool ok = read(root, generation, error);
    if (!ok)
        error_prefix(error, "%s/%s", folder, name);
    cJSON_Delete(root);
    return ok;
}

bool generation_config_load(const char *folder, struct generation_config *generation, struct error *error)
{
    *generation = no_defaults;
    bool has_file = file_exists(folder, "generation_config.json");
    if (!read_file(folder, "config.json", read_model_end_tokens, generation, error) ||
        (has_file && !read_file(folder, "generation_config.json", read_end_tokens, generation, error)))
        return false;
    struct error refusal;
    if (!read_file(folder, has_file ? "generation_config.json" : "config.json",
                   has_file ? read_all : read_all_in_model, generation, &refusal))
        generation->refusal = refusal;
    return true;
}

bool generation_config_choose(struct generation_config *generation, const char *source, struct error *error)
{
    if (!source || strcmp(source, "auto") == 0)
        return !generation->refusal.message[0] ||
               FAIL(error,
                    "%s; remove that key, or start with --generation-config vllm to use none of the model's "
                    "defaults",
                    generation->refusal.message);
    struct generation_config plain = no_defaults;
    for (int32_t i = 0; i < generation->end_token_count; i++)
        generation_config_add_end_token(&plain, generation->end_tokens[i]);
    *generation = plain;
    if (strcmp(source, "vllm") == 0 ||
        read_file(source, "generation_config.json", read_all, generation, error))
        return true;
    error_prefix(error, "--generation-config");
    return false;
}

static bool check_key(const char *key, struct error *error)
{
    struct buffer known = {0};
    bool found = false;
    for (size_t i = 0; i < COUNT_OF(known_keys); i++) {
        found |= strcmp(key, known_keys[i]) == 0;
        buffer_printf(&known, "%s%s", i ? ", " : "", known_keys[i]);
    }
    if (!found)
        error_format(error, "%s is not supported; supported: %s", key, known.data);
    buffer_free(&known);
    return found;
}

bool generation_config_override(struct generation_config *generation, const char *text, struct error *error)
{
    cJSON *root = json_parse(text, strlen(text), error);
    bool ok = root && (cJSON_IsObject(root) ||
                       FAIL(error, "it must be a JSON object, such as {\"temperature\": 0.5}"));
    for (const cJSON *item = ok ? root->child : NULL; ok && item; item = item->next)
        ok = check_key(item->string, error);
    ok = ok && read_all(root, generation, error);
    if (!ok)
        error_prefix(error, "--override-generation-config");
    cJSON_Delete(root);
    return ok;
}
