/* vLLM's /v1/load_lora_adapter and /v1/unload_lora_adapter. An adapter is registered only after the shards
 * have run one token with it, so a broken one is refused here, and replaces nothing. */
#include <stdlib.h>

#include "base/log.h"
#include "coordinator/api/model_choice.h"
#include "coordinator/api/routes.h"

struct trial {
    struct api *api;
    struct http_exchange *exchange;
    struct adapter *adapter;
    bool may_replace;
    struct generation *generation;
    struct stop_set no_stops;
};

static bool read_text(const cJSON *body, const char *field, const char **text, struct api_error *error)
{
    *text = json_get_string(body, field);
    return (*text && **text) || FAIL(&error->error, "%s must be a string that is not empty", field);
}

static bool read_name(const struct api_input *input, const char *route, const char **name,
                      struct api_error *error)
{
    return model_choice_allows_paths(input->model, route, error) &&
           read_text(input->body, "lora_name", name, error) &&
           (!model_choice_is_reserved(input->model, *name) ||
            FAIL(&error->error, "lora_name is `%s`, which is the model's own name", *name));
}

static void reply_success(struct http_exchange *exchange, const char *name, const char *done)
{
    struct buffer body = {0};
    buffer_append_string(&body, "Success: LoRA adapter '");
    json_unpack_text(&body, name);
    buffer_printf(&body, "' %s successfully.", done);
    http_add_header(exchange, "Content-Type", "text/plain; charset=utf-8");
    http_add_header(exchange, "X-Content-Type-Options", "nosniff");
    api_reply(exchange, &body);
}

static void *open_adapter(const struct api_input *input, struct api_error *error)
{
    struct adapter_registry *registry = input->model->adapters;
    const char *name;
    const char *path;
    bool may_replace = false;
    if (!read_name(input, "/v1/load_lora_adapter", &name, error) ||
        !read_text(input->body, "lora_path", &path, error) ||
        !json_read_bool(input->body, "load_inplace", &may_replace, &error->error))
        return NULL;
    if (cJSON_IsTrue(json_get(input->body, "is_3d_lora_weight"))) {
        error_format(&error->error, "is_3d_lora_weight is not supported; leave it out");
        return NULL;
    }
    if (!may_replace && adapter_registry_has(registry, name)) {
        error_format(&error->error,
                     "the adapter `%s` has already been loaded; send load_inplace to replace it", name);
        return NULL;
    }
    struct adapter_failure failure;
    struct adapter *adapter = adapter_registry_open(registry, name, path, &failure);
    if (!adapter) {
        model_choice_explain(&failure, error);
        return NULL;
    }
    struct trial *trial = memory_new(1, sizeof *trial);
    *trial = (struct trial){.adapter = adapter, .may_replace = may_replace};
    return trial;
}

static void dispose(struct trial *trial)
{
    adapter_release(trial->adapter);
    free(trial);
}

static void on_client_left(void *context)
{
    struct trial *trial = context;
    if (trial->generation)
        engine_cancel(trial->generation);
    http_stream_end(trial->exchange);
    dispose(trial);
}

static void on_tried(void *context, const struct generation_event *event)
{
    struct trial *trial = context;
    struct adapter *adapter = trial->adapter;
    struct error error;
    if (event->failure) {
        api_reply_error(trial->exchange,
                        event->finish == FINISH_UNAVAILABLE ? HTTP_SERVUNAVAIL : HTTP_BADREQUEST,
                        event->failure);
    } else if (adapter_registry_enter(trial->api->model.adapters, adapter, ORIGIN_ROUTE, trial->may_replace,
                                      &error)) {
        log_info("loaded the adapter `%s` from %s", adapter->name, adapter->source);
        reply_success(trial->exchange, adapter->name, "added");
    } else {
        api_reply_error(trial->exchange, HTTP_BADREQUEST, error.message);
    }
    dispose(trial);
}

/* A trainer loads its adapters while the server is paused, and however many requests wait for them. */
static bool require_shards(const struct api *api, struct http_exchange *exchange)
{
    struct control_status status = control_status(api->engine);
    if (!status.is_unloaded)
        return (status.is_paused ? api_require_ready : api_require_room)(api, exchange);
    api_reply_error(exchange, HTTP_SERVUNAVAIL,
                    status.is_sleeping
                        ? "the server is asleep, and cannot try the adapter; call /wake_up first"
                        : status.refusal);
    return false;
}

static void try_adapter(struct api *api, struct http_exchange *exchange, void *prepared)
{
    struct trial *trial = prepared;
    trial->api = api;
    trial->exchange = exchange;
    if (http_client_left(exchange)) {
        on_client_left(trial);
    } else if (!require_shards(api, exchange)) {
        dispose(trial);
    } else {
        struct generation_request request = {
            .prompt = (const int32_t[]){0},
            .prompt_length = 1,
            .sampling = {.top_p = 1, .repetition_penalty = 1, .logprobs = SAMPLING_NO_LOGPROBS},
            .stops = &trial->no_stops,
            .adapter = trial->adapter,
            .is_trial = true,
        };
        http_on_client_left(exchange, on_client_left, trial);
        trial->generation = engine_generate(api->engine, &request, on_tried, trial);
    }
}

void adapter_routes_load(void *api, struct http_exchange *exchange)
{
    static const struct api_handler handler = {.prepare = open_adapter, .finish = try_adapter};
    api_handle(api, exchange, &handler);
}

static void *remove_adapter(const struct api_input *input, struct api_error *error)
{
    const char *name;
    if (!read_name(input, "/v1/unload_lora_adapter", &name, error))
        return NULL;
    if (adapter_registry_remove(input->model->adapters, name))
        return memory_duplicate_string(name);
    error->status = HTTP_NOTFOUND;
    error_format(&error->error,
                 "the adapter `%.200s` cannot be found; /v1/models lists those that are loaded", name);
    return NULL;
}

static void confirm_removal(struct api *api, struct http_exchange *exchange, void *name)
{
    (void)api;
    log_info("unloaded the adapter `%s`", (const char *)name);
    reply_success(exchange, name, "removed");
    free(name);
}

void adapter_routes_unload(void *api, struct http_exchange *exchange)
{
    static const struct api_handler handler = {.prepare = remove_adapter, .finish = confirm_removal};
    api_handle(api, exchange, &handler);
}
