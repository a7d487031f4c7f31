#include "coordinator/api/api.h"

#include <math.h>
#include <stdlib.h>
#include <sys/random.h>

#include "coordinator/api/routes.h"

/* What OpenAI sends for a token that cannot occur. */
#define LOWEST_LOGPROB (-9999.0F)

static const struct api_route *route_of(const struct http_exchange *exchange)
{
    return http_route_of(exchange) ? http_route_of(exchange)->data : NULL;
}

int api_write_error(const struct http_exchange *exchange, struct buffer *out, int status, const char *message)
{
    return (route_of(exchange) ? route_of(exchange)->write_error : openai_write_error)(out, status, message);
}

void api_reply_error(struct http_exchange *exchange, int status, const char *message)
{
    struct buffer body = {0};
    status = api_write_error(exchange, &body, status, message);
    http_reply(exchange, status, &body);
    buffer_free(&body);
}

void api_reply(struct http_exchange *exchange, struct buffer *body)
{
    http_reply(exchange, HTTP_OK, body);
    buffer_free(body);
}

bool api_can_serve(const struct api *api)
{
    return engine_state(api->engine) == ENGINE_SERVING;
}

bool api_require_ready(const struct api *api, struct http_exchange *exchange)
{
    enum engine_state state = engine_state(api->engine);
    if (state == ENGINE_SERVING || state == ENGINE_RECOVERING)
        return true;
    api_reply_error(exchange, HTTP_SERVUNAVAIL,
                    state == ENGINE_STARTING ? "the model is still loading; try again shortly"
                                             : "the server is shutting down");
    return false;
}

uint64_t api_random(void)
{
    uint64_t bits;
    CHECK(getrandom(&bits, sizeof bits, 0) == sizeof bits);
    return bits;
}

struct buffer *api_next_item(struct buffer *out)
{
    if (out->data[out->length - 1] != '[' && out->data[out->length - 1] != '{')
        buffer_append_byte(out, ',');
    return out;
}

void api_write_token_ids(struct buffer *out, const struct token_list *tokens)
{
    buffer_append_byte(out, '[');
    for (size_t i = 0; i < tokens->count; i++)
        buffer_printf(api_next_item(out), "%d", tokens->items[i]);
    buffer_append_byte(out, ']');
}

void api_write_logprob(struct buffer *out, float logprob)
{
    json_write_float(out, fmaxf(logprob, LOWEST_LOGPROB));
}

static const char *find_name(const struct served_model *model, const char *name, const char *suffix,
                             struct api_error *error)
{
    for (int32_t i = 0; i < model->name_count; i++) {
        size_t length = strlen(model->names[i]);
        if (strncmp(name, model->names[i], length) == 0 &&
            (!name[length] || strcmp(name + length, suffix) == 0))
            return model->names[i];
    }
    error->status = HTTP_NOTFOUND;
    error_format(&error->error, "the model `%.200s` does not exist; this server has `%s`", name,
                 model->names[0]);
    return NULL;
}

const char *api_find_model(const struct served_model *model, const char *path, struct api_error *error)
{
    return find_name(model, path, "/versions/1", error);
}

struct api_job {
    struct api *api;
    struct http_exchange *exchange;
    const struct api_handler *handler;
    struct api_input input;
    char *query;
    struct buffer body;
    void *prepared;
    struct api_error error;
};

static bool read_model_name(struct api_input *input, struct api_error *error)
{
    const char *name = "";
    if (!json_read_string(input->body, "model", &name, &error->error))
        return false;
    /* Hugging Face's clients send these two to a server that has one model. */
    bool any = !*name || strcmp(name, "dummy") == 0 || strcmp(name, "tgi") == 0;
    if (!any)
        input->model_name = find_name(input->model, name, "", error);
    return input->model_name;
}

static void prepare_job(void *context)
{
    struct api_job *job = context;
    struct api_input *input = &job->input;
    size_t length = job->body.length - input->tail_length;
    input->tail = buffer_text(&job->body) + length;
    input->body = job->handler->ignores_body ? cJSON_CreateObject()
                                             : json_parse(job->body.data, length, &job->error.error);
    if (input->body && !cJSON_IsObject(input->body))
        error_format(&job->error.error, "the request's body must be a JSON object");
    else if (input->body && read_model_name(input, &job->error))
        job->prepared = job->handler->prepare(input, &job->error);
    cJSON_Delete(input->body);
    buffer_free(&job->body);
}

static void finish_job(void *context)
{
    struct api_job *job = context;
    if (job->prepared)
        job->handler->finish(job->api, job->exchange, job->prepared);
    else
        api_reply_error(job->exchange, job->error.status, job->error.error.message);
    buffer_free(&job->body);
    free(job->query);
    free(job);
}

static bool read_tail_length(struct api_job *job)
{
    static const char name[] = "Inference-Header-Content-Length";
    const char *value = http_header(job->exchange, name);
    if (!value)
        return true;
    char *end;
    unsigned long long length = strtoull(value, &end, 10);
    if (*end || length == 0 || length > job->body.length)
        return FAIL(&job->error.error,
                    "%s is %.40s; it must be the length of the JSON that opens the %zu bytes", name, value,
                    job->body.length);
    job->input.tail_length = job->body.length - length;
    return true;
}

/* Takes all that the job needs from the exchange, whose client may leave at any time after. */
static bool read_exchange(struct api_job *job)
{
    const struct served_model *model = &job->api->model;
    const char *path = http_path_argument(job->exchange);
    const char *query = http_query(job->exchange);
    const char *encoding = http_header(job->exchange, "Content-Encoding");
    http_take_body(job->exchange, &job->body);
    job->query = query ? memory_duplicate_string(query) : NULL;
    job->input = (struct api_input){
        .model = model,
        .route = route_of(job->exchange),
        .model_name = path ? api_find_model(model, path, &job->error) : model->names[0],
        .query = job->query,
    };
    return job->input.model_name && read_tail_length(job) &&
           (!encoding || strcasecmp(encoding, "identity") == 0 ||
            FAIL(&job->error.error, "Content-Encoding %.40s is not supported; send the body as it is",
                 encoding));
}

void api_handle(struct api *api, struct http_exchange *exchange, const struct api_handler *handler)
{
    bool starting = engine_state(api->engine) == ENGINE_STARTING;
    if (!starting && !api_require_ready(api, exchange))
        return;
    struct api_job *job = memory_new(1, sizeof *job);
    *job = (struct api_job){
        .api = api, .exchange = exchange, .handler = handler, .error.status = HTTP_BADREQUEST};
    if (!read_exchange(job))
        finish_job(job);
    else if (starting)
        ARRAY_PUSH(&api->held, job);
    else
        workers_submit(api->workers, prepare_job, finish_job, job);
}

void api_release_held(struct api *api, const char *refusal)
{
    for (size_t i = 0; i < api->held.count; i++) {
        struct api_job *job = api->held.items[i];
        if (!refusal) {
            workers_submit(api->workers, prepare_job, finish_job, job);
            continue;
        }
        job->error.status = HTTP_SERVUNAVAIL;
        error_format(&job->error.error, "%s", refusal);
        finish_job(job);
    }
    free(api->held.items);
    memset(&api->held, 0, sizeof api->held);
}
