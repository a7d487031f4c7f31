/* KServe's health and metadata. Its clients read health from the status alone. */
#include <stdlib.h>

#include "coordinator/api/model_choice.h"
#include "coordinator/api/routes.h"

static const struct {
    const char *name;
    const char *datatype;
} inputs[] = {
    {"prompt", "BYTES"},          {"system_message", "BYTES"}, {"chat_history", "BYTES"},
    {"max_new_tokens", "UINT32"}, {"temperature", "FP32"},     {"top_k", "UINT32"},
    {"random_seed", "UINT64"},    {"extra_params", "BYTES"},   {"prompt_images", "BYTES"},
};

static void reply_with(struct http_exchange *exchange, const char *text)
{
    struct buffer body = {0};
    buffer_append_string(&body, text);
    api_reply(exchange, &body);
}

/* Closes the object in `body`, and sends it. */
static void reply_readiness(const struct api *api, struct http_exchange *exchange, struct buffer *body)
{
    bool ready = api_can_serve(api);
    buffer_printf(body, ",\"ready\":%s}", ready ? "true" : "false");
    http_reply(exchange, ready ? HTTP_OK : HTTP_SERVUNAVAIL, body);
    buffer_free(body);
}

void kserve_server_metadata(void *api, struct http_exchange *exchange)
{
    (void)api;
    reply_with(exchange, "{\"name\":\"trireme\",\"version\":\"" TRIREME_VERSION
                         "\",\"extensions\":[\"binary_tensor_data\",\"generate\"]}");
}

void kserve_server_live(void *api, struct http_exchange *exchange)
{
    (void)api;
    reply_with(exchange, "{\"live\":true}");
}

void kserve_server_ready(void *api, struct http_exchange *exchange)
{
    struct buffer body = {0};
    buffer_append_string(&body, "{\"live\":true");
    reply_readiness(api, exchange, &body);
}

static void *copy_name(const struct api_input *input, struct api_error *error)
{
    (void)error;
    return memory_duplicate_string(input->chosen.name);
}

/* Takes ownership of `name`. */
static struct buffer open_model(char *name)
{
    struct buffer body = {0};
    buffer_append_string(&body, "{\"name\":");
    json_write_string(&body, name);
    free(name);
    return body;
}

/* An adapter is looked up on a worker. The served model is answered for at once, even while it loads. */
static void find_model(struct api *api, struct http_exchange *exchange, const struct api_handler *handler)
{
    struct served_model without_adapters = api->model;
    without_adapters.adapters = NULL;
    without_adapters.base_name = NULL;
    struct model_choice chosen = {0};
    struct api_error error;
    if (model_choice_by_path(&without_adapters, http_path_argument(exchange), &chosen, &error))
        handler->finish(api, exchange, memory_duplicate_string(chosen.name));
    else if (!api->model.adapters)
        api_reply_error(exchange, error.status, error.error.message);
    else if (api_require_ready(api, exchange))
        api_handle(api, exchange, handler);
}

static void reply_model_readiness(struct api *api, struct http_exchange *exchange, void *name)
{
    struct buffer body = open_model(name);
    reply_readiness(api, exchange, &body);
}

void kserve_model_ready(void *api, struct http_exchange *exchange)
{
    static const struct api_handler handler = {
        .prepare = copy_name, .finish = reply_model_readiness, .ignores_body = true};
    find_model(api, exchange, &handler);
}

static void reply_model_metadata(struct api *api, struct http_exchange *exchange, void *name)
{
    (void)api;
    struct buffer body = open_model(name);
    buffer_append_string(&body, ",\"versions\":[\"1\"],\"platform\":\"trireme\",\"inputs\":[");
    for (size_t i = 0; i < COUNT_OF(inputs); i++)
        buffer_printf(api_next_item(&body), "{\"name\":\"%s\",\"datatype\":\"%s\",\"shape\":[1]}",
                      inputs[i].name, inputs[i].datatype);
    buffer_append_string(&body,
                         "],\"outputs\":[{\"name\":\"text\",\"datatype\":\"BYTES\",\"shape\":[-1,-1]}]}");
    api_reply(exchange, &body);
}

void kserve_model_metadata(void *api, struct http_exchange *exchange)
{
    static const struct api_handler handler = {
        .prepare = copy_name, .finish = reply_model_metadata, .ignores_body = true};
    find_model(api, exchange, &handler);
}
