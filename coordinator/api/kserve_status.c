/* KServe's health and metadata. Its clients read health from the status alone. */
#include "coordinator/api/routes.h"

static const struct {
    const char *name;
    const char *datatype;
} inputs[] = {
    {"prompt", "BYTES"},          {"system_message", "BYTES"}, {"chat_history", "BYTES"},
    {"max_new_tokens", "UINT32"}, {"temperature", "FP32"},     {"top_k", "UINT32"},
    {"random_seed", "UINT64"},    {"extra_params", "BYTES"},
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

/* Opens an object with the name of the path's model, or else answers 404. */
static bool open_model(const struct api *api, struct http_exchange *exchange, struct buffer *body)
{
    struct api_error error;
    const char *name = api_find_model(&api->model, http_path_argument(exchange), &error);
    if (!name) {
        api_reply_error(exchange, error.status, error.error.message);
        return false;
    }
    buffer_append_string(body, "{\"name\":");
    json_write_string(body, name);
    return true;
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

void kserve_model_ready(void *api, struct http_exchange *exchange)
{
    struct buffer body = {0};
    if (open_model(api, exchange, &body))
        reply_readiness(api, exchange, &body);
}

void kserve_model_metadata(void *api, struct http_exchange *exchange)
{
    struct buffer body = {0};
    if (!open_model(api, exchange, &body))
        return;
    buffer_append_string(&body, ",\"versions\":[\"1\"],\"platform\":\"trireme\",\"inputs\":[");
    for (size_t i = 0; i < COUNT_OF(inputs); i++)
        buffer_printf(api_next_item(&body), "{\"name\":\"%s\",\"datatype\":\"%s\",\"shape\":[1]}",
                      inputs[i].name, inputs[i].datatype);
    buffer_append_string(&body,
                         "],\"outputs\":[{\"name\":\"text\",\"datatype\":\"BYTES\",\"shape\":[-1,-1]}]}");
    api_reply(exchange, &body);
}
