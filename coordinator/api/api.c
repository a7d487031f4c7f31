#include "coordinator/api/api.h"

#include <malloc.h>
#include <math.h>
#include <stdlib.h>
#include <sys/random.h>

#include "base/numbers.h"
#include "coordinator/api/model_choice.h"
#include "coordinator/api/report.h"
#include "coordinator/api/routes.h"

/* What OpenAI sends for a token that cannot occur. */
#define LOWEST_LOGPROB (-9999.0F)
#define RETRY_AFTER_SECONDS 1
#define SHUTTING_DOWN "the server is shutting down"
#define MAX_FIELDS 1024
#define LARGE_BODY_BYTES (128 * KIB)
#define HUGE_BODY_BYTES MIB
/* A body's JSON tree and tokens take up to this many times its size. */
#define READING_FACTOR 40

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
    report_error(exchange, message);
    status = api_write_error(exchange, &body, status, message);
    if (status == HTTP_TOO_MANY_REQUESTS || status == HTTP_SERVUNAVAIL)
        http_add_header(exchange, "Retry-After", "%d", RETRY_AFTER_SECONDS);
    http_reply_and_free(exchange, status, &body);
}

void api_reply(struct http_exchange *exchange, struct buffer *body)
{
    http_reply_and_free(exchange, HTTP_OK, body);
}

void api_send_prepared(struct api *api, struct http_exchange *exchange, void *reply)
{
    (void)api;
    api_reply(exchange, reply);
    free(reply);
}

bool api_can_serve(const struct api *api)
{
    return engine_state(api->engine) == ENGINE_SERVING;
}

bool api_require_ready(const struct api *api, struct http_exchange *exchange)
{
    enum engine_state state = engine_state(api->engine);
    if (state == ENGINE_SERVING || state == ENGINE_RECOVERING || state == ENGINE_WITHOUT_WEIGHTS)
        return true;
    api_reply_error(exchange, HTTP_SERVUNAVAIL,
                    state == ENGINE_STARTING ? "the model is still loading; try again shortly"
                                             : SHUTTING_DOWN);
    return false;
}

/* A sequence for which a slot is free does not count as queued, even if no step has admitted it yet. */
bool api_require_room(const struct api *api, struct http_exchange *exchange)
{
    if (!api_require_ready(api, exchange))
        return false;
    const char *refusal = control_status(api->engine).refusal;
    if (refusal) {
        api_reply_error(exchange, HTTP_SERVUNAVAIL, refusal);
        return false;
    }
    struct scheduler_counts counts = engine_counts(api->engine).schedulers;
    int32_t length = api->model.options.limits.queue_length;
    int64_t slots = counts.most_running > 0 ? counts.most_running : api->sequences_per_replica;
    if (counts.running + counts.waiting < slots + length)
        return true;
    struct error reason;
    error_format(&reason,
                 "the queue is full, with %d sequences waiting; try again, or raise --max-queue-length",
                 counts.waiting);
    api_reply_error(exchange, HTTP_TOO_MANY_REQUESTS, reason.message);
    return false;
}

cJSON *api_parse(const struct served_model *model, const char *text, size_t length, struct error *error)
{
    struct json_limits limits = model->options.limits.json;
    return json_parse_within(text, length, &limits, error);
}

bool api_check_field_count(const cJSON *object, struct error *error)
{
    int count = cJSON_GetArraySize(object);
    return count <= MAX_FIELDS || FAIL(error, "%.100s has %d fields; the limit is %d",
                                       object->string ? object->string : "the request", count, MAX_FIELDS);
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

struct api_job {
    struct api *api;
    struct http_exchange *exchange;
    const struct api_handler *handler;
    struct api_input input;
    char *query;
    char *path_model;
    bool needs_fetcher;
    size_t reading_bytes; /* this job's part of `api.reading_bytes` */
    struct buffer body;
    void *prepared;
    struct api_error error;
};

static bool choose_model(struct api_job *job)
{
    struct api_input *input = &job->input;
    if (!model_choice_by_path(input->model, job->path_model, &input->chosen, &job->error))
        return false;
    if (model_choice_by_body(input->model, input->body, &input->chosen, &job->error))
        return true;
    const char *prefix = input->route ? input->route->model_prefix : NULL;
    const char *name = json_get_string(input->body, "model");
    if (job->error.status != HTTP_NOTFOUND || !prefix || !name ||
        strncmp(name, prefix, strlen(prefix)) != 0 || json_get(input->body, "adapter_request"))
        return false;
    job->error.status = HTTP_BADREQUEST;
    return true;
}

static void prepare_input(void *context)
{
    struct api_job *job = context;
    struct api_input *input = &job->input;
    if (choose_model(job))
        job->prepared = job->handler->prepare(input, &job->error);
    job->needs_fetcher = false;
    adapter_release(input->chosen.adapter);
    cJSON_Delete(input->body);
    /* The tree was up to forty times the body, and the worker's heap would keep that much for good. */
    if (job->body.length > LARGE_BODY_BYTES)
        malloc_trim(0);
    buffer_free(&job->body);
}

static bool check_body(const cJSON *body, struct error *error)
{
    return cJSON_IsObject(body) ? api_check_field_count(body, error)
                                : FAIL(error, "the request's body must be a JSON object");
}

static void prepare_job(void *context)
{
    struct api_job *job = context;
    struct api_input *input = &job->input;
    size_t length = job->body.length - input->tail_length;
    input->tail = buffer_text(&job->body) + length;
    input->body = job->handler->ignores_body
                      ? cJSON_CreateObject()
                      : api_parse(input->model, job->body.data, length, &job->error.error);
    if (!input->body || !check_body(input->body, &job->error.error)) {
        cJSON_Delete(input->body);
        return;
    }
    job->needs_fetcher = job->handler->may_download ||
                         (input->model->options.runtime_adapters && model_choice_may_download(input->body));
    if (!job->needs_fetcher)
        prepare_input(job);
}

static void read_huge_bodies(struct api *api);

static void finish_job(void *context)
{
    struct api_job *job = context;
    if (job->needs_fetcher) {
        workers_submit(job->api->fetchers, prepare_input, finish_job, job);
        return;
    }
    if (job->prepared)
        job->handler->finish(job->api, job->exchange, job->prepared);
    else
        api_reply_error(job->exchange, job->error.status, job->error.error.message);
    buffer_free(&job->body);
    free(job->query);
    free(job->path_model);
    job->api->reading_bytes -= job->reading_bytes;
    if (job->reading_bytes > 0)
        read_huge_bodies(job->api);
    free(job);
}

static void refuse_job(struct api_job *job, const char *refusal)
{
    job->error.status = HTTP_SERVUNAVAIL;
    error_format(&job->error.error, "%s", refusal);
    finish_job(job);
}

/* Starts parsing the waiting bodies in order, as far as the budget allows, and always at least one. */
static void read_huge_bodies(struct api *api)
{
    size_t taken = 0;
    for (; taken < api->unread.count; taken++) {
        struct api_job *job = api->unread.items[taken];
        size_t bytes = READING_FACTOR * job->body.length;
        if (engine_state(api->engine) == ENGINE_STOPPED) {
            refuse_job(job, SHUTTING_DOWN);
        } else if (api->reading_bytes == 0 || api->reading_bytes + bytes <= http_budget_left(job->exchange)) {
            api->reading_bytes += job->reading_bytes = bytes;
            workers_submit(api->workers, prepare_job, finish_job, job);
        } else {
            break;
        }
    }
    api->unread.count -= taken;
    if (api->unread.count > 0) {
        memmove(api->unread.items, api->unread.items + taken, api->unread.count * sizeof(struct api_job *));
    } else {
        free(api->unread.items);
        memset(&api->unread, 0, sizeof api->unread);
    }
}

static void submit_job(struct api_job *job)
{
    if (job->body.length < HUGE_BODY_BYTES) {
        workers_submit(job->api->workers, prepare_job, finish_job, job);
        return;
    }
    ARRAY_PUSH(&job->api->unread, job);
    read_huge_bodies(job->api);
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

/* Copies all that the job needs from the exchange, whose client may leave at any time afterwards. */
static bool read_exchange(struct api_job *job)
{
    const struct served_model *model = &job->api->model;
    const char *path = http_path_argument(job->exchange);
    const char *query = http_query(job->exchange);
    const char *encoding = http_header(job->exchange, "Content-Encoding");
    http_take_body(job->exchange, &job->body);
    job->query = query ? memory_duplicate_string(query) : NULL;
    job->path_model = path ? memory_duplicate_string(path) : NULL;
    job->input = (struct api_input){
        .model = model,
        .route = route_of(job->exchange),
        .query = job->query,
        .key_number = http_key_number(job->exchange),
    };
    memcpy(job->input.id, http_record_of(job->exchange)->id, sizeof job->input.id);
    return read_tail_length(job) &&
           (!encoding || strcasecmp(encoding, "identity") == 0 ||
            FAIL(&job->error.error, "Content-Encoding %.40s is not supported; send the body as it is",
                 encoding));
}

void api_handle(struct api *api, struct http_exchange *exchange, const struct api_handler *handler)
{
    if (route_of(exchange) && route_of(exchange)->id_header)
        http_add_header(exchange, route_of(exchange)->id_header, "%s", http_record_of(exchange)->id);
    bool starting = engine_state(api->engine) == ENGINE_STARTING;
    if (!starting && !(handler->joins_queue ? api_require_room : api_require_ready)(api, exchange))
        return;
    struct api_job *job = memory_new(1, sizeof *job);
    *job = (struct api_job){
        .api = api, .exchange = exchange, .handler = handler, .error.status = HTTP_BADREQUEST};
    if (!read_exchange(job))
        finish_job(job);
    else if (starting)
        ARRAY_PUSH(&api->held, job);
    else
        submit_job(job);
}

void api_release_held(struct api *api, const char *refusal)
{
    for (size_t i = 0; i < api->held.count; i++) {
        if (refusal)
            refuse_job(api->held.items[i], refusal);
        else
            submit_job(api->held.items[i]);
    }
    free(api->held.items);
    memset(&api->held, 0, sizeof api->held);
}
