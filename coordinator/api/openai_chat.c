#include "coordinator/api/openai_chat.h"

#include "coordinator/api/chat_prompt.h"
#include "coordinator/api/fields.h"
#include "coordinator/api/message_content.h"

static bool read_list(const cJSON *body, const char *name, cJSON **list, struct error *error)
{
    *list = json_get(body, name);
    return !*list || cJSON_IsArray(*list) || FAIL(error, "%s must be a list", name);
}

/* These members of vLLM's requests would have no effect here. */
static bool refuse_members(const cJSON *body, struct error *error)
{
    static const char *const names[] = {"chat_template", "media_io_kwargs"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (!field_is_empty(json_get(body, names[i])))
            return FAIL(error, "%s is not supported; leave it out", names[i]);
    return true;
}

static bool read_options(struct conversation *conversation, const cJSON *body, struct error *error)
{
    const char *effort = NULL;
    cJSON *documents = NULL;
    conversation->add_generation_prompt = !cJSON_IsTrue(json_get(body, "continue_final_message"));
    if (!chat_prompt_require_template(conversation->model, error) ||
        !conversation_read_extras(conversation, body, error) || !refuse_members(body, error) ||
        !read_list(body, "tools", &conversation->tools, error) ||
        !read_list(body, "documents", &documents, error) ||
        !json_read_string(body, "reasoning_effort", &effort, error) ||
        !json_read_string(body, "verbosity", &conversation->verbosity, error) ||
        !json_read_bool(body, "continue_final_message", &conversation->continues, error) ||
        !json_read_bool(body, "add_generation_prompt", &conversation->add_generation_prompt, error) ||
        !json_read_bool(body, "add_special_tokens", &conversation->add_special_tokens, error))
        return false;
    conversation->documents = documents;
    conversation_set_effort(conversation, effort);
    return !conversation->continues || !conversation->add_generation_prompt ||
           FAIL(error, "continue_final_message and add_generation_prompt cannot both be true");
}

static bool read_allowed_tools(struct conversation *conversation, const cJSON *allowed, struct error *error)
{
    const cJSON *mode = json_get(allowed, "mode");
    const cJSON *tools = json_get(allowed, "tools");
    if ((!field_is_word(mode, "auto") && !field_is_word(mode, "required")) || !tools || !cJSON_IsArray(tools))
        return FAIL(error, "tool_choice.allowed_tools needs a mode, auto or required, and a list in tools");
    conversation->tool_mode = field_is_word(mode, "required") ? TOOLS_REQUIRED : TOOLS_AUTO;
    if (!tools->child)
        conversation->tool_mode = TOOLS_NONE;
    for (const cJSON *tool = tools->child; tool; tool = tool->next) {
        const char *name = json_get_string(json_get(tool, "function"), "name");
        if (!name)
            return FAIL(error, "each of tool_choice.allowed_tools.tools needs a string in function.name");
        conversation_allow_tool(conversation, name);
    }
    return tools->child || field_is_word(mode, "auto") ||
           FAIL(error, "tool_choice is required, but allows no tools");
}

static bool read_tool_choice(struct conversation *conversation, const cJSON *body, struct error *error)
{
    const cJSON *choice = json_get(body, "tool_choice");
    const char *name = json_get_string(json_get(choice, "function"), "name");
    bool parallel = true;
    if (!json_read_bool(body, "parallel_tool_calls", &parallel, error))
        return false;
    conversation->one_call = !parallel || name;
    if (field_is_word(json_get(choice, "type"), "allowed_tools"))
        return read_allowed_tools(conversation, json_get(choice, "allowed_tools"), error);
    if (name)
        conversation_allow_tool(conversation, name);
    conversation->tool_mode = name || field_is_word(choice, "required") ? TOOLS_REQUIRED
                              : field_is_word(choice, "none")           ? TOOLS_NONE
                                                                        : TOOLS_AUTO;
    return !choice || conversation->tool_mode != TOOLS_AUTO || field_is_word(choice, "auto") ||
           FAIL(error, "tool_choice must be auto, none, required, {\"type\": \"function\", \"function\": "
                       "{\"name\": ...}}, or of type allowed_tools");
}

bool openai_chat_read(struct conversation *conversation, cJSON *body, struct error *error)
{
    return read_options(conversation, body, error) && read_tool_choice(conversation, body, error) &&
           conversation_use_messages(conversation, json_get(body, "messages"), error) &&
           message_content_add_listed(body, &conversation->images, error);
}

bool openai_chat_tokenize(const struct served_model *model, cJSON *body, struct token_list *out,
                          struct prompt_images *images, struct error *error)
{
    struct conversation conversation;
    conversation_init(&conversation, model);
    bool ok = openai_chat_read(&conversation, body, error) &&
              chat_prompt_build(&conversation, out, images, &(struct reply_start){0}, error);
    conversation_free(&conversation);
    return ok;
}

bool openai_chat_tokenize_own(const struct served_model *model, cJSON *body, struct token_list *out,
                              struct error *error)
{
    struct conversation conversation;
    conversation_init(&conversation, model);
    conversation.messages = json_get(body, "messages");
    bool ok =
        read_options(&conversation, body, error) && chat_prompt_build_unfitted(&conversation, out, error);
    conversation_free(&conversation);
    return ok;
}

bool openai_chat_prepare_messages(const struct served_model *model, cJSON *messages, struct error *error)
{
    struct conversation conversation;
    conversation_init(&conversation, model);
    conversation.images.rules = NULL;
    bool ok = conversation_use_messages(&conversation, messages, error);
    conversation_free(&conversation);
    return ok;
}
