/* KServe v2 over REST: `infer`, with the tensors of Instill's chat schema, and the generate extension. */
#include <endian.h>
#include <inttypes.h>

#include "coordinator/api/call.h"
#include "coordinator/api/fields.h"
#include "coordinator/api/kserve_tensors.h"
#include "coordinator/api/message_content.h"
#include "coordinator/api/routes.h"
#include "coordinator/api/tgi_tokens.h"

#define INFER_MAX_TOKENS 100
#define GENERATE_MAX_TOKENS 20
#define MAX_ID_BYTES 1024
#define HTTP_UNPROCESSABLE 422

struct kserve_inference {
    struct inference inference;
    struct buffer opening; /* the members that every reply and event starts with */
    bool binary_output;
    size_t json_length; /* of a binary reply */
    bool details;
    bool exclude_input;
};

#define OWN(member) offsetof(struct kserve_inference, member)

static int write_error(struct buffer *out, int status, const char *message)
{
    buffer_append_string(out, "{\"error\":");
    json_write_string(out, message);
    buffer_append_byte(out, '}');
    return status;
}

static int write_generate_error(struct buffer *out, int status, const char *message)
{
    return write_error(out, status == HTTP_BADREQUEST ? HTTP_UNPROCESSABLE : status, message);
}

static bool read_id(struct kserve_inference *self, const cJSON *body, struct error *error)
{
    const cJSON *id = json_get(body, "id");
    buffer_append_string(&self->opening, "{\"model_name\":");
    json_write_string(&self->opening, self->inference.request.chosen.name);
    buffer_append_string(&self->opening, ",\"model_version\":\"1\",\"id\":");
    if (id)
        json_write_value(&self->opening, id);
    else
        buffer_printf(&self->opening, "\"%s\"", self->inference.id);
    self->inference.body_id = id && cJSON_IsString(id) ? memory_duplicate_string(id->valuestring) : NULL;
    return !id || (cJSON_IsString(id) && strlen(id->valuestring) <= MAX_ID_BYTES) ||
           FAIL(error, "id must be a string of at most %d bytes", MAX_ID_BYTES);
}

static void release(struct inference *inference)
{
    buffer_free(&((struct kserve_inference *)inference)->opening);
}

/* A tensor that holds JSON as text. `*value` is NULL if it is absent or empty. */
static bool parse_text(const struct request *request, const cJSON *values, const char *name, cJSON **value,
                       struct error *error)
{
    const char *packed = "";
    if (!json_read_string(values, name, &packed, error))
        return false;
    *value = *packed ? api_parse(request->model, packed, strlen(packed), error) : NULL;
    if (*packed && !*value)
        error_prefix(error, "%s", name);
    return !*packed || *value;
}

/* Instill's 0 means no seed. */
static bool read_random_seed(struct request *request, const cJSON *value, struct error *error)
{
    return cJSON_GetNumberValue(value) == 0 || field_read_seed(request, value, error);
}

static const struct field infer_fields[] = {
    INTEGER("max_new_tokens", IN_REQUEST(max_tokens), 1, INT32_MAX),
    INTEGER("num_return_sequences", IN_REQUEST(choices), 1, API_HIGHEST_CHOICES),
    CUSTOM("random_seed", read_random_seed),
    SWITCH("binary_data_output", OWN(binary_output)),
    KNOWN("prompt"),
    KNOWN("system_message"),
    KNOWN("chat_history"),
    KNOWN("prompt_images"),
    KNOWN("extra_params"),
    {0},
};

static bool read_infer_fields(struct request *request, const cJSON *body, const cJSON *values,
                              struct error *error)
{
    cJSON *extra = NULL;
    bool ok = parse_text(request, values, "extra_params", &extra, error) &&
              (!extra || cJSON_IsObject(extra) || FAIL(error, "extra_params must hold a JSON object")) &&
              fields_read_all(request, infer_fields, json_get(body, "parameters"), error) &&
              fields_read_all(request, infer_fields, values, error) &&
              fields_read_all(request, infer_fields, extra, error);
    cJSON_Delete(extra);
    return ok;
}

/* The user's turn: the images of the prompt_images tensor, and then the prompt. */
static bool add_prompt(struct conversation *conversation, const struct request *request, const cJSON *values,
                       const char *prompt, struct error *error)
{
    cJSON *images = NULL;
    bool ok =
        parse_text(request, values, "prompt_images", &images, error) &&
        (field_is_empty(images) ||
         ((request->model->images || FAIL(error, "prompt_images: this model takes only text, not images")) &&
          (cJSON_IsArray(images) || FAIL(error, "prompt_images must hold a JSON list of images"))));
    if (ok && (*prompt || !field_is_empty(images)))
        conversation_begin(conversation, "user");
    for (const cJSON *image = images ? images->child : NULL; ok && image; image = image->next)
        ok = conversation_add_image(conversation, message_content_image_source(image), error);
    conversation_add_text(conversation, prompt);
    conversation_end(conversation);
    cJSON_Delete(images);
    return ok;
}

static bool read_conversation(struct request *request, const cJSON *values, struct error *error)
{
    const char *prompt = "";
    const char *system = "";
    cJSON *history = NULL;
    if (!json_read_string(values, "prompt", &prompt, error) ||
        !json_read_string(values, "system_message", &system, error) ||
        !parse_text(request, values, "chat_history", &history, error))
        return false;
    bool alone = field_is_empty(history);
    bool ok =
        (alone || cJSON_IsArray(history) || FAIL(error, "chat_history must hold a JSON list of messages")) &&
        (*prompt || !alone || FAIL(error, "prompt is missing or empty"));

    struct conversation conversation;
    conversation_init(&conversation, request->model);
    if (*system) {
        conversation_begin(&conversation, "system");
        conversation_add_text(&conversation, system);
    }
    size_t index = 0;
    for (const cJSON *message = history ? history->child : NULL; ok && message;
         message = message->next, index++)
        if (!(ok = conversation_add_copy(&conversation, message, error)))
            error_prefix(error, "chat_history[%zu]", index);
    ok = ok && add_prompt(&conversation, request, values, prompt, error);
    bool raw = alone && !*system && !request->model->chat_template && conversation.images.list.count == 0;
    ok = ok && (raw ? request_add_text(request, json_get(values, "prompt"), NULL, error)
                    : request_add_chat(request, &conversation, error));
    conversation_free(&conversation);
    cJSON_Delete(history);
    return ok;
}

static bool read_outputs(struct kserve_inference *self, const cJSON *outputs, struct error *error)
{
    if (outputs && !cJSON_IsArray(outputs))
        return FAIL(error, "outputs must be a list");
    for (const cJSON *output = outputs ? outputs->child : NULL; output; output = output->next) {
        const char *name = json_get_string(output, "name");
        const cJSON *parameters = json_get(output, "parameters");
        if (!name || strcmp(name, "text") != 0)
            return FAIL(error, "outputs asks for %.100s; the only output is text", name ? name : "no name");
        if (json_get(parameters, "shared_memory_region") || json_get(parameters, "classification"))
            return FAIL(error, "shared_memory_region and classification are not supported; leave them out");
        if (!json_read_bool(parameters, "binary_data", &self->binary_output, error))
            return false;
    }
    return true;
}

/* A default max_tokens that does not fit is lowered, since the client did not choose it. */
static void default_max_tokens(struct request *request, int32_t count)
{
    request->lowers_max_tokens = request->max_tokens == REQUEST_UNSET;
    if (request->lowers_max_tokens && request->model->generation->max_new_tokens == 0)
        request->max_tokens = count;
}

static bool read_infer(struct inference *inference, const struct api_input *input, struct error *error)
{
    static const struct generation_config defaults = {.temperature = 0.8, .top_p = 0.95, .top_k = 1};
    struct kserve_inference *self = (struct kserve_inference *)inference;
    struct request *request = &inference->request;
    request->limit_name = "max_new_tokens";
    cJSON *values = kserve_read_tensors(input, error);
    bool ok = values && read_id(self, input->body, error) &&
              read_infer_fields(request, input->body, values, error) &&
              read_outputs(self, json_get(input->body, "outputs"), error) &&
              read_conversation(request, values, error);
    cJSON_Delete(values);
    default_max_tokens(request, INFER_MAX_TOKENS);
    return ok && request_complete(request, &defaults, error);
}

static void write_infer(struct inference *inference, struct buffer *out)
{
    struct kserve_inference *self = (struct kserve_inference *)inference;
    int32_t count = inference->request.choices;
    buffer_printf(out, "%s,\"outputs\":[{\"name\":\"text\",\"datatype\":\"BYTES\",\"shape\":[1,%d],",
                  self->opening.data, count);
    if (!self->binary_output) {
        buffer_append_string(out, "\"data\":[");
        for (int32_t i = 0; i < count; i++)
            choice_write_text(&inference->choices[i], api_next_item(out));
        buffer_append_string(out, "]}]}");
        return;
    }
    struct buffer bytes = {0};
    for (int32_t i = 0; i < count; i++) {
        const struct buffer *text = &inference->choices[i].text;
        buffer_append(&bytes, &(uint32_t){htole32((uint32_t)text->length)}, sizeof(uint32_t));
        buffer_append(&bytes, text->data, text->length);
    }
    buffer_printf(out, "\"parameters\":{\"binary_data_size\":%zu}}]}", bytes.length);
    self->json_length = out->length;
    buffer_append(out, bytes.data, bytes.length);
    buffer_free(&bytes);
}

static void add_infer_headers(const struct inference *inference, struct http_exchange *exchange)
{
    const struct kserve_inference *self = (const struct kserve_inference *)inference;
    if (!self->binary_output)
        return;
    http_add_header(exchange, "Content-Type", "application/octet-stream");
    http_add_header(exchange, "Inference-Header-Content-Length", "%zu", self->json_length);
}

static const struct field generate_fields[] = {
    INTEGER("max_new_tokens", IN_REQUEST(max_tokens), 1, INT32_MAX),
    SWITCH("details", OWN(details)),
    SWITCH("exclude_input_in_output", OWN(exclude_input)),
    KNOWN("id"),
    KNOWN("model"),
    KNOWN("adapter_request"),
    KNOWN("text_input"),
    KNOWN("parameters"),
    KNOWN("add_special_tokens"),
    KNOWN("stream"), /* the route decides */
    {0},
};

/* Parameters may stand at the top level too. */
static bool read_generate(struct inference *inference, const struct api_input *input, struct error *error)
{
    struct kserve_inference *self = (struct kserve_inference *)inference;
    struct request *request = &inference->request;
    const cJSON *text = json_get(input->body, "text_input");
    const cJSON *parameters = json_get(input->body, "parameters");
    self->exclude_input = true;
    if (!read_id(self, input->body, error) ||
        !fields_read_all(request, generate_fields, input->body, error) ||
        !fields_read_all(request, generate_fields, parameters, error))
        return false;
    if (!cJSON_IsString(text) || field_is_empty(text))
        return FAIL(error, "text_input must be a string that is not empty");
    if (request->choices > 1)
        return FAIL(error, "n is %d, but a reply has one text_output; use infer", request->choices);
    request->echo = !self->exclude_input;
    request->logprobs = self->details ? 0 : SAMPLING_NO_LOGPROBS;
    default_max_tokens(request, GENERATE_MAX_TOKENS);
    return request_add_text(request, text,
                            json_get(parameters, "add_special_tokens") ? parameters : input->body, error) &&
           request_complete(request, input->model->generation, error);
}

static bool read_generate_stream(struct inference *inference, const struct api_input *input,
                                 struct error *error)
{
    inference->request.stream = true;
    return read_generate(inference, input, error);
}

static void write_generate(struct inference *inference, struct buffer *out)
{
    const struct kserve_inference *self = (const struct kserve_inference *)inference;
    if (inference->request.stream)
        return;
    buffer_printf(out, "%s,\"text_output\":", self->opening.data);
    choice_write_text(inference->choices, out);
    if (self->details) {
        buffer_printf(out, ",\"details\":{\"finish_reason\":\"%s\",\"logprobs\":",
                      tgi_finish_reason(inference->choices));
        tgi_write_tokens(inference->choices, out);
        buffer_append_byte(out, '}');
    }
    buffer_append_byte(out, '}');
}

/* In the schema `details` needs a finish reason, so earlier events carry their token outside it. */
static void write_event(struct inference *inference, struct choice *choice, struct buffer *out)
{
    const struct kserve_inference *self = (const struct kserve_inference *)inference;
    size_t start = choice->newest_text;
    buffer_printf(out, "%s,\"text_output\":", self->opening.data);
    if (choice->tokens.count == (choice->finish == FINISH_ABORTED ? 0 : 1)) /* its first event */
        choice_write_text(choice, out);
    else
        json_write_bytes(out, buffer_text(&choice->text) + start, choice->text.length - start);
    if (self->details) {
        buffer_append_string(out, ",\"token\":");
        tgi_write_newest_token(choice, out);
    }
    if (self->details && choice->finish != FINISH_NONE) {
        buffer_printf(out, ",\"details\":{\"finish_reason\":\"%s\",\"token\":", tgi_finish_reason(choice));
        tgi_write_newest_token(choice, out);
        buffer_append_byte(out, '}');
    }
    buffer_append_byte(out, '}');
}

#define DIALECT(reader, writer, headers)                              \
    (&(const struct dialect){.size = sizeof(struct kserve_inference), \
                             .read = (reader),                        \
                             .write = (writer),                       \
                             .write_event = write_event,              \
                             .add_headers = (headers),                \
                             .release = release})

const struct api_route kserve_infer_route = {.write_error = write_error,
                                             .dialect = DIALECT(read_infer, write_infer, add_infer_headers)};
const struct api_route kserve_generate_route = {.write_error = write_generate_error,
                                                .dialect = DIALECT(read_generate, write_generate, NULL)};
const struct api_route kserve_stream_route = {.write_error = write_generate_error,
                                              .dialect = DIALECT(read_generate_stream, write_generate, NULL)};
const struct api_route kserve_status_route = {.write_error = write_error};
