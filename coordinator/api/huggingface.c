/* The routes of Hugging Face's two servers: TGI, and the endpoint toolkit with its text-generation pipeline.
 * Where they differ, this follows TGI. */
#include <event2/keyvalq_struct.h>
#include <inttypes.h>
#include <stdlib.h>

#include "coordinator/api/call.h"
#include "coordinator/api/fields.h"
#include "coordinator/api/model_choice.h"
#include "coordinator/api/routes.h"
#include "coordinator/api/tgi_tokens.h"

#define HTTP_UNPROCESSABLE 422
#define HTTP_FAILED_DEPENDENCY 424

struct huggingface_inference {
    struct inference inference;
    bool pipeline; /* the reply is a list of sequences */
    bool several;  /* with `pipeline`, the reply is a list of such lists */
    bool do_sample;
    bool details;
    bool prefill_details;
    int32_t top_tokens;
};

#define OWN(member) offsetof(struct huggingface_inference, member)

int huggingface_write_error(struct buffer *out, int status, const char *message)
{
    buffer_append_string(out, "{\"error\":");
    json_write_string(out, message);
    buffer_printf(out, ",\"error_type\":\"%s\"}",
                  status == HTTP_SERVUNAVAIL || status == HTTP_TOO_MANY_REQUESTS ? "overloaded"
                  : status == HTTP_UNAUTHORIZED                                  ? "authentication"
                  : status == HTTP_INTERNAL                                      ? "generation"
                                                                                 : "validation");
    return status == HTTP_BADREQUEST ? HTTP_UNPROCESSABLE
           : status == HTTP_INTERNAL ? HTTP_FAILED_DEPENDENCY
                                     : status;
}

static bool read_grammar(struct request *request, const cJSON *value, struct error *error)
{
    output_format_free(&request->format);
    request->format = (struct output_format){0};
    struct answer_form form = {.model = request->model};
    output_format_free(&request->format);
    bool ok = answer_form_read_typed(&form, "grammar", value, error) &&
              output_format_make(&request->format, &form, NULL, NULL, error);
    answer_form_free(&form);
    return ok;
}

/* These replace the model's own end tokens. */
static bool read_end_tokens(struct request *request, const cJSON *value, struct error *error)
{
    request->generation.ignore_end_tokens = true;
    return field_read_stop_tokens(request, value, error);
}

static bool read_adapter_id(struct request *request, const cJSON *value, struct error *error)
{
    struct api_error failure;
    if (!cJSON_IsString(value))
        return FAIL(error, "adapter_id must be a string");
    return !*value->valuestring ||
           model_choice_by_name(request->model, value->valuestring, &request->chosen, &failure) ||
           FAIL(error, "adapter_id: %s", failure.error.message);
}

static const struct field parameters[] = {
    INTEGER("max_new_tokens", IN_REQUEST(max_tokens), 1, INT32_MAX),
    INTEGER("max_length", IN_REQUEST(max_length), 1, INT32_MAX),
    INTEGER("min_new_tokens", IN_REQUEST(generation.min_tokens), 0, INT32_MAX),
    INTEGER("num_return_sequences", IN_REQUEST(choices), 1, API_HIGHEST_CHOICES),
    INTEGER("truncate", IN_REQUEST(kept_prompt_tokens), 1, INT32_MAX),
    SWITCH("do_sample", OWN(do_sample)),
    SWITCH("return_full_text", IN_REQUEST(echo)),
    SWITCH("details", OWN(details)),
    SWITCH("decoder_input_details", OWN(prefill_details)),
    LOGPROBS("top_n_tokens", OWN(top_tokens)),
    CUSTOM("stop_sequence", field_read_stops),
    CUSTOM("stop_sequences", field_read_stops),
    CUSTOM("stop_strings", field_read_stops),
    CUSTOM("eos_token_id", read_end_tokens),
    CUSTOM("grammar", read_grammar),
    CUSTOM("adapter_id", read_adapter_id),
    REFUSED("min_length", "0"),
    REFUSED("num_beam_groups", "1"),
    REFUSED("return_text", "true"),
    KNOWN("add_special_tokens"),
    KNOWN("generate_kwargs"),
    KNOWN("generation_parameters"),
    KNOWN("bos_token_id"),
    KNOWN("pad_token_id"),
    KNOWN("use_cache"),
    KNOWN("batch_size"),
    {0},
};

/* The toolkit takes parameters from the query string when the body has none. */
static bool add_query_parameters(cJSON *body, const char *query, struct error *error)
{
    struct evkeyvalq pairs;
    if (evhttp_parse_query_str(query, &pairs) != 0)
        return FAIL(error, "the query string must be NAME=VALUE pairs");
    cJSON *object = cJSON_AddObjectToObject(body, "parameters");
    struct buffer quoted = {0};
    for (const struct evkeyval *pair = pairs.tqh_first; pair; pair = pair->next.tqe_next) {
        const char *text = strcasecmp(pair->value, "true") == 0    ? "true"
                           : strcasecmp(pair->value, "false") == 0 ? "false"
                                                                   : pair->value;
        cJSON *value = json_parse(text, strlen(text), error);
        buffer_truncate(&quoted, 0);
        json_write_string(&quoted, text);
        CHECK(cJSON_AddItemToObject(object, pair->key,
                                    value ? value : json_parse(quoted.data, quoted.length, error)));
    }
    buffer_free(&quoted);
    evhttp_clear_headers(&pairs);
    return true;
}

static bool read_parameters(struct huggingface_inference *self, const cJSON *given, struct error *error)
{
    struct request *request = &self->inference.request;
    request->limit_name = "max_new_tokens";
    request->stops.keep = true;
    if (!fields_read_all(request, parameters, given, error) ||
        !fields_read_all(request, parameters, json_get(given, "generate_kwargs"), error) ||
        !fields_read_all(request, parameters, json_get(given, "generation_parameters"), error))
        return false;

    self->details |= self->prefill_details;
    if (self->details || request->stream)
        request->logprobs = self->top_tokens;
    if (self->prefill_details)
        request->prompt_logprobs = 0;
    if (request->stream && self->prefill_details)
        return FAIL(error, "decoder_input_details cannot be streamed");
    if (request->choices > 1 && (request->stream || !self->pipeline))
        return FAIL(error, "num_return_sequences above 1 is only for POST /, without stream");
    if (self->do_sample && request->generation.beams.width > 1)
        return FAIL(error, "beam search draws no samples; set do_sample to false");

    /* An unset float is NaN, which fails each of these tests. */
    struct sampling *sampling = &request->generation.sampling;
    if (!(self->do_sample || (sampling->temperature > 0 && sampling->temperature != 1) ||
          sampling->top_k > 0 || sampling->top_p < 1))
        sampling->temperature = 0;
    return true;
}

/* As in the pipeline, a last message from the assistant is continued. */
static bool add_chat(struct request *request, cJSON *messages, struct error *error)
{
    const cJSON *last = messages->child->prev;
    const char *role = json_get_string(last, "role");
    bool continues = role && strcmp(role, "assistant") == 0;
    struct buffer history = {0};
    buffer_append_byte(&history, '[');
    for (const cJSON *message = messages->child; message && !(continues && message == last);
         message = message->next)
        json_write_value(api_next_item(&history), message);
    buffer_append_string(api_next_item(&history), "{\"role\":\"assistant\",\"content\":");

    struct conversation conversation;
    conversation_init(&conversation, request->model);
    conversation.continues = continues;
    conversation.add_generation_prompt = !continues;
    bool ok = conversation_use_messages(&conversation, messages, error) &&
              request_add_chat(request, &conversation, error);
    if (ok)
        request_echo_last(request, &conversation, "assistant");
    if (ok && request->echo)
        request->prompts.items[request->prompts.count - 1].history = history;
    else
        buffer_free(&history);
    conversation_free(&conversation);
    return ok;
}

static bool is_chat(const cJSON *value)
{
    return cJSON_IsArray(value) && cJSON_IsObject(value->child);
}

static bool read_inputs(struct huggingface_inference *self, const cJSON *body, struct error *error)
{
    struct request *request = &self->inference.request;
    cJSON *inputs = json_get(body, "inputs");
    if (field_is_empty(inputs))
        return FAIL(error, "inputs is missing or empty; it needs at least one token");
    if (!cJSON_IsString(inputs) && (request->stream || !self->pipeline))
        return FAIL(error, "inputs must be a string; lists are only for POST /, without stream");
    self->several = cJSON_IsArray(inputs) && !is_chat(inputs);
    cJSON *first = self->several ? inputs->child : inputs;
    for (cJSON *item = first; item; item = self->several ? item->next : NULL) {
        if (is_chat(first) ? !is_chat(item) : !cJSON_IsString(item) || field_is_empty(item))
            return FAIL(
                error,
                "inputs must be a text, a list of messages, or a list of either kind, none of them empty");
        if (!(is_chat(item) ? add_chat(request, item, error)
                            : request_add_text(request, item, json_get(body, "parameters"), error)))
            return false;
    }
    return true;
}

static bool read_generate(struct inference *inference, const struct api_input *input, struct error *error)
{
    static const struct generation_config defaults = {.temperature = 1, .top_p = 1};
    struct huggingface_inference *self = (struct huggingface_inference *)inference;
    return read_parameters(self, json_get(input->body, "parameters"), error) &&
           read_inputs(self, input->body, error) && request_complete(&inference->request, &defaults, error);
}

static bool read_generate_stream(struct inference *inference, const struct api_input *input,
                                 struct error *error)
{
    inference->request.stream = true;
    return read_generate(inference, input, error);
}

static bool read_root(struct inference *inference, const struct api_input *input, struct error *error)
{
    ((struct huggingface_inference *)inference)->pipeline = true;
    inference->request.echo = true;
    bool from_query = input->query && !json_get(input->body, "parameters");
    return (!from_query || add_query_parameters(input->body, input->query, error)) &&
           json_read_bool(input->body, "stream", &inference->request.stream, error) &&
           read_generate(inference, input, error);
}

static void write_generated_text(const struct choice *choice, struct buffer *out)
{
    const struct buffer *history = &choice->prompt->history;
    buffer_printf(api_next_item(out), "\"generated_text\":%s", buffer_text(history));
    choice_write_text(choice, out);
    buffer_append_string(out, history->length > 0 ? "}]" : "");
}

/* The seed is that of the request, so it gives the same choices in the same order. */
static void write_ending(const struct choice *choice, struct buffer *out)
{
    const struct request *request = &choice->inference->request;
    buffer_printf(api_next_item(out),
                  "\"finish_reason\":\"%s\",\"generated_tokens\":%zu,\"seed\":", tgi_finish_reason(choice),
                  choice->tokens.count);
    if (request->generation.sampling.temperature > 0)
        buffer_printf(out, "%" PRIu64, request->seed);
    else
        buffer_append_string(out, "null");
}

static void write_details(const struct choice *choice, struct buffer *out)
{
    write_ending(choice, out);
    buffer_append_string(out, ",\"prefill\":");
    tgi_write_prefill(choice, out);
    buffer_append_string(out, ",\"tokens\":");
    tgi_write_tokens(choice, out);
    if (choice->inference->request.logprobs == 0)
        return;
    buffer_append_string(out, ",\"top_tokens\":[");
    for (size_t i = 0; i < choice->tokens.count; i++)
        tgi_write_top_tokens(choice, i, api_next_item(out));
    buffer_append_byte(out, ']');
}

static void write_sequence(const struct huggingface_inference *self, size_t prompt, int32_t ordinal,
                           struct buffer *out)
{
    const struct request *request = &self->inference.request;
    buffer_append_byte(out, '{');
    write_generated_text(inference_choice(&self->inference, prompt, ordinal), out);
    if (self->details) {
        buffer_append_string(out, ",\"details\":{");
        write_details(inference_choice(&self->inference, prompt, ordinal), out);
        for (int32_t i = request->choices; ordinal == 0 && i < request->candidates; i++) {
            buffer_append_string(out, i == request->choices ? ",\"best_of_sequences\":[{" : ",{");
            write_generated_text(inference_choice(&self->inference, prompt, i), out);
            write_details(inference_choice(&self->inference, prompt, i), out);
            buffer_append_string(out, i + 1 == request->candidates ? "}]" : "}");
        }
        buffer_append_byte(out, '}');
    }
    buffer_append_byte(out, '}');
}

static void write_reply(struct inference *inference, struct buffer *out)
{
    const struct huggingface_inference *self = (const struct huggingface_inference *)inference;
    if (inference->request.stream)
        return;
    if (!self->pipeline) {
        write_sequence(self, 0, 0, out);
        return;
    }
    buffer_append_string(out, self->several ? "[[" : "[");
    for (size_t prompt = 0; prompt < inference->request.prompts.count; prompt++) {
        buffer_append_string(out, prompt ? "],[" : "");
        for (int32_t i = 0; i < inference->request.choices; i++)
            write_sequence(self, prompt, i, api_next_item(out));
    }
    buffer_append_string(out, self->several ? "]]" : "]");
}

static void write_event(struct inference *inference, struct choice *choice, struct buffer *out)
{
    const struct huggingface_inference *self = (const struct huggingface_inference *)inference;
    buffer_printf(out, "{\"index\":%zu,\"token\":", choice->tokens.count);
    tgi_write_newest_token(choice, out);
    if (self->top_tokens > 0 && choice->finish != FINISH_ABORTED) {
        buffer_append_string(out, ",\"top_tokens\":");
        tgi_write_top_tokens(choice, choice->tokens.count - 1, out);
    }
    if (choice->finish == FINISH_NONE)
        buffer_append_string(out, ",\"generated_text\":null");
    else
        write_generated_text(choice, out);
    if (choice->finish == FINISH_NONE || !self->details) {
        buffer_append_string(out, ",\"details\":null}");
        return;
    }
    buffer_printf(out, ",\"details\":{\"input_length\":%zu", choice->prompt->tokens.count);
    write_ending(choice, out);
    buffer_append_string(out, "}}");
}

static void add_headers(const struct inference *inference, struct http_exchange *exchange)
{
    http_add_header(exchange, "x-prompt-tokens", "%" PRId64, inference->prompt_tokens);
    http_add_header(exchange, "x-generated-tokens", "%" PRId64, inference->completion_tokens);
}

void huggingface_info(void *api, struct http_exchange *exchange)
{
    if (!api_require_ready(api, exchange))
        return;
    const struct served_model *model = &((struct api *)api)->model;
    struct buffer body = {0};
    buffer_append_string(&body, "{\"model_id\":");
    json_write_string(&body, model->names[0]);
    const struct api_limits *limits = &model->options.limits;
    /* TGI's validation workers are reported as our worker threads. */
    buffer_printf(
        &body,
        ",\"model_sha\":null,\"model_pipeline_tag\":\"%s\",\"max_concurrent_requests\":%d,"
        "\"max_best_of\":%d,\"max_stop_sequences\":%d,\"max_input_tokens\":%d,\"max_total_tokens\":%d,"
        "\"validation_workers\":%d,\"max_client_batch_size\":%d,\"router\":\"trireme\",\"version\":"
        "\"" TRIREME_VERSION "\",\"sha\":null,\"docker_label\":null}",
        ability_pipeline_tag(model), ((struct api *)api)->sequences_per_replica + limits->queue_length,
        limits->choices, limits->stop_strings, model->max_context - 1, model->max_context, WORKER_COUNT,
        limits->choices);
    api_reply(exchange, &body);
}

#define DIALECT(reader, ...)                                               \
    (&(const struct dialect){.size = sizeof(struct huggingface_inference), \
                             .read = (reader),                             \
                             .write = write_reply,                         \
                             .write_event = write_event,                   \
                             .add_headers = add_headers,                   \
                             __VA_ARGS__})

const struct api_route huggingface_root_route = {.write_error = huggingface_write_error,
                                                 .dialect =
                                                     DIALECT(read_root, .pooled = &huggingface_pooled_route)};
const struct api_route huggingface_generate_route = {
    .write_error = huggingface_write_error, .dialect = DIALECT(read_generate, .divert = openpipe_route_for)};
const struct api_route huggingface_stream_route = {.write_error = huggingface_write_error,
                                                   .dialect = DIALECT(read_generate_stream, .divert = NULL)};
const struct api_route huggingface_info_route = {.write_error = huggingface_write_error};
