/* vLLM's /inference/v1/generate: token ids in, and token ids out. */
#include <time.h>

#include "coordinator/api/fields.h"
#include "coordinator/api/openai_logprobs.h"
#include "coordinator/api/routes.h"

struct token_inference {
    struct openai_inference openai;
    bool has_opened; /* a stream has sent its first chunk */
};

#define OWN(member) offsetof(struct token_inference, openai.member)

static const struct field request_fields[] = {
    CUSTOM("request_id", field_read_request_id),
    CUSTOM("cache_salt", field_read_cache_salt),
    INTEGER("priority", IN_REQUEST(generation.priority), INT32_MIN, INT32_MAX),
    SWITCH("stream", IN_REQUEST(stream)),
    CUSTOM("stream_options", openai_read_stream_options),
    SWITCH("return_token_ids", OWN(return_token_ids)),
    REFUSED("output_mode", "\"tokens\""),
    REFUSED("features", NULL),
    REFUSED("content_parts", NULL),
    REFUSED("kv_transfer_params", NULL),
    REFUSED("ec_transfer_params", NULL),
    {0},
};

/* Those that are only known say how vLLM's own processes pass the output around. */
static const struct field sampling_fields[] = {
    LOGPROBS("logprobs", IN_REQUEST(logprobs)),
    LOGPROBS("prompt_logprobs", OWN(prompt_logprobs)),
    CUSTOM("logprob_token_ids", field_read_listed),
    KNOWN("structured_outputs"),
    KNOWN("detokenize"),
    KNOWN("spaces_between_special_tokens"),
    KNOWN("output_kind"),
    KNOWN("output_text_buffer_length"),
    KNOWN("flat_logprobs"),
    KNOWN("skip_clone"),
    KNOWN("stream_interval"),
    KNOWN("routed_experts_prompt_start"),
    {0},
};

static bool read_format(struct request *request, const cJSON *parameters, struct error *error)
{
    struct answer_form form = {.model = request->model};
    bool ok = answer_form_read_extensions(&form, parameters, error) &&
              output_format_make(&request->format, &form, NULL, &request->start, error);
    answer_form_free(&form);
    return ok;
}

/* As in vLLM, the model's own sampling defaults do not apply here. */
static bool read_generate(struct inference *inference, const struct api_input *input, struct error *error)
{
    static const struct generation_config defaults = {.temperature = 1, .top_p = 1};
    struct openai_inference *self = (struct openai_inference *)inference;
    struct request *request = &inference->request;
    const cJSON *ids = json_get(input->body, "token_ids");
    const cJSON *parameters = json_get(input->body, "sampling_params");
    if (!cJSON_IsArray(ids) || !ids->child)
        return FAIL(error, "token_ids must be a list of token ids that is not empty");
    self->prompt_logprobs = SAMPLING_NO_LOGPROBS;
    self->tokens_as_ids = !request->model->tokenizer;
    if (!fields_read_table(request, request_fields, input->body, error) ||
        !fields_read_all(request, sampling_fields, parameters, error))
        return false;
    if (request->listed.count > 0)
        request->logprobs = 0;
    request->prompt_logprobs = self->prompt_logprobs;
    request->lists_versions = true;
    if (request->model->options.force_usage)
        self->include_usage = self->continuous_usage = true;
    return request_add_ids(request, ids, error) && read_format(request, parameters, error) &&
           request_complete(request, &defaults, error);
}

/* Leaves the object open. A `rank` of 0 is unknown. */
static void open_logprob(struct token_logprob pair, int32_t rank, struct buffer *out)
{
    buffer_printf(api_next_item(out), "{\"token_id\":%d,\"logprob\":", pair.token);
    api_write_logprob(out, pair.logprob);
    if (rank)
        buffer_printf(out, ",\"rank\":%d", rank);
    else
        buffer_append_string(out, ",\"rank\":null");
}

/* The sampled token leads its list of alternatives, and does not stand there twice. */
static void write_logprobs(const struct choice *choice, const struct output_token *token, struct buffer *out)
{
    bool is_ranked = choice->inference->request.listed.count == 0;
    int32_t rank = 0;
    for (int32_t i = 0; is_ranked && i < token->top.count; i++)
        rank = choice->top.items[token->top.first + i].token == token->chosen.token ? i + 1 : rank;
    open_logprob(token->chosen, rank, out);
    buffer_append_string(out, ",\"top_logprobs\":[");
    open_logprob(token->chosen, rank, out);
    for (int32_t i = 0; i < token->top.count; i++) {
        struct token_logprob other = choice->top.items[token->top.first + i];
        if (other.token == token->chosen.token)
            continue;
        buffer_append_byte(out, '}');
        open_logprob(other, is_ranked ? i + 1 : 0, out);
    }
    buffer_append_string(out, "}]}");
}

/* Writes the choice's tokens from `first` on. */
static void write_choice(const struct choice *choice, size_t first, struct buffer *out)
{
    buffer_printf(api_next_item(out), "{\"index\":%d,\"token_ids\":[", choice->index);
    for (size_t i = first; i < choice->tokens.count; i++)
        buffer_printf(api_next_item(out), "%d", choice->tokens.items[i].chosen.token);
    if (choice->inference->request.logprobs == SAMPLING_NO_LOGPROBS) {
        buffer_append_string(out, "],\"logprobs\":null");
    } else {
        buffer_append_string(out, "],\"logprobs\":{\"content\":[");
        for (size_t i = first; i < choice->tokens.count; i++)
            write_logprobs(choice, &choice->tokens.items[i], out);
        buffer_append_string(out, "]}");
    }
    choice_write_versions(choice, out);
    openai_write_stop_reason(choice, out);
    buffer_printf(out, ",\"finish_reason\":%s}", choice_finish_json(choice));
}

/* Leaves the list of choices open. Of a stream's chunks, only the first has what is said of the prompt. */
static void open_reply(struct token_inference *self, struct buffer *out)
{
    const struct request *request = &self->openai.inference.request;
    buffer_printf(
        out, "{\"request_id\":\"generate-tokens-%s\",\"output_mode\":\"tokens\",\"created\":%lld,\"model\":",
        self->openai.inference.id, (long long)time(NULL));
    json_write_string(out, request_model_name(request));
    if (!self->has_opened && self->openai.return_token_ids) {
        buffer_append_string(out, ",\"prompt_token_ids\":");
        api_write_token_ids(out, &request->prompts.items->tokens);
    }
    if (!self->has_opened && request->prompt_logprobs != SAMPLING_NO_LOGPROBS) {
        buffer_append_string(out, ",\"prompt_logprobs\":");
        openai_write_prompt_logprobs(&self->openai, request->prompts.items, out);
    }
    self->has_opened = true;
    buffer_append_string(out, ",\"choices\":[");
}

static void write_event(struct inference *inference, struct choice *choice, struct buffer *out)
{
    struct token_inference *self = (struct token_inference *)inference;
    open_reply(self, out);
    write_choice(choice, choice->tokens.count - (choice->finish != FINISH_ABORTED), out);
    if (self->openai.continuous_usage)
        openai_close_with_usage(inference, out);
    else
        buffer_append_string(out, "]}");
}

static void write_reply(struct inference *inference, struct buffer *out)
{
    struct token_inference *self = (struct token_inference *)inference;
    if (inference->request.stream && !self->openai.include_usage)
        return;
    open_reply(self, out);
    for (int32_t i = 0; !inference->request.stream && i < inference->request.choices; i++)
        write_choice(&inference->choices[i], 0, out);
    openai_close_with_usage(inference, out);
}

const struct api_route token_generate_route = {
    .write_error = openai_write_error,
    .dialect = &(const struct dialect){.size = sizeof(struct token_inference),
                                       .read = read_generate,
                                       .write = write_reply,
                                       .write_event = write_event,
                                       .release = openai_release,
                                       .ends_with_done = true}};
