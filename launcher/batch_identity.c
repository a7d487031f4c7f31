#include "launcher/batch_identity.h"

#include <glob.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/numbers.h"
#include "hub/base.h"
#include "launcher/batch_adapters.h"

struct batch_identity {
    const struct options *options;
    uint64_t weights;
    int32_t context;
    /* Sums of hashes, indexed by which replies they affect: see `enum option_changes`. */
    uint64_t files[CHANGES_COUNT];
    uint64_t flags[CHANGES_COUNT];
    struct buffer given_flags; /* their names */
    struct batch_adapters adapters;
};

/* The files besides the weights that decide what a model answers. */
static const struct {
    const char *pattern;
    bool goes_with_tokenizer;
    enum option_changes changes;
} model_files[] = {
    {"config.json", false, CHANGES_ALL_REPLIES},
    {"generation_config.json", false, CHANGES_ALL_REPLIES},
    {"*quant*_config.json", false, CHANGES_ALL_REPLIES},
    {"modules.json", false, CHANGES_ALL_REPLIES},
    {"sentence_*_config.json", false, CHANGES_ALL_REPLIES},
    {"config_sentence_transformers.json", false, CHANGES_ALL_REPLIES},
    {"[0-9]*_*/config.json", false, CHANGES_ALL_REPLIES},
    {"args.json", false, CHANGES_ALL_REPLIES},
    {"*processor_config.json", false, CHANGES_TEMPLATED_REPLIES},
    {"tokenizer.json", true, CHANGES_ALL_REPLIES},
    {"tokenizer_config.json", true, CHANGES_ALL_REPLIES},
    {"special_tokens_map.json", true, CHANGES_ALL_REPLIES},
    {"chat_template.*", true, CHANGES_TEMPLATED_REPLIES},
    {"additional_chat_templates/*.jinja", true, CHANGES_TEMPLATED_REPLIES},
};

/* These files are not read when there is a tokenizer.json, and another program may add them to the hub's
 * cache at any time. So they are then left out of the hash. */
static const char *const older_tokenizer_files[] = {"added_tokens.json", "vocab.*", "merges.txt",
                                                    "tiktoken.model"};

struct batch_id_text batch_id_spell(const struct batch_id *id)
{
    struct batch_id_text out;
    snprintf(out.text, sizeof out.text,
             BATCH_ID_PREFIX "%016" PRIx64 "_%016" PRIx64 "%08" PRIx32 "%08" PRIx32 "%08" PRIx32 "%08" PRIx32,
             id->request, id->weights, id->files, id->flags, id->adapter, id->context);
    return out;
}

/* Moves `*text` past the digits. There must be enough of them. */
static uint64_t take_hex(const char **text, size_t digits)
{
    char field[17] = "";
    memcpy(field, *text, digits);
    *text += digits;
    return strtoull(field, NULL, 16);
}

bool batch_id_parse(const char *text, struct batch_id *id)
{
    static const char digits[] = "0123456789abcdef";
    if (strncmp(text, BATCH_ID_PREFIX, strlen(BATCH_ID_PREFIX)) != 0)
        return false;
    text += strlen(BATCH_ID_PREFIX);
    if (strspn(text, digits) != 16)
        return false;
    *id = (struct batch_id){.request = take_hex(&text, 16)};
    id->is_bare = *text == '"';
    if (*text++ != '_' || strspn(text, digits) != 16 + 4 * 8)
        return id->is_bare;
    id->weights = take_hex(&text, 16);
    id->files = (uint32_t)take_hex(&text, 8);
    id->flags = (uint32_t)take_hex(&text, 8);
    id->adapter = (uint32_t)take_hex(&text, 8);
    id->context = (uint32_t)take_hex(&text, 8);
    return *text == '"';
}

static uint64_t hash_text(uint64_t hash, const char *text)
{
    return batch_hash(hash, text, strlen(text));
}

/* Each file counts with its name, so the sum does not depend on their order. */
static uint64_t hash_matching_files(const char *folder, const char *pattern)
{
    struct buffer path = {0};
    for (const char *at = folder; *at; at++)
        buffer_printf(&path, strchr("*?[\\", *at) ? "\\%c" : "%c", *at);
    buffer_printf(&path, "/%s", pattern);
    glob_t found = {0};
    glob(path.data, 0, NULL, &found);
    uint64_t sum = 0;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        const char *name = found.gl_pathv[i] + strlen(folder);
        name += strspn(name, "/");
        sum += hash_text(file_hash(folder, name), name);
    }
    globfree(&found);
    buffer_free(&path);
    return sum;
}

static void hash_model_files(struct batch_identity *identity, const char *folder, bool of_tokenizer)
{
    for (size_t i = 0; folder && i < COUNT_OF(model_files); i++)
        if (model_files[i].goes_with_tokenizer == of_tokenizer)
            identity->files[model_files[i].changes] += hash_matching_files(folder, model_files[i].pattern);
    bool is_older = folder && of_tokenizer && !file_exists(folder, "tokenizer.json");
    for (size_t i = 0; is_older && i < COUNT_OF(older_tokenizer_files); i++)
        identity->files[CHANGES_ALL_REPLIES] += hash_matching_files(folder, older_tokenizer_files[i]);
}

/* Spaces and the order of keys change nothing. */
static uint64_t hash_json(const cJSON *value)
{
    uint64_t hash = (uint64_t)cJSON_IsObject(value);
    for (const cJSON *item = value->child; item; item = item->next)
        hash = cJSON_IsObject(value) ? hash + hash_text(hash_json(item), item->string)
                                     : random_at(hash, hash_json(item));
    if (value->child)
        return hash;
    struct buffer text = {0};
    json_write_value(&text, value);
    hash = hash_text(0, text.data);
    buffer_free(&text);
    return hash;
}

/* A flag that names a file counts by what the file holds. */
static uint64_t hash_argument(const struct option *option, const char *text)
{
    if (strstr(option->value_name, "FOLDER") && file_is_folder(text))
        return hash_text(file_hash(text, "generation_config.json"), "folder");
    if (strstr(option->value_name, "TEMPLATE") && access(text, F_OK) == 0)
        return file_hash(*text == '/' ? "" : ".", text);
    struct error ignored;
    cJSON *json = option_takes_json(option) ? json_parse(text, strlen(text), &ignored) : NULL;
    uint64_t hash = json ? hash_json(json) : hash_text(0, text);
    cJSON_Delete(json);
    return hash;
}

/* A choice counts by its word, since a later version may have more of them. */
static uint64_t hash_choice(const struct option *option, int32_t index)
{
    const char *word = option->value_name;
    for (; index > 0; index--)
        word += strcspn(word, "|") + 1;
    return batch_hash(0, word, strcspn(word, "|="));
}

/* A flag at its default counts for nothing, so flags that a later version adds leave the sums as they are. */
static void hash_flags(struct batch_identity *identity)
{
    struct option_table table = options_for(COMMAND_SERVE);
    for (const struct option *option = table.options; option < table.options + table.count; option++) {
        if (option->changes == CHANGES_NO_REPLY)
            continue;
        const void *field = (const char *)identity->options + option->field;
        uint64_t hash = 0;
        if (option->type == OPTION_SWITCH) {
            hash = *(const bool *)field;
        } else if (option->type == OPTION_CHOICE) {
            int32_t index = *(const int32_t *)field;
            hash = index ? hash_choice(option, index) : 0;
        } else {
            CHECK(option->type == OPTION_TEXT);
            const char *text = *(const char *const *)field;
            bool is_default = !text || (option->fallback && strcmp(text, option->fallback) == 0);
            hash = is_default ? 0 : hash_argument(option, text);
        }
        if (hash) {
            identity->flags[option->changes] += hash_text(hash, option->name);
            buffer_printf(&identity->given_flags, " --%s", option->name);
        }
    }
}

/* Past the original context, --max-model-len gives LongRoPE other factors, and so changes every reply. */
static void hash_long_factors(struct batch_identity *identity, const char *folder, const char *adapter)
{
    const struct coordinator_options *options = &identity->options->coordinator;
    if (!options->engine.max_context)
        return;
    struct task_options task = options->task;
    struct task_settings settings = {0};
    struct model_config *model = memory_new(1, sizeof *model);
    struct generation_config generation;
    struct error ignored; /* the server has read the same */
    if (adapter_config_read_task(adapter, &task.adapter, &ignored) &&
        task_settings_load(&settings, folder, &task, model, &generation, &ignored) &&
        model->stack.ropes[0].type == ROPE_LONG &&
        options->engine.max_context > model->stack.ropes[0].original_context) {
        identity->flags[CHANGES_ALL_REPLIES] += hash_text(0, "long factors");
        buffer_append_string(&identity->given_flags, " --max-model-len");
    }
    task_settings_free(&settings);
    free(model);
}

struct batch_identity *batch_identity_create(const struct options *options, uint64_t weights, int32_t context,
                                             struct error *error)
{
    const struct coordinator_options *server = &options->coordinator;
    struct hub_base base;
    char *folder = hub_resolve_base(server->model, server->revision, HUB_CONFIG, &base, error);
    char *tokenizer =
        folder && server->tokenizer ? hub_resolve(server->tokenizer, NULL, HUB_TOKENIZER, error) : NULL;
    struct batch_identity *identity = NULL;
    if (folder && (tokenizer || !server->tokenizer)) {
        identity = memory_new(1, sizeof *identity);
        *identity = (struct batch_identity){.options = options, .weights = weights, .context = context};
        hash_model_files(identity, folder, false);
        hash_model_files(identity, tokenizer ? tokenizer : folder, true);
        hash_model_files(identity, tokenizer ? NULL : base.adapter_folder, true);
        hash_flags(identity);
        hash_long_factors(identity, folder, base.adapter_folder);
        batch_adapters_init(&identity->adapters, server, base.adapter_folder);
    }
    hub_base_free(&base);
    free(tokenizer);
    free(folder);
    return identity;
}

void batch_identity_destroy(struct batch_identity *identity)
{
    batch_adapters_free(&identity->adapters);
    buffer_free(&identity->given_flags);
    free(identity);
}

static uint32_t sum_for(const struct batch_request *request, const uint64_t sums[CHANGES_COUNT])
{
    bool is_templated = request->route && strcmp(request->route, "/v1/completions") != 0;
    return (uint32_t)(sums[CHANGES_ALL_REPLIES] + (is_templated ? sums[CHANGES_TEMPLATED_REPLIES] : 0) +
                      (request->has_tools ? sums[CHANGES_TOOL_REPLIES] : 0));
}

bool batch_identity_of(struct batch_identity *identity, const struct batch_request *request,
                       struct batch_id *id, struct error *error)
{
    *id = (struct batch_id){.request = request->hash,
                            .weights = identity->weights,
                            .files = sum_for(request, identity->files),
                            .flags = sum_for(request, identity->flags),
                            .context = (uint32_t)identity->context};
    return batch_adapters_hash(&identity->adapters, request, &id->adapter, error);
}

bool batch_identity_compare(const struct batch_identity *identity, const struct batch_id *earlier,
                            const struct batch_id *present, struct error *error)
{
    if (earlier->weights != present->weights)
        return FAIL(error, "other weights than %s has now", identity->options->coordinator.model);
    if (earlier->files != present->files)
        return FAIL(error, "another config, tokenizer or chat template");
    if (earlier->flags != present->flags)
        return FAIL(error, "other flags that change answers; of those, this run has%s",
                    identity->given_flags.length ? identity->given_flags.data
                                                 : " none, such as --quantization or --dtype");
    return earlier->adapter == present->adapter || FAIL(error, "other weights of the adapter that it names");
}
