/* The admin routes that replace the weights, and name their version. */
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "coordinator/api/admin.h"
#include "hub/hub.h"
#include "model/same_model.h"

#define MAX_VERSION_BYTES 256

struct update_call {
    struct api *api;
    struct http_exchange *exchange;
    struct weight_update update;
    char version[MAX_VERSION_BYTES + 1];
    int32_t paused_requests;
    double began_at;
};

/* SGLang's shape, for a success too. */
static void write_outcome(struct buffer *out, bool success, const char *message, int32_t paused_requests)
{
    buffer_printf(out, "{\"success\":%s,\"message\":", success ? "true" : "false");
    json_write_string(out, message);
    buffer_printf(out, ",\"num_paused_requests\":%d", paused_requests);
}

static int write_error(struct buffer *out, int status, const char *message)
{
    write_outcome(out, false, message, 0);
    buffer_append_byte(out, '}');
    return status;
}

const struct api_route admin_update_route = {.write_error = write_error};

/* Leaves `version` empty if the member is absent. Trainers often send the number of their step. */
static bool read_version(const cJSON *body, const char *name, char version[MAX_VERSION_BYTES + 1],
                         struct error *error)
{
    const cJSON *value = json_get(body, name);
    int64_t number;
    if (!value)
        return true;
    if (json_to_integer(value, &number))
        return snprintf(version, MAX_VERSION_BYTES + 1, "%lld", (long long)number);
    size_t length = cJSON_IsString(value) ? strlen(value->valuestring) : 0;
    if (length == 0 || length > MAX_VERSION_BYTES)
        return FAIL(error, "%s must be a string of 1 to %d bytes", name, MAX_VERSION_BYTES);
    memcpy(version, value->valuestring, length + 1);
    return true;
}

static bool check_load_format(const cJSON *body, struct error *error)
{
    const char *format = "auto";
    return json_read_string(body, "load_format", &format, error) &&
           (strcmp(format, "auto") == 0 || strcmp(format, "safetensors") == 0 ||
            FAIL(error, "load_format %.40s is not supported; leave it out, or send auto or safetensors",
                 format));
}

static bool check_config(const struct served_model *model, const char *folder, struct error *error)
{
    const struct link_setup *setup = model->setup;
    if (setup->options.load_format == LOAD_DUMMY && json_get(model->config, "quantization_config"))
        return FAIL(error,
                    "this server has dummy weights in place of quantized ones, and cannot take others");
    return same_model_check(model->config, folder, model->config_overrides, &setup->model.quantization,
                            error);
}

/* The config comes first, so that another model is refused before its weights are downloaded. */
static bool find_weights(const struct served_model *model, const char *path, const char *revision,
                         struct link_weights *weights, struct error *error)
{
    char *first = hub_resolve(path, revision, HUB_CONFIG | HUB_OR_ADAPTER, error);
    bool ok = first &&
              (!hub_holds_adapter(first) ||
               FAIL(error, "%s is an adapter; load it with /v1/load_lora_adapter", path)) &&
              check_config(model, first, error);
    free(first);
    char *folder = ok ? hub_resolve(path, revision, HUB_CONFIG | HUB_WEIGHTS, error) : NULL;
    if (!folder)
        return false;
    *weights =
        (struct link_weights){.config_hash = file_hash(folder, "config.json"), .load_format = LOAD_AUTO};
    snprintf(weights->folder, sizeof weights->folder, "%s", folder);
    if (!file_is_folder(path))
        snprintf(weights->repository, sizeof weights->repository, "%s", path);
    free(folder);
    return true;
}

/* `flush_cache` is not read: no KV of the old weights is ever used again. */
static void *read_update(const struct api_input *input, struct api_error *failure)
{
    const cJSON *body = input->body;
    struct error *error = &failure->error;
    struct update_call *call = memory_new(1, sizeof *call);
    const char *path = json_get_string(body, "model_path");
    const char *revision = NULL;
    call->began_at = clock_seconds();
    if (((path && *path) || FAIL(error, "model_path must be a folder or a hub id")) &&
        json_read_string(body, "revision", &revision, error) && check_load_format(body, error) &&
        read_version(body, "weight_version", call->version, error) &&
        json_read_bool(body, "abort_all_requests", &call->update.aborts_requests, error) &&
        json_read_bool(body, "keep_pause", &call->update.stays_paused, error) &&
        find_weights(input->model, path, revision, &call->update.weights, error)) {
        call->update.version = *call->version ? call->version : NULL;
        return call;
    }
    free(call);
    return NULL;
}

static void on_updated(void *context, const char *failure)
{
    struct update_call *call = context;
    struct control_status status = control_status(call->api->engine);
    enum engine_state state = engine_state(call->api->engine);
    if (failure) {
        log_warning("the weights in %s were not taken: %s", call->update.weights.folder, failure);
        api_reply_error(call->exchange,
                        state == ENGINE_WITHOUT_WEIGHTS ? HTTP_INTERNAL
                        : state == ENGINE_STOPPED       ? HTTP_SERVUNAVAIL
                                                        : HTTP_BADREQUEST,
                        failure);
        free(call);
        return;
    }
    log_info("%s the weights in %s as version %s, in %.2f s", status.is_unloaded ? "checked" : "loaded",
             call->update.weights.folder, status.version, clock_seconds() - call->began_at);
    struct buffer body = {0};
    write_outcome(&body, true,
                  status.is_unloaded ? "The weights have been checked, and will be loaded on waking."
                                     : "The weights have been updated.",
                  call->paused_requests);
    buffer_append_string(&body, ",\"weight_version\":");
    json_write_string(&body, status.version);
    buffer_append_byte(&body, '}');
    api_reply(call->exchange, &body);
    free(call);
}

static void begin_update(struct api *api, struct http_exchange *exchange, void *prepared)
{
    struct update_call *call = prepared;
    call->api = api;
    call->exchange = exchange;
    call->paused_requests = call->update.aborts_requests ? 0 : control_count_requests(api->engine);
    if (!api_require_ready(api, exchange)) {
        free(call);
        return;
    }
    struct error error;
    if (!control_update(api->engine, &call->update, (struct control_waiter){on_updated, call}, &error)) {
        api_reply_error(exchange, HTTP_CONFLICT, error.message);
        free(call);
    }
}

void admin_update_weights(void *api, struct http_exchange *exchange)
{
    static const struct api_handler handler = {
        .prepare = read_update, .finish = begin_update, .may_download = true};
    api_handle(api, exchange, &handler);
}

static void *read_new_version(const struct api_input *input, struct api_error *error)
{
    char version[MAX_VERSION_BYTES + 1] = "";
    bool ok = read_version(input->body, "new_version", version, &error->error) &&
              (*version || FAIL(&error->error, "new_version is missing"));
    return ok ? memory_duplicate_string(version) : NULL;
}

static void set_version(struct api *api, struct http_exchange *exchange, void *version)
{
    control_set_version(api->engine, version);
    struct buffer body = {0};
    buffer_append_string(&body, "{\"success\":true,\"new_version\":");
    json_write_string(&body, version);
    buffer_append_byte(&body, '}');
    api_reply(exchange, &body);
    free(version);
}

void admin_update_version(void *api, struct http_exchange *exchange)
{
    static const struct api_handler handler = {.prepare = read_new_version, .finish = set_version};
    api_handle(api, exchange, &handler);
}

void admin_weight_info(void *api, struct http_exchange *exchange)
{
    struct buffer body = {0};
    buffer_append_string(&body, "{\"weight_version\":");
    json_write_string(&body, control_status(((struct api *)api)->engine).version);
    buffer_append_byte(&body, '}');
    api_reply(exchange, &body);
}

void admin_refuse_transfer(void *api, struct http_exchange *exchange)
{
    (void)api;
    api_reply_error(exchange, HTTP_NOTIMPLEMENTED,
                    "weight transfer over NCCL is not supported; save the weights and call "
                    "/update_weights_from_disk, or send an adapter by /v1/load_lora_adapter");
}
