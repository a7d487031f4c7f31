#include "coordinator/api/responses.h"

#include <inttypes.h>
#include <stdio.h>
#include <time.h>

#include "coordinator/api/fields.h"
#include "coordinator/api/prompt.h"
#include "coordinator/api/response_store.h"
#include "coordinator/api/routes.h"

#define OWN(member) offsetof(struct responses_inference, member)

/* The other things that `include` can ask for belong to hosted tools, or to reasoning that is sent in the
 * clear here. */
static bool check_include(struct request *request, const cJSON *value, struct error *error)
{
    (void)request;
    if (!cJSON_IsArray(value))
        return FAIL(error, "include must be a list");
    for (const cJSON *item = value->child; item; item = item->next)
        if (field_is_word(item, "message.output_text.logprobs"))
            return FAIL(error, "include: logprobs are not supported on this route; use /v1/chat/completions");
    return true;
}

static const struct field fields[] = {
    CUSTOM("request_id", field_read_request_id),
    INTEGER("max_output_tokens", IN_REQUEST(max_tokens), 1, INT32_MAX),
    SWITCH("stream", IN_REQUEST(stream)),
    SWITCH("store", OWN(stores)),
    SWITCH("include_reasoning", IN_REQUEST(shows_reasoning)),
    CUSTOM("thinking_token_budget", field_read_thinking_budget),
    CUSTOM("include", check_include),
    REFUSED("top_logprobs", "0"),
    REFUSED("truncation", "\"disabled\""),
    REFUSED("background", NULL),
    REFUSED("conversation", NULL),
    REFUSED("prompt", NULL),
    REFUSED("context_management", NULL),
    REFUSED("moderation", NULL),
    {0},
};

static bool read_conversation(struct responses_inference *self, struct conversation *conversation,
                              const cJSON *body, struct error *error)
{
    const char *instructions = "";
    const char *effort = NULL;
    if (!conversation_read_extras(conversation, body, error) ||
        !field_check_object(body, "reasoning", error) || !field_check_object(body, "text", error) ||
        !field_check_object(body, "metadata", error) ||
        !json_read_string(body, "instructions", &instructions, error) ||
        !json_read_string(json_get(body, "reasoning"), "effort", &effort, error) ||
        !json_read_string(json_get(body, "text"), "verbosity", &conversation->verbosity, error))
        return false;
    conversation->is_from_agent = true;
    conversation_set_effort(conversation, effort);
    if (*instructions) {
        conversation_begin(conversation, "system");
        conversation_add_text(conversation, instructions);
    }
    return responses_read_tools(self, conversation, json_get(body, "tools"), error) &&
           responses_read_input(self, conversation, body, error) &&
           responses_read_tool_choice(conversation, body, error);
}

static bool read_answer_form(struct answer_form *form, const cJSON *body, struct error *error)
{
    const cJSON *format = json_get(json_get(body, "text"), "format");
    const cJSON *type = json_get(format, "type");
    if (!answer_form_read_extensions(form, body, error))
        return false;
    if (!format || field_is_word(type, "text"))
        return true;
    if (field_is_word(type, "json_object"))
        return answer_form_set(form, "text.format", ANSWER_JSON_OBJECT, NULL, error);
    return (field_is_word(type, "json_schema") ||
            FAIL(error, "text.format must be an object whose type is text, json_object or json_schema")) &&
           answer_form_set(form, "text.format", ANSWER_JSON_SCHEMA, json_get(format, "schema"), error);
}

/* The specification wants `parameters` and `strict` in each function of a response, if only as null. */
static void write_tools(const cJSON *tools, struct buffer *out)
{
    static const char *const required[] = {"parameters", "strict"};
    cJSON *copy = tools ? cJSON_Duplicate(tools, true) : cJSON_CreateArray();
    for (cJSON *tool = copy->child; tool; tool = tool->next)
        for (size_t i = 0; i < COUNT_OF(required) && field_is_word(json_get(tool, "type"), "function"); i++)
            if (!json_get(tool, required[i]))
                json_set(tool, required[i], cJSON_CreateNull());
    json_write_value(out, copy);
    cJSON_Delete(copy);
}

static void write_settings(struct responses_inference *self, const cJSON *body)
{
    static const char *const repeated[][2] = {
        {"instructions", "null"},
        {"max_output_tokens", "null"},
        {"metadata", "{}"},
        {"parallel_tool_calls", "true"},
        {"previous_response_id", "null"},
        {"reasoning", "null"},
        {"text", "{\"format\":{\"type\":\"text\"}}"},
        {"tool_choice", "\"auto\""},
    };
    const struct request *request = &self->inference.request;
    struct buffer *out = &self->settings;
    buffer_append_string(out, "\"model\":");
    json_write_string(out, request_model_name(request));
    for (size_t i = 0; i < COUNT_OF(repeated); i++) {
        buffer_printf(out, ",\"%s\":", repeated[i][0]);
        if (json_get(body, repeated[i][0]))
            json_write_value(out, json_get(body, repeated[i][0]));
        else
            buffer_append_string(out, repeated[i][1]);
    }
    const struct sampling *sampling = &request->generation.sampling;
    buffer_printf(out, ",\"store\":%s,\"truncation\":\"disabled\",\"temperature\":%g,\"top_p\":%g,\"tools\":",
                  self->stores ? "true" : "false", (double)sampling->temperature, (double)sampling->top_p);
    write_tools(json_get(body, "tools"), out);
}

static bool read_request(struct inference *inference, const struct api_input *input, struct error *error)
{
    struct responses_inference *self = (struct responses_inference *)inference;
    struct request *request = &inference->request;
    snprintf(self->digits, sizeof self->digits, "%016" PRIx64 "%016" PRIx64, api_random(), api_random());
    self->owner = input->key_number;
    self->created_at = time(NULL);
    self->stores = true;
    self->renamed = cJSON_CreateObject();
    request->limit_name = "max_output_tokens";

    struct conversation conversation;
    conversation_init(&conversation, input->model);
    struct answer_form form = {.model = input->model};
    bool ok =
        fields_read(request, fields, input->body, error) && request_require_one_choice(request, error) &&
        read_conversation(self, &conversation, input->body, error) &&
        read_answer_form(&form, input->body, error) && request_add_chat(request, &conversation, error) &&
        output_format_make(&request->format, &form, &conversation, &request->start, error);
    answer_form_free(&form);
    conversation_free(&conversation);
    if (!ok)
        return false;
    ok = request_complete(request, input->model->generation, error);
    write_settings(self, input->body);
    /* The settings are in the reply too, and the history is copied to the store. */
    inference->dialect_bytes = 2 * (self->settings.length + self->history.length);
    return ok;
}

/* Codex learns that its context is full only from a stream's last event. */
static bool fails_in_stream(const struct inference *inference)
{
    return inference->request.stream &&
           ((const struct responses_inference *)inference)->settings.length > 0 &&
           strstr(inference->failure.error.message, PROMPT_CONTEXT_IS);
}

static void release(struct inference *inference)
{
    struct responses_inference *self = (struct responses_inference *)inference;
    item_stream_free(&self->stream);
    cJSON_Delete(self->renamed);
    buffer_free(&self->settings);
    buffer_free(&self->history);
    buffer_free(&self->output);
}

const struct api_route responses_route = {
    .write_error = openai_write_error,
    .dialect = &(const struct dialect){.size = sizeof(struct responses_inference),
                                       .read = read_request,
                                       .write = responses_write,
                                       .write_event = responses_write_event,
                                       .write_keep_alive = responses_write_keep_alive,
                                       .write_failure = responses_write_failure,
                                       .fails_in_stream = fails_in_stream,
                                       .release = release,
                                       .names_events = true}};

static struct response_name name_in_path(const struct http_exchange *exchange)
{
    return (struct response_name){http_path_argument(exchange), http_key_number(exchange)};
}

void responses_get(void *api, struct http_exchange *exchange)
{
    struct response_store *store = ((struct api *)api)->model.responses;
    const char *query = http_query(exchange);
    struct buffer body = {0};
    struct error error;
    if (query && strstr(query, "stream=true"))
        api_reply_error(exchange, HTTP_BADREQUEST, "a stored response cannot be streamed; leave stream out");
    else if (response_store_read(store, name_in_path(exchange), STORED_RESPONSE, &body, &error))
        api_reply(exchange, &body);
    else
        api_reply_error(exchange, HTTP_NOTFOUND, error.message);
}

void responses_delete(void *api, struct http_exchange *exchange)
{
    struct error error;
    if (!response_store_delete(((struct api *)api)->model.responses, name_in_path(exchange), &error)) {
        api_reply_error(exchange, HTTP_NOTFOUND, error.message);
        return;
    }
    struct buffer body = {0};
    buffer_append_string(&body, "{\"id\":");
    json_write_string(&body, http_path_argument(exchange));
    buffer_append_string(&body, ",\"object\":\"response\",\"deleted\":true}");
    api_reply(exchange, &body);
}
