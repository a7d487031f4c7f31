#include "coordinator/api/api.h"

#include <stdlib.h>
#include <sys/random.h>

static const struct http_route routes[] = {
    {EVHTTP_REQ_POST, "/v1/chat/completions", openai_chat_completions},
    {EVHTTP_REQ_POST, "/v1/completions", openai_completions},
    {EVHTTP_REQ_GET, "/v1/models", status_models},
    {EVHTTP_REQ_POST, "/tokenize", tokens_tokenize},
    {EVHTTP_REQ_POST, "/detokenize", tokens_detokenize},
    {EVHTTP_REQ_GET, "/health", status_health},
    {EVHTTP_REQ_GET, "/cluster", status_cluster},
    {EVHTTP_REQ_GET, "/version", status_version},
};

struct http_site api_site(struct api *api)
{
    return (struct http_site){routes, COUNT_OF(routes), api_reply_error, api};
}

void api_write_error(struct buffer *out, int status, const char *message)
{
    buffer_append_string(out, "{\"error\":{\"message\":");
    json_write_string(out, message);
    buffer_printf(out, ",\"type\":\"%s\",\"param\":null,\"code\":%s}",
                  status >= 500 ? "server_error" : "invalid_request_error",
                  status == HTTP_NOTFOUND ? "\"not_found\"" : "null");
    /* Clients written for ms-swift and older vLLM look at the top level. */
    buffer_append_string(out, ",\"object\":\"error\",\"message\":");
    json_write_string(out, message);
    buffer_append_byte(out, '}');
}

void api_reply_error(struct http_exchange *exchange, int status, const char *message)
{
    struct buffer body = {0};
    api_write_error(&body, status, message);
    http_reply(exchange, status, &body);
    buffer_free(&body);
}

void api_reply(struct http_exchange *exchange, struct buffer *body)
{
    http_reply(exchange, HTTP_OK, body);
    buffer_free(body);
}

bool api_require_ready(const struct api *api, struct http_exchange *exchange)
{
    if (engine_report(api->engine))
        return true;
    api_reply_error(exchange, HTTP_SERVUNAVAIL,
                    api->model.max_context ? "the server is shutting down"
                                           : "the model is still loading; try again shortly");
    return false;
}

uint64_t api_random(void)
{
    uint64_t bits;
    CHECK(getrandom(&bits, sizeof bits, 0) == sizeof bits);
    return bits;
}

struct job {
    struct api *api;
    struct http_exchange *exchange;
    const struct api_handler *handler;
    struct buffer body;
    void *prepared;
    struct api_error error;
};

static bool check_model(const struct served_model *model, const cJSON *body, struct api_error *error)
{
    const char *name = "";
    if (!json_read_string(body, "model", &name, &error->error))
        return false;
    for (int32_t i = 0; *name && i < model->name_count; i++)
        if (strcmp(name, model->names[i]) == 0)
            return true;
    if (!*name)
        return true;
    error->status = HTTP_NOTFOUND;
    return FAIL(&error->error, "the model `%.200s` does not exist; this server has `%s`", name,
                model->names[0]);
}

static void prepare_job(void *context)
{
    struct job *job = context;
    cJSON *body = json_parse(job->body.data, job->body.length, &job->error.error);
    buffer_free(&job->body);
    if (body && !cJSON_IsObject(body))
        error_format(&job->error.error, "the request's body must be a JSON object");
    else if (body && check_model(&job->api->model, body, &job->error))
        job->prepared = job->handler->prepare(&job->api->model, body, &job->error);
    cJSON_Delete(body);
}

static void finish_job(void *context)
{
    struct job *job = context;
    if (job->prepared)
        job->handler->finish(job->api, job->exchange, job->prepared);
    else
        api_reply_error(job->exchange, job->error.status, job->error.error.message);
    free(job);
}

void api_handle(struct api *api, struct http_exchange *exchange, const struct api_handler *handler)
{
    if (!api_require_ready(api, exchange))
        return;
    struct job *job = memory_new(1, sizeof *job);
    *job =
        (struct job){.api = api, .exchange = exchange, .handler = handler, .error.status = HTTP_BADREQUEST};
    http_take_body(exchange, &job->body);
    workers_submit(api->workers, prepare_job, finish_job, job);
}
