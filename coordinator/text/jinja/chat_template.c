/* Finds a model's templates and special tokens, and prepares a conversation as apply_chat_template does. */
#include "coordinator/text/jinja/chat_template.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"
#include "coordinator/text/jinja/built_in_templates.h"
#include "coordinator/text/jinja/jinja.h"
#include "coordinator/text/jinja/kimi_tools.h"
#include "coordinator/text/tokenizer/tokenizer.h"

#define DECLARED_TOOLS "tools_ts_str"

struct chat_template {
    struct jinja_template *plain;    /* NULL if the model has only `tool_use` */
    struct jinja_template *tool_use; /* NULL unless the model has one of that name */
    cJSON *defaults;                 /* the variables that a request need not give */
    bool is_kimi;                    /* the tools go through kimi_tools.h */
};

/* Where a template may be stored. */
struct sources {
    const char *folder;
    cJSON *tokenizer_config; /* each is NULL if its file is absent */
    cJSON *processor_config;
};

static bool parse_if_present(const char *folder, const char *name, cJSON **json, struct error *error)
{
    return !file_exists(folder, name) || (*json = json_parse_file(folder, name, error)) != NULL;
}

static bool compile(const struct buffer *text, const char *origin, struct jinja_template **out,
                    struct error *error)
{
    *out = jinja_compile(buffer_text(text), text->length, error);
    if (!*out)
        error_prefix(error, "the chat template in %s", origin);
    return *out != NULL;
}

static bool compile_file(const char *path, struct jinja_template **out, struct error *error)
{
    struct buffer text = {0};
    bool ok = file_read_text(path, &text, error) && compile(&text, path, out, error);
    buffer_free(&text);
    return ok;
}

/* `stored` is one template, a list of {name, template}, or an object of them by name. */
static const char *find_in_json(const cJSON *stored, const char *name)
{
    if (stored && cJSON_IsString(stored))
        return strcmp(name, "default") == 0 ? stored->valuestring : NULL;
    const char *found = json_get_string(stored, name);
    for (const cJSON *entry = stored && cJSON_IsArray(stored) ? stored->child : NULL; entry;
         entry = entry->next) {
        const char *entry_name = json_get_string(entry, "name");
        if (entry_name && strcmp(entry_name, name) == 0)
            found = json_get_string(entry, "template");
    }
    return found;
}

/* Leaves `*out` NULL if the model has no template of that name. */
static bool compile_named(const struct sources *sources, const char *name, struct jinja_template **out,
                          struct error *error)
{
    struct buffer path = {0};
    if (strcmp(name, "default") == 0 && file_exists(sources->folder, "chat_template.jinja"))
        buffer_printf(&path, "%s/chat_template.jinja", sources->folder);
    else
        buffer_printf(&path, "%s/additional_chat_templates/%s.jinja", sources->folder, name);

    /* Template files replace all that the JSON files hold. */
    const cJSON *in_tokenizer = json_get(sources->tokenizer_config, "chat_template");
    const cJSON *in_processor = json_get(sources->processor_config, "chat_template");
    /* In a model with an image processor, the tokenizer's template may be left over from the text model, so
     * the processor's is preferred. */
    if (in_processor && file_exists(sources->folder, "preprocessor_config.json"))
        in_tokenizer = NULL;
    const cJSON *stored = in_tokenizer ? in_tokenizer : in_processor;
    const char *packed =
        file_exists(sources->folder, "chat_template.jinja") ? NULL : find_in_json(stored, name);

    bool ok = true;
    if (access(path.data, F_OK) == 0) {
        ok = compile_file(path.data, out, error);
    } else if (packed) {
        struct buffer text = {0};
        json_unpack_text(&text, packed);
        ok = compile(&text, in_tokenizer ? "tokenizer_config.json" : "chat_template.json", out, error);
        buffer_free(&text);
    }
    buffer_free(&path);
    return ok;
}

/* Leaves `*out` NULL if there is none for this model type. */
static bool compile_built_in(const char *model_type, struct jinja_template **out, struct error *error)
{
    struct buffer text = {0};
    bool ok = !built_in_template(model_type, &text) || compile(&text, "the program", out, error);
    buffer_free(&text);
    return ok;
}

static bool compile_override(const struct sources *sources, const char *override, struct jinja_template **out,
                             struct error *error)
{
    if (access(override, F_OK) == 0)
        return compile_file(override, out, error);
    if (strpbrk(override, "{}\n")) {
        struct buffer text = {0};
        buffer_append_string(&text, override);
        bool ok = compile(&text, "--chat-template", out, error);
        buffer_free(&text);
        return ok;
    }
    if (!compile_named(sources, override, out, error) || (!*out && !compile_built_in(override, out, error)))
        return false;
    return *out || FAIL(error,
                        "--chat-template is '%s', which is not a file, a template or the name of one of the "
                        "model's templates; check the path",
                        override);
}

/* Takes ownership of `value`. */
static void set_member(cJSON *object, const char *key, cJSON *value)
{
    cJSON_DeleteItemFromObjectCaseSensitive(object, key);
    CHECK(cJSON_AddItemToObject(object, key, value));
}

/* A token is a string or {"content": string}. Unless `any_name`, only members named *_token count. */
static void add_tokens(cJSON *defaults, const cJSON *object, bool any_name)
{
    for (const cJSON *member = object && cJSON_IsObject(object) ? object->child : NULL; member;
         member = member->next) {
        const char *suffix = strrchr(member->string, '_');
        const char *token = cJSON_IsString(member) ? member->valuestring : json_get_string(member, "content");
        if (token && (any_name || (suffix && strcmp(suffix, "_token") == 0)))
            set_member(defaults, member->string, cJSON_CreateString(token));
    }
}

static void add_special_tokens(cJSON *defaults, const cJSON *config)
{
    add_tokens(defaults, config, false);
    add_tokens(defaults, json_get(config, "extra_special_tokens"), true);
    add_tokens(defaults, json_get(config, "model_specific_special_tokens"), true);
}

static bool read_defaults(const struct sources *sources, cJSON *defaults, struct error *error)
{
    cJSON *token_map = NULL;
    if (!parse_if_present(sources->folder, "special_tokens_map.json", &token_map, error))
        return false;
    /* transformers lets special_tokens_map.json win only beside a config of the old kind, which lists no
     * added tokens. */
    bool old_config = !json_get(sources->tokenizer_config, "added_tokens_decoder");
    add_special_tokens(defaults, sources->tokenizer_config);
    if (old_config)
        add_special_tokens(defaults, token_map);
    cJSON_Delete(token_map);
    set_member(defaults, "tools", cJSON_CreateNull());
    set_member(defaults, "documents", cJSON_CreateNull());
    set_member(defaults, "add_generation_prompt", cJSON_CreateFalse());
    return true;
}

bool chat_template_load(const char *folder, const char *override, struct chat_template **out,
                        struct error *error)
{
    struct chat_template *template = memory_new(1, sizeof *template);
    template->defaults = cJSON_CreateObject();
    template->is_kimi = tokenizer_has_kimi_class(folder);
    struct sources sources = {.folder = folder};
    bool ok = parse_if_present(folder, "tokenizer_config.json", &sources.tokenizer_config, error) &&
              parse_if_present(folder, "chat_template.json", &sources.processor_config, error) &&
              read_defaults(&sources, template->defaults, error);
    if (ok && override)
        ok = compile_override(&sources, override, &template->plain, error);
    else if (ok)
        ok = compile_named(&sources, "default", &template->plain, error) &&
             compile_named(&sources, "tool_use", &template->tool_use, error);
    cJSON_Delete(sources.tokenizer_config);
    cJSON_Delete(sources.processor_config);

    *out = ok && (template->plain || template->tool_use) ? template : NULL;
    if (!*out)
        chat_template_free(template);
    return ok;
}

bool chat_template_fall_back(const char *model_folder, struct chat_template **template, struct error *error)
{
    cJSON *config = NULL;
    if (*template)
        return true;
    if (!parse_if_present(model_folder, "config.json", &config, error))
        return false;
    const char *model_type = json_get_string(config, "model_type");
    struct buffer text = {0};
    bool ok = !model_type || !built_in_template(model_type, &text) ||
              chat_template_load(model_folder, buffer_text(&text), template, error);
    buffer_free(&text);
    cJSON_Delete(config);
    return ok;
}

bool chat_template_add_defaults(struct chat_template *template, const char *text, struct error *error)
{
    cJSON *root = json_parse(text, strlen(text), error);
    bool ok = root && (cJSON_IsObject(root) ||
                       FAIL(error, "it must be a JSON object, such as {\"enable_thinking\": false}"));
    for (const cJSON *member = ok && template ? root->child : NULL; member; member = member->next)
        set_member(template->defaults, member->string, cJSON_Duplicate(member, true));
    if (!ok)
        error_prefix(error, "--default-chat-template-kwargs");
    cJSON_Delete(root);
    return ok;
}

const char *chat_template_source(const struct chat_template *template)
{
    return jinja_source(template->plain ? template->plain : template->tool_use);
}

bool chat_template_mentions(const struct chat_template *template, const char *word)
{
    return (template->plain && strstr(jinja_source(template->plain), word)) ||
           (template->tool_use && strstr(jinja_source(template->tool_use), word));
}

void chat_template_free(struct chat_template *template)
{
    if (!template)
        return;
    jinja_free(template->plain);
    jinja_free(template->tool_use);
    cJSON_Delete(template->defaults);
    free(template);
}

/* Adds a reference to `value`, which cJSON never changes. The key may be present already: the renderer then
 * uses the position of the first member and the value of the last. */
static void refer(cJSON *object, const char *key, const cJSON *value)
{
    CHECK(cJSON_AddItemReferenceToObject(object, key, (cJSON *)value));
}

/* Drops null members, and offers the reasoning under both names that templates read it by. */
static cJSON *prepare_message(const cJSON *message)
{
    static const char *const reasoning_keys[] = {"reasoning_content", "thinking", "reasoning"};
    const cJSON *reasoning = NULL;
    for (size_t i = 0; !reasoning && i < COUNT_OF(reasoning_keys); i++)
        reasoning = json_get(message, reasoning_keys[i]);

    cJSON *prepared = cJSON_CreateObject();
    if (reasoning)
        refer(prepared, "thinking", reasoning);
    for (const cJSON *member = message->child; member; member = member->next)
        if (!cJSON_IsNull(member))
            refer(prepared, member->string, member);
    if (reasoning)
        refer(prepared, "reasoning_content", reasoning);
    return prepared;
}

static bool prepare_messages(const cJSON *messages, cJSON *variables, struct error *error)
{
    if (!cJSON_IsArray(messages))
        return FAIL(error, "messages must be a list of objects");
    cJSON *prepared = cJSON_AddArrayToObject(variables, "messages");
    size_t index = 0;
    for (const cJSON *message = messages->child; message; message = message->next, index++) {
        if (!cJSON_IsObject(message))
            return FAIL(error, "messages[%zu] must be an object", index);
        CHECK(cJSON_AddItemToArray(prepared, prepare_message(message)));
    }
    return true;
}

/* Adds members that overrule the request's own. */
static void prepare_kimi_tools(const struct jinja_template *chosen, cJSON *variables)
{
    const cJSON *tools = json_get(variables, "tools");
    if (!tools)
        return;
    cJSON *sorted = kimi_tools_sort(tools);
    CHECK(cJSON_AddItemToObject(variables, "tools", sorted));
    cJSON *declared = strstr(jinja_source(chosen), DECLARED_TOOLS) ? kimi_tools_declare(sorted) : NULL;
    if (declared)
        CHECK(cJSON_AddItemToObject(variables, DECLARED_TOOLS, declared));
}

bool chat_template_render(const struct chat_template *template, const cJSON *variables, struct buffer *out,
                          struct error *error)
{
    const struct jinja_template *chosen =
        template->tool_use && json_get(variables, "tools") ? template->tool_use : template->plain;
    if (!chosen)
        return FAIL(error,
                    "the model has a chat template only for tool use; send tools, or choose a template with "
                    "--chat-template");

    cJSON *merged = cJSON_CreateObject();
    for (const cJSON *member = template->defaults->child; member; member = member->next)
        refer(merged, member->string, member);
    for (const cJSON *member = variables->child; member; member = member->next)
        if (strcmp(member->string, "messages") != 0)
            refer(merged, member->string, member);
    if (template->is_kimi)
        prepare_kimi_tools(chosen, merged);
    bool ok = prepare_messages(json_get(variables, "messages"), merged, error);
    if (ok && !(ok = jinja_render(chosen, merged, JINJA_DEFAULT_LIMITS, out, error)))
        error_prefix(error, "chat template");
    cJSON_Delete(merged);
    return ok;
}
