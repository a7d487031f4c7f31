#include "coordinator/api/openai.h"

#include "base/numbers.h"
#include "coordinator/api/fields.h"
#include "coordinator/api/infill.h"
#include "coordinator/api/openai_chat.h"
#include "coordinator/api/prediction.h"
#include "coordinator/api/prompt.h"
#include "coordinator/api/routes.h"

#define OWN(member) offsetof(struct openai_inference, member)

/* Every item of /infer/ gets a copy of request_config. */
#define MAX_COPIED_BYTES (16 * MIB)
#define MAX_CONFIG_MEMBERS 256
#define MAX_ROLE_BYTES 256

int openai_write_error(struct buffer *out, int status, const char *message)
{
    /* LangChain looks for this code in the message, and other clients in `code`. */
    bool too_long = status == HTTP_BADREQUEST && strstr(message, PROMPT_CONTEXT_IS);
    struct buffer text = {0};
    buffer_printf(&text, "%s%s", message, too_long ? " (context_length_exceeded)" : "");
    buffer_append_string(out, "{\"error\":{\"message\":");
    json_write_string(out, text.data);
    buffer_printf(out, ",\"type\":\"%s\",\"param\":null,\"code\":%s}",
                  status >= 500                      ? "server_error"
                  : status == HTTP_TOO_MANY_REQUESTS ? "rate_limit_error"
                                                     : "invalid_request_error",
                  status == HTTP_NOTFOUND            ? "\"not_found\""
                  : status == HTTP_UNAUTHORIZED      ? "\"invalid_api_key\""
                  : status == HTTP_TOO_MANY_REQUESTS ? "\"rate_limit_exceeded\""
                  : too_long                         ? "\"context_length_exceeded\""
                                                     : "null");
    /* Clients written for ms-swift and older vLLM look at the top level. */
    buffer_append_string(out, ",\"object\":\"error\",\"message\":");
    json_write_string(out, text.data);
    buffer_free(&text);
    buffer_append_byte(out, '}');
    return status;
}

bool openai_read_stream_options(struct request *request, const cJSON *value, struct error *error)
{
    struct openai_inference *self = (struct openai_inference *)request;
    return (cJSON_IsObject(value) || FAIL(error, "stream_options must be an object")) &&
           json_read_bool(value, "include_usage", &self->include_usage, error) &&
           json_read_bool(value, "continuous_usage_stats", &self->continuous_usage, error);
}

static bool read_return_details(struct request *request, const cJSON *value, struct error *error)
{
    struct openai_inference *self = (struct openai_inference *)request;
    self->return_details = cJSON_IsTrue(value);
    self->return_token_ids |= self->return_details;
    return cJSON_IsBool(value) || FAIL(error, "return_details must be true or false");
}

/* vLLM's repetition detector is off while its largest pattern is 0, so only that is accepted. */
static bool refuse_repetition_detection(struct request *request, const cJSON *value, struct error *error)
{
    (void)request;
    const cJSON *size = json_get(value, "max_pattern_size");
    return (cJSON_IsObject(value) && (!size || cJSON_GetNumberValue(size) == 0)) ||
           FAIL(error, "repetition_detection is not supported; leave it out");
}

/* `false` would remove the spaces that the tokenizer's decoder puts between special tokens. Most decoders put
 * none. */
static bool check_special_spaces(struct request *request, const cJSON *value, struct error *error)
{
    const struct served_model *model = request->model;
    if (!cJSON_IsBool(value))
        return FAIL(error, "%s must be true or false", value->string);
    if (cJSON_IsTrue(value) || request->generation.skip_special_tokens || !model->tokenizer ||
        tokenizer_end_token(model->tokenizer) < 0)
        return true;
    int32_t twice[] = {tokenizer_end_token(model->tokenizer), tokenizer_end_token(model->tokenizer)};
    struct buffer text = {0};
    prompt_to_text(model, &(struct token_list){.items = twice, .count = COUNT_OF(twice)}, &text);
    bool spaced = strchr(buffer_text(&text), ' ');
    buffer_free(&text);
    return !spaced || FAIL(error, "%s is not supported with this tokenizer; leave it out", value->string);
}

static const struct field fields[] = {
    CUSTOM("request_id", field_read_request_id),
    CUSTOM("thinking_token_budget", field_read_thinking_budget),
    CUSTOM("spaces_between_special_tokens", check_special_spaces),
    CUSTOM("prediction", prediction_read),
    CUSTOM("repetition_detection", refuse_repetition_detection),
    INTEGER("max_completion_tokens", IN_REQUEST(max_tokens), 1, INT32_MAX),
    SWITCH("stream", IN_REQUEST(stream)),
    CUSTOM("stream_options", openai_read_stream_options),
    SWITCH("include_reasoning", IN_REQUEST(shows_reasoning)),
    SWITCH("echo", IN_REQUEST(echo)),
    LOGPROBS("prompt_logprobs", OWN(prompt_logprobs)),
    SWITCH("return_token_ids", OWN(return_token_ids)),
    CUSTOM("return_details", read_return_details),
    SWITCH("return_tokens_as_token_ids", OWN(tokens_as_ids)),
    CUSTOM("logprob_token_ids", field_read_listed),
    SWITCH("return_weight_versions", IN_REQUEST(lists_versions)),
    REFUSED("watermarking", NULL),
    REFUSED("kv_transfer_params", NULL),
    REFUSED("ec_transfer_params", NULL),
    REFUSED("vllm_xargs", NULL),
    REFUSED("moderation", NULL),
    REFUSED("prompt_embeds", NULL),
    REFUSED("logits_processors", NULL),
    REFUSED("chat_template", NULL),
    REFUSED("functions", NULL),
    REFUSED("function_call", "\"none\""),
    REFUSED("web_search_options", NULL),
    REFUSED("modalities", "[\"text\"]"),
    REFUSED("audio", NULL),
    REFUSED("audios", NULL),
    REFUSED("videos", NULL),
    REFUSED("objects", NULL),
    {0},
};

static bool read_fields(struct openai_inference *self, const cJSON *body, struct error *error)
{
    struct request *request = &self->inference.request;
    self->prompt_logprobs = SAMPLING_NO_LOGPROBS;
    self->tokens_as_ids = request->model->options.tokens_as_ids;
    if (!fields_read(request, fields, body, error))
        return false;
    if (request->model->options.force_usage)
        self->include_usage = self->continuous_usage = true;
    self->tokens_as_ids |= !request->model->tokenizer;
    request->prompt_logprobs = self->prompt_logprobs;
    request->may_only_read = request->echo || self->prompt_logprobs != SAMPLING_NO_LOGPROBS;
    return true;
}

static bool read_chat_logprobs(struct request *request, const cJSON *body, struct error *error)
{
    bool wanted = false;
    int32_t top = 0;
    if (!json_read_bool(body, "logprobs", &wanted, error) ||
        !field_read_logprobs(request, body, "top_logprobs", &top, error))
        return false;
    if (wanted)
        request->logprobs = top;
    return wanted || top == 0 || FAIL(error, "top_logprobs needs logprobs to be true");
}

/* Without a generation prompt, the model goes on in the role of the last message. */
static const char *reply_role(const struct served_model *model, const cJSON *body)
{
    const cJSON *messages = json_get(body, "messages");
    bool goes_on = cJSON_IsFalse(json_get(body, "add_generation_prompt")) ||
                   cJSON_IsTrue(json_get(body, "continue_final_message"));
    const char *last =
        goes_on && messages && messages->child ? json_get_string(messages->child->prev, "role") : NULL;
    return last ? last : model->options.response_role;
}

/* `conversation` is NULL for a completion. */
static bool read_format(struct request *request, const cJSON *body, const struct conversation *conversation,
                        struct error *error)
{
    struct answer_form form = {.model = request->model};
    bool ok = answer_form_read_extensions(&form, body, error) &&
              answer_form_read_typed(&form, "response_format", json_get(body, "response_format"), error) &&
              output_format_make(&request->format, &form, conversation, &request->start, error);
    answer_form_free(&form);
    return ok;
}

static bool read_conversation(struct openai_inference *self, cJSON *body, struct error *error)
{
    struct request *request = &self->inference.request;
    struct conversation conversation;
    conversation_init(&conversation, request->model);
    bool ok = openai_chat_read(&conversation, body, error) &&
              request_add_chat(request, &conversation, error) &&
              read_format(request, body, &conversation, error);
    if (ok)
        request_echo_last(request, &conversation, self->role);
    conversation_free(&conversation);
    return ok;
}

static bool read_chat_with(struct openai_inference *self, cJSON *body,
                           const struct generation_config *defaults, struct error *error)
{
    struct request *request = &self->inference.request;
    self->chat = true;
    self->role = memory_duplicate_string(reply_role(request->model, body));
    if (strlen(self->role) > MAX_ROLE_BYTES)
        return FAIL(error, "the reply's role has more than %d bytes", MAX_ROLE_BYTES);
    bool return_prompt_text = false;
    if (!read_fields(self, body, error) || !read_chat_logprobs(request, body, error) ||
        !json_read_bool(body, "return_prompt_text", &return_prompt_text, error) ||
        !(field_is_empty(json_get(body, "suffix")) ||
          FAIL(error, "suffix goes with a prompt; use /v1/completions")) ||
        !read_conversation(self, body, error) || !request_complete(request, defaults, error))
        return false;
    if (return_prompt_text)
        prompt_to_text(request->model, &request->prompts.items->tokens, &self->prompt_text);
    return true;
}

static bool read_chat(struct inference *inference, const struct api_input *input, struct error *error)
{
    return read_chat_with((struct openai_inference *)inference, input->body, input->model->generation, error);
}

/* A string, a list of ids, or a list of either. */
static bool read_prompts(struct request *request, const cJSON *body, struct error *error)
{
    const cJSON *value = json_get(body, "prompt");
    if (!value || !(cJSON_IsString(value) || cJSON_IsArray(value)))
        return FAIL(error, "prompt must be a string, a list of token ids, or a list of either");
    const cJSON *suffix = json_get(body, "suffix");
    bool several = cJSON_IsString(value->child) || cJSON_IsArray(value->child);
    for (const cJSON *item = several ? value->child : value; item; item = several ? item->next : NULL) {
        if (field_is_empty(item) && field_is_empty(suffix))
            return FAIL(error, "prompt is empty; it needs at least one token");
        if (!(!field_is_empty(suffix) ? infill_add_prompt(request, item, suffix, body, error)
              : cJSON_IsString(item)  ? request_add_text(request, item, body, error)
                                      : request_add_ids(request, item, error)))
            return false;
    }
    return true;
}

static bool read_completion(struct inference *inference, const struct api_input *input, struct error *error)
{
    struct request *request = &inference->request;
    const cJSON *body = input->body;
    if (!read_fields((struct openai_inference *)inference, body, error) ||
        !(cJSON_IsFalse(json_get(body, "logprobs")) ||
          field_read_logprobs(request, body, "logprobs", &request->logprobs, error)))
        return false;
    if (request->echo)
        request->prompt_logprobs = MAX(request->prompt_logprobs, request->logprobs);
    if (!field_is_empty(json_get(body, "images")))
        return FAIL(error, "images go with messages; send them to /v1/chat/completions");
    if (!field_is_empty(json_get(body, "tools")))
        return FAIL(error, "tools need messages; use /v1/chat/completions");
    if (request->thinking_tokens >= 0)
        return FAIL(error, "thinking_token_budget needs messages; use /v1/chat/completions");
    if (!read_prompts(request, body, error) || !read_format(request, body, NULL, error) ||
        !request_complete(request, input->model->generation, error))
        return false;

    /* The echo shows the prompt as the model saw it. */
    for (size_t i = 0;
         request->echo && json_get(body, "truncate_prompt_tokens") && i < request->prompts.count; i++) {
        struct prompt *prompt = &request->prompts.items[i];
        buffer_truncate(&prompt->text, 0);
        prompt_to_text(input->model, &prompt->tokens, &prompt->text);
    }
    return true;
}

static bool check_config(const cJSON *config, size_t copies, struct error *error)
{
    if (!cJSON_IsObject(config) || cJSON_GetArraySize(config) > MAX_CONFIG_MEMBERS)
        return FAIL(error, "request_config must be an object with at most %d members", MAX_CONFIG_MEMBERS);
    struct buffer text = {0};
    json_write_value(&text, config);
    size_t copied = text.length * copies;
    buffer_free(&text);
    return copied <= MAX_COPIED_BYTES ||
           FAIL(error, "request_config is too long for this many requests; send several lists");
}

static bool refuse_member(const cJSON *body, const char *name, struct error *error)
{
    return field_is_empty(json_get(body, name)) || FAIL(error, "%s is not supported; leave it out", name);
}

cJSON *openai_split_infer_requests(cJSON *body, struct error *error)
{
    cJSON *items = json_get(body, "infer_requests");
    const cJSON *config = json_get(body, "request_config");
    if (!(cJSON_IsArray(items) || FAIL(error, "infer_requests must be a list of requests")) ||
        (config && !check_config(config, (size_t)cJSON_GetArraySize(items), error)) ||
        !refuse_member(body, "template", error))
        return NULL;
    for (cJSON *item = items->child; config && item; item = item->next)
        for (const cJSON *member = config->child; member && cJSON_IsObject(item); member = member->next)
            if (!json_get(item, member->string))
                CHECK(cJSON_AddItemToObject(item, member->string, cJSON_Duplicate(member, true)));
    return cJSON_DetachItemViaPointer(body, items);
}

/* Reads a chat request, with ms-swift's defaults. */
static bool read_infer_request(struct inference *inference, const struct api_input *input,
                               struct error *error)
{
    struct generation_config defaults = *input->model->generation;
    defaults.temperature = defaults.samples ? defaults.temperature : 0;
    inference->request.lowers_max_tokens = true;
    inference->request.stops.keep = true;
    return read_chat_with((struct openai_inference *)inference, input->body, &defaults, error) &&
           (!inference->request.stream ||
            FAIL(error, "a list of requests cannot be streamed; set stream to false"));
}

/* A chat reply lists the prompt's ids once, and a completion in each choice. */
static bool lists_prompt_ids(const struct inference *inference)
{
    const struct openai_inference *self = (const struct openai_inference *)inference;
    return self->return_token_ids && (!self->chat || inference->request.stream);
}

#define OPENAI_DIALECT(reader, splitter, other)                       \
    (&(const struct dialect){.size = sizeof(struct openai_inference), \
                             .read = (reader),                        \
                             .write = openai_write,                   \
                             .write_event = openai_write_event,       \
                             .prefetch_event = openai_prefetch_event, \
                             .release = openai_release,               \
                             .split = (splitter),                     \
                             .pooled = (other),                       \
                             .lists_prompt_ids = lists_prompt_ids,    \
                             .ends_with_done = true})

const struct api_route openai_chat_route = {
    .write_error = openai_write_error, .dialect = OPENAI_DIALECT(read_chat, NULL, &swift_pooled_chat_route)};
const struct api_route openai_completion_route = {.write_error = openai_write_error,
                                                  .dialect = OPENAI_DIALECT(read_completion, NULL, NULL)};
const struct api_route swift_infer_route = {
    .write_error = openai_write_error,
    .dialect = OPENAI_DIALECT(read_infer_request, openai_split_infer_requests, &swift_pooled_infer_route)};
