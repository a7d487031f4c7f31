#include "coordinator/api/anthropic.h"

#include <stdlib.h>

#include "coordinator/api/chat_prompt.h"
#include "coordinator/api/fields.h"
#include "coordinator/api/routes.h"

static int write_error(struct buffer *out, int status, const char *message)
{
    static const struct {
        int status;
        const char *type;
    } types[] = {{HTTP_UNAUTHORIZED, "authentication_error"},  {HTTP_NOT_ALLOWED, "permission_error"},
                 {HTTP_NOTFOUND, "not_found_error"},           {HTTP_ENTITYTOOLARGE, "request_too_large"},
                 {HTTP_TOO_MANY_REQUESTS, "rate_limit_error"}, {HTTP_SERVUNAVAIL, "overloaded_error"}};
    const char *type = status >= HTTP_INTERNAL ? "api_error" : "invalid_request_error";
    for (size_t i = 0; i < COUNT_OF(types); i++)
        type = types[i].status == status ? types[i].type : type;
    buffer_printf(out, "{\"type\":\"error\",\"error\":{\"type\":\"%s\",\"message\":", type);
    json_write_string(out, message);
    buffer_append_string(out, "}}");
    return status;
}

/* Clients send a budget to any model, so one that does not reason takes it too. */
static bool read_thinking(struct request *request, const cJSON *value, struct error *error)
{
    return !field_is_word(json_get(value, "type"), "enabled") ||
           json_read_int32(value, "budget_tokens", 0, INT32_MAX, &request->thinking_tokens, error);
}

static const struct field fields[] = {
    SWITCH("stream", IN_REQUEST(stream)), CUSTOM("stop_sequences", field_read_stops),
    CUSTOM("thinking", read_thinking),    REFUSED("mcp_servers", NULL),
    REFUSED("container", NULL),           {0},
};

/* `output_format` is the name that this had in its beta. */
static bool read_answer_form(struct answer_form *form, const cJSON *body, struct error *error)
{
    const cJSON *format = json_get(json_get(body, "output_config"), "format");
    const char *field = format ? "output_config.format" : "output_format";
    format = format ? format : json_get(body, field);
    return answer_form_read_extensions(form, body, error) &&
           (!format || ((field_is_word(json_get(format, "type"), "json_schema") ||
                         FAIL(error, "%s must be an object of type json_schema", field)) &&
                        answer_form_set(form, field, ANSWER_JSON_SCHEMA, json_get(format, "schema"), error)));
}

/* Claude Code compacts its history when it finds these words. */
static bool check_length(const struct request *request, struct error *error)
{
    size_t length = request->prompts.items->tokens.count;
    int32_t most = request_context(request) - 1;
    return (int64_t)length <= most || request->kept_prompt_tokens != INT32_MAX ||
           FAIL(error, "prompt is too long: %zu tokens > %d maximum; shorten it, or raise --max-model-len",
                length, most);
}

static bool read_request(struct inference *inference, const struct api_input *input, struct error *error)
{
    struct request *request = &inference->request;
    const cJSON *body = input->body;
    ((struct anthropic_inference *)inference)->id_bits = api_random();
    request->lowers_max_tokens = true;

    struct conversation conversation;
    conversation_init(&conversation, input->model);
    struct answer_form form = {.model = input->model};
    bool ok = fields_read(request, fields, body, error) && request_require_one_choice(request, error) &&
              (request->max_tokens > 0 || FAIL(error, "max_tokens is required, and must be at least 1")) &&
              anthropic_read_chat(&conversation, body, error) && read_answer_form(&form, body, error) &&
              request_add_chat(request, &conversation, error) && check_length(request, error) &&
              output_format_make(&request->format, &form, &conversation, &request->start, error) &&
              request_complete(request, input->model->generation, error);
    answer_form_free(&form);
    conversation_free(&conversation);
    return ok;
}

static void release(struct inference *inference)
{
    item_stream_free(&((struct anthropic_inference *)inference)->stream);
}

/* Claude Code names other Claude models in its side requests, whatever it has been told to use. */
#define ANTHROPIC_ROUTE(own_dialect)                                                    \
    {                                                                                   \
        .write_error = write_error, .dialect = (own_dialect), .model_prefix = "claude", \
        .id_header = "request-id"                                                       \
    }

static const struct dialect dialect = {.size = sizeof(struct anthropic_inference),
                                       .read = read_request,
                                       .write = anthropic_write,
                                       .write_event = anthropic_write_event,
                                       .write_keep_alive = anthropic_write_keep_alive,
                                       .release = release,
                                       .names_events = true};

const struct api_route anthropic_route = ANTHROPIC_ROUTE(&dialect);
const struct api_route anthropic_count_route = ANTHROPIC_ROUTE(NULL);

static void *count_tokens(const struct api_input *input, struct api_error *failure)
{
    struct conversation conversation;
    conversation_init(&conversation, input->model);
    struct token_list tokens = {0};
    struct prompt_images images = {0};
    struct buffer *reply = NULL;
    if (anthropic_read_chat(&conversation, input->body, &failure->error) &&
        chat_prompt_build(&conversation, &tokens, &images, &(struct reply_start){0}, &failure->error)) {
        reply = memory_new(1, sizeof *reply);
        buffer_printf(reply, "{\"input_tokens\":%zu}", tokens.count);
    }
    prompt_images_free(&images);
    free(tokens.items);
    conversation_free(&conversation);
    return reply;
}

void anthropic_count_tokens(void *api, struct http_exchange *exchange)
{
    static const struct api_handler handler = {.prepare = count_tokens, .finish = api_send_prepared};
    api_handle(api, exchange, &handler);
}
