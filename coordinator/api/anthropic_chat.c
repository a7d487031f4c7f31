/* The conversation of a Messages request. A tool's result is a block of a user's message there, and a message
 * of its own here. */
#include "coordinator/api/anthropic.h"
#include "coordinator/api/fields.h"

/* `role` is that of the block's message, or "tool" within a result. */
typedef bool block_reader(struct conversation *conversation, const char *role, const cJSON *block,
                          struct error *error);

static bool read_content(struct conversation *conversation, const char *role, const cJSON *content,
                         struct error *error);

static bool add_text(struct conversation *conversation, const char *role, const cJSON *object,
                     const char *key, struct error *error)
{
    if (!json_get_string(object, key))
        return FAIL(error, "the block needs a string in %s", key);
    conversation_resume(conversation, role);
    conversation_add_text(conversation, json_get_string(object, key));
    return true;
}

static bool read_text(struct conversation *conversation, const char *role, const cJSON *block,
                      struct error *error)
{
    return add_text(conversation, role, block, "text", error);
}

/* A tool that a search has found. The prompt has all tools from the start, so the name is enough. */
static bool read_tool_reference(struct conversation *conversation, const char *role, const cJSON *block,
                                struct error *error)
{
    return add_text(conversation, role, block, "tool_name", error);
}

static bool read_image(struct conversation *conversation, const char *role, const cJSON *block,
                       struct error *error)
{
    const cJSON *source = json_get(block, "source");
    const cJSON *data = json_get(source, json_get(source, "url") ? "url" : "data");
    conversation_resume(conversation, role);
    return (data || FAIL(error, "an image needs a source with base64 in data; this server keeps no files")) &&
           conversation_add_image(conversation, data, error);
}

static bool read_document(struct conversation *conversation, const char *role, const cJSON *block,
                          struct error *error)
{
    const cJSON *source = json_get(block, "source");
    if (field_is_word(json_get(source, "type"), "text"))
        return add_text(conversation, role, source, "data", error);
    return field_is_word(json_get(source, "type"), "content")
               ? read_content(conversation, role, json_get(source, "content"), error)
               : FAIL(error,
                      "only documents whose source is text or content are supported; send a PDF's text");
}

static bool read_thinking(struct conversation *conversation, const char *role, const cJSON *block,
                          struct error *error)
{
    const char *text = json_get_string(block, "thinking");
    if (!text || strcmp(role, "assistant") != 0)
        return FAIL(error, "a thinking block belongs to the assistant, and needs a string in thinking");
    conversation_add_reasoning(conversation, text);
    return true;
}

static bool read_tool_use(struct conversation *conversation, const char *role, const cJSON *block,
                          struct error *error)
{
    const char *id = json_get_string(block, "id");
    const char *name = json_get_string(block, "name");
    if (!id || !name || strcmp(role, "assistant") != 0)
        return FAIL(error, "a tool_use block belongs to the assistant, and needs strings in id and name");
    return conversation_add_call(conversation, id, name, json_get(block, "input"), error);
}

/* Templates have no place for is_error, so the text says it. */
static bool read_tool_result(struct conversation *conversation, const char *role, const cJSON *block,
                             struct error *error)
{
    const char *id = json_get_string(block, "tool_use_id");
    if (!id || strcmp(role, "user") != 0)
        return FAIL(error, "a tool_result block belongs to the user, and needs a string in tool_use_id");
    conversation_begin_result(conversation, id);
    if (cJSON_IsTrue(json_get(block, "is_error")))
        conversation_add_text(conversation, "Error:");
    return !json_get(block, "content") ||
           read_content(conversation, "tool", json_get(block, "content"), error);
}

/* What only Anthropic's servers can read: hidden reasoning, and the records of tools that they ran. */
static bool is_left_out(const char *type)
{
    return strcmp(type, "redacted_thinking") == 0 || strstr(type, "_tool_use") ||
           strstr(type, "_tool_result");
}

static bool read_block(struct conversation *conversation, const char *role, const cJSON *block,
                       struct error *error)
{
    static const struct {
        const char *type;
        block_reader *read;
    } kinds[] = {{"text", read_text},
                 {"image", read_image},
                 {"document", read_document},
                 {"thinking", read_thinking},
                 {"tool_use", read_tool_use},
                 {"tool_result", read_tool_result},
                 {"tool_reference", read_tool_reference}};
    const char *type = json_get_string(block, "type");
    if (!type)
        return FAIL(error, "a block is an object with a string in type");
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (strcmp(type, kinds[i].type) == 0)
            return kinds[i].read(conversation, role, block, error);
    return is_left_out(type) || FAIL(error, "blocks of type %.40s are not supported", type);
}

static bool read_content(struct conversation *conversation, const char *role, const cJSON *content,
                         struct error *error)
{
    if (!content || !(cJSON_IsString(content) || cJSON_IsArray(content)))
        return FAIL(error, "content must be a string or a list of blocks");
    if (cJSON_IsString(content)) {
        conversation_resume(conversation, role);
        conversation_add_text(conversation, content->valuestring);
    }
    size_t index = 0;
    for (const cJSON *block = content->child; block; block = block->next, index++) {
        if (!read_block(conversation, role, block, error)) {
            error_prefix(error, "content[%zu]", index);
            return false;
        }
    }
    return true;
}

static bool read_system(struct conversation *conversation, const cJSON *system, struct error *error)
{
    if (field_is_empty(system))
        return true;
    if (!read_content(conversation, "system", system, error)) {
        error_prefix(error, "system");
        return false;
    }
    /* With only a billing line, the template's own system message applies. */
    conversation_end(conversation);
    const char *text = json_get_string(conversation->messages->child, "content");
    if (text && !*text)
        cJSON_DeleteItemFromArray(conversation->messages, 0);
    return true;
}

static bool read_messages(struct conversation *conversation, const cJSON *messages, struct error *error)
{
    if (!messages || !cJSON_IsArray(messages))
        return FAIL(error, "messages must be a list with at least one message");
    size_t index = 0;
    for (const cJSON *message = messages->child; message; message = message->next, index++) {
        const cJSON *role = json_get(message, "role");
        bool ok = field_is_word(role, "user") || field_is_word(role, "assistant") ||
                  field_is_word(role, "system") ||
                  FAIL(error, "a message's role must be user, assistant or system");
        if (!ok || !read_content(conversation, role->valuestring, json_get(message, "content"), error)) {
            error_prefix(error, "messages[%zu]", index);
            return false;
        }
    }
    if (!conversation->open)
        return FAIL(error, "messages must be a list with at least one message that has content");
    /* A last message from the assistant is the start of the reply. */
    conversation->continues = field_is_word(json_get(conversation->open, "role"), "assistant") &&
                              !json_get(conversation->open, "tool_calls");
    conversation->add_generation_prompt = !conversation->continues;
    conversation_end(conversation);
    return true;
}

/* A tool with a type of its own, such as web_search_20250305, has no schema that this model would know. */
static bool read_tool(struct conversation *conversation, const cJSON *tool, struct error *error)
{
    if (json_get(tool, "type") && !field_is_word(json_get(tool, "type"), "custom"))
        return true;
    struct tool_definition definition = {json_get_string(tool, "name"),
                                         .parameters = json_get(tool, "input_schema")};
    if (!definition.name || !*definition.name)
        return FAIL(error, "a tool is an object with a string in name");
    if (!json_read_string(tool, "description", &definition.description, error) ||
        !json_read_bool(tool, "strict", &definition.strict, error) ||
        !field_check_object(tool, "input_schema", error))
        return false;
    conversation_add_tool(conversation, definition);
    return true;
}

static bool read_tools(struct conversation *conversation, const cJSON *tools, struct error *error)
{
    if (tools && !cJSON_IsArray(tools))
        return FAIL(error, "tools must be a list");
    size_t index = 0;
    for (const cJSON *tool = tools ? tools->child : NULL; tool; tool = tool->next, index++) {
        if (!read_tool(conversation, tool, error)) {
            error_prefix(error, "tools[%zu]", index);
            return false;
        }
    }
    return true;
}

static bool read_tool_choice(struct conversation *conversation, const cJSON *choice, struct error *error)
{
    const cJSON *type = json_get(choice, "type");
    const char *name = field_is_word(type, "tool") ? json_get_string(choice, "name") : NULL;
    if (!json_read_bool(choice, "disable_parallel_tool_use", &conversation->one_call, error))
        return false;
    if (name)
        conversation_allow_tool(conversation, name);
    conversation->one_call |= name != NULL;
    conversation->tool_mode = name || field_is_word(type, "any") ? TOOLS_REQUIRED
                              : field_is_word(type, "none")      ? TOOLS_NONE
                                                                 : TOOLS_AUTO;
    return !choice || conversation->tool_mode != TOOLS_AUTO || field_is_word(type, "auto") ||
           FAIL(error, "tool_choice must be an object whose type is auto, any, none, or tool with a name");
}

/* `effort` does not turn thinking on here, since it also applies to models that answer without it. */
static bool read_thinking_switch(struct conversation *conversation, const cJSON *body, struct error *error)
{
    const cJSON *thinking = json_get(body, "thinking");
    const cJSON *type = json_get(thinking, "type");
    conversation->thinking = field_is_word(type, "disabled") ? THINKING_OFF
                             : field_is_word(type, "enabled") || field_is_word(type, "adaptive")
                                 ? THINKING_ON
                                 : THINKING_DEFAULT;
    return (!thinking || conversation->thinking != THINKING_DEFAULT ||
            FAIL(error, "thinking must be an object whose type is enabled, adaptive or disabled")) &&
           field_check_object(body, "output_config", error) &&
           json_read_string(json_get(body, "output_config"), "effort", &conversation->effort, error);
}

bool anthropic_read_chat(struct conversation *conversation, const cJSON *body, struct error *error)
{
    conversation->is_from_agent = true;
    return conversation_read_extras(conversation, body, error) &&
           read_system(conversation, json_get(body, "system"), error) &&
           read_messages(conversation, json_get(body, "messages"), error) &&
           read_tools(conversation, json_get(body, "tools"), error) &&
           read_tool_choice(conversation, json_get(body, "tool_choice"), error) &&
           read_thinking_switch(conversation, body, error);
}
