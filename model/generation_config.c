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
static void lift_text_keys(cJSON *root)
{
    const cJSON *text = json_get(root, "text_config");
    for (const cJSON *item = cJSON_IsObject(text) ? text->child : NULL; item; item = item->next)
        if (!json_get(root, item->string))
            json_set(root, item->string, cJSON_Duplicate(item, true));
}

/* An override's end tokens only add to the others. Its null changes nothing, except that it turns off a rule
 * that is not supported. */
static void drop_overridden(cJSON *root, const cJSON *overrides)
{
    for (const cJSON *item = overrides ? overrides->child : NULL; item; item = item->next)
        if (json_get(root, item->string) && strcmp(item->string, "eos_token_id") != 0 &&
            (!cJSON_IsNull(item) || generation_rules_is_unsupported(item->string)))
            json_set(root, item->string, cJSON_CreateNull());
}

/* Reads a file, less the keys that `overrides`, which may be NULL, replaces. */
static bool read_file(const char *folder, const char *name, const cJSON *overrides,
                      bool (*read)(const cJSON *, struct generation_config *, struct error *),
                      struct generation_config *generation, struct error *error)
{
    cJSON *root = json_parse_file(folder, name, error);
    if (!root)
        return false;
    if (strcmp(name, "config.json") == 0)
        lift_text_keys(root);
    drop_overridden(root, overrides);
    bool ok = read(root, generation, error);
    if (!ok)
        error_prefix(error, "%s/%s", folder, name);
    cJSON_Delete(root);
    return ok;
}

static const char *own_file(const char *folder)
{
    return file_exists(folder, "generation_config.json") ? "generation_config.json" : "config.json";
}

bool generation_config_load(const char *folder, struct generation_config *generation, struct error *error)
{
    *generation = no_defaults;
    if (!read_file(folder, "config.json", NULL, read_model_end_tokens, generation, error) ||
        (file_exists(folder, "generation_config.json") &&
         !read_file(folder, "generation_config.json", NULL, read_end_tokens, generation, error)))
        return false;
    struct error refusal;
    if (!read_file(folder, own_file(folder), NULL, read_all, generation, &refusal))
        generation->refusal = refusal;
    return true;
}

static bool check_key(const char *key, struct error *error)
{
    struct buffer known = {0};
    bool found = generation_rules_is_unsupported(key);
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

static bool read_source(struct generation_config *generation, struct generation_choice choice,
                        const cJSON *overrides, struct error *error)
{
    bool is_own = !choice.source || strcmp(choice.source, "auto") == 0;
    if (is_own && !generation->refusal.message[0])
        return true;
    struct generation_config plain = no_defaults;
    for (int32_t i = 0; i < generation->end_token_count; i++)
        generation_config_add_end_token(&plain, generation->end_tokens[i]);
    *generation = plain;
    struct error refusal;
    if (is_own)
        return read_file(choice.folder, own_file(choice.folder), overrides, read_all, generation, &refusal) ||
               FAIL(error,
                    "%s; remove that key, replace it with --override-generation-config, or start with "
                    "--generation-config vllm to use none of the model's defaults",
                    refusal.message);
    return strcmp(choice.source, "vllm") == 0 ||
           read_file(choice.source, "generation_config.json", overrides, read_all, generation, &refusal) ||
           FAIL(error, "--generation-config: %s", refusal.message);
}

bool generation_config_choose(struct generation_config *generation, struct generation_choice choice,
                              struct error *error)
{
    /* A fault in the flag is reported before any in the files. */
    const char *text = choice.override ? choice.override : "{}";
    struct generation_config scratch = no_defaults;
    if (!generation_config_override(&scratch, text, error))
        return false;
    cJSON *overrides = json_parse(text, strlen(text), error);
    bool ok = read_source(generation, choice, overrides, error) &&
              generation_config_override(generation, text, error);
    cJSON_Delete(overrides);
    return ok;
}
