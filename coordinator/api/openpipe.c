/* The /generate of OpenPipe's LoRA worker. It shares its path with TGI's, and is recognized by its fields. */
#include <inttypes.h>

#include "coordinator/api/call.h"
#include "coordinator/api/fields.h"
#include "coordinator/api/model_choice.h"
#include "coordinator/api/routes.h"

#define DEFAULT_MAX_TOKENS 4096

static const struct field fields[] = {
    SWITCH("stream", IN_REQUEST(stream)),
    KNOWN("base_model"),
    KNOWN("lora_model"),
    KNOWN("model"),
    KNOWN("adapter_request"),
    KNOWN("prompt"),
    KNOWN("add_special_tokens"),
    {0},
};

static bool check_base(struct inference *inference, const cJSON *body, struct error *error)
{
    const struct served_model *model = inference->request.model;
    const char *name = "";
    if (!json_read_string(body, "base_model", &name, error))
        return false;
    if (!*name || model_choice_is_reserved(model, name) || strcmp(name, model->root) == 0)
        return true;
    inference->failure.status = HTTP_NOTFOUND;
    return FAIL(error, "base_model is `%.200s`; this server has `%s`", name,
                model->base_name ? model->base_name : model->names[0]);
}

static bool read_generate(struct inference *inference, const struct api_input *input, struct error *error)
{
    static const struct generation_config defaults = {.top_p = 1};
    struct request *request = &inference->request;
    const cJSON *prompt = json_get(input->body, "prompt");
    if (!check_base(inference, input->body, error) ||
        !model_choice_by_field(input->model, input->body, "lora_model", &request->chosen,
                               &inference->failure) ||
        !fields_read_all(request, fields, input->body, error))
        return false;
    if (!cJSON_IsString(prompt) || field_is_empty(prompt))
        return FAIL(error, "prompt must be a string that is not empty");
    if (request->max_tokens == REQUEST_UNSET && input->model->generation->max_new_tokens == 0) {
        request->max_tokens = DEFAULT_MAX_TOKENS;
        request->lowers_max_tokens = true;
    }
    return request_add_text(request, prompt, input->body, error) &&
           request_complete(request, &defaults, error);
}

static void open_reply(const struct inference *inference, struct buffer *out)
{
    buffer_printf(out, "{\"id\":\"%s\",\"choices\":[", inference->id);
}

static void end_choice(const struct choice *choice, struct buffer *out)
{
    buffer_printf(out, ",\"finish_reason\":%s}", choice_finish_json(choice));
}

static void write_reply(struct inference *inference, struct buffer *out)
{
    open_reply(inference, out);
    for (int32_t i = 0; !inference->request.stream && i < inference->request.choices; i++) {
        buffer_append_string(api_next_item(out), "{\"text\":");
        choice_write_text(&inference->choices[i], out);
        end_choice(&inference->choices[i], out);
    }
    buffer_printf(out, "],\"usage\":{\"prompt_tokens\":%" PRId64 ",\"completion_tokens\":%" PRId64 "}}",
                  inference->prompt_tokens, inference->completion_tokens);
}

static void write_event(struct inference *inference, struct choice *choice, struct buffer *out)
{
    size_t start = choice->newest_text;
    open_reply(inference, out);
    buffer_printf(out, "{\"index\":%d,\"text\":", choice->index);
    json_write_bytes(out, buffer_text(&choice->text) + start, choice->text.length - start);
    end_choice(choice, out);
    buffer_append_string(out, "]}");
}

const struct api_route *openpipe_route_for(const cJSON *body)
{
    static const struct dialect dialect = {.size = sizeof(struct inference),
                                           .read = read_generate,
                                           .write = write_reply,
                                           .write_event = write_event,
                                           .ends_with_done = true};
    static const struct api_route route = {.write_error = huggingface_write_error, .dialect = &dialect};
    return json_get(body, "lora_model") || json_get(body, "base_model") ? &route : NULL;
}
