#include "coordinator/api/call.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/prefetch.h"
#include "coordinator/api/model_choice.h"
#include "coordinator/api/report.h"

/* A reply with more tokens and numbers than this is written on a worker, so that streams keep moving. */
#define LONG_REPLY_ENTRIES 2048
/* So is the reply of a call that is expected to hold more than this: its choices may each repeat a long
 * prompt. */
#define LONG_REPLY_BYTES (256 * KIB)

struct call {
    struct api *api;
    struct http_exchange *exchange;
    const struct api_route *route;
    struct inference_list inferences; /* one, unless the dialect splits the body */
    size_t foreseen_bytes;            /* of all its inferences */
    size_t running;
    bool with_worker;
    struct event *keep_alive; /* a repeating timer, or NULL */
    bool has_sent;            /* since that timer last fired */
    struct buffer out;
};

/* The exchange has been ended, or was never taken. */
static void dispose(struct call *call)
{
    for (size_t i = 0; i < call->inferences.count; i++) {
        if (call->route->dialect->release)
            call->route->dialect->release(call->inferences.items[i]);
        inference_free(call->inferences.items[i]);
        free(call->inferences.items[i]);
    }
    if (call->keep_alive)
        event_free(call->keep_alive);
    free(call->inferences.items);
    buffer_free(&call->out);
    free(call);
}

static void on_client_left(void *context)
{
    struct call *call = context;
    if (call->with_worker)
        return;
    http_stream_end(call->exchange);
    dispose(call);
}

static void send_named_events(struct call *call, struct buffer *events)
{
    static const char start[] = "{\"type\":\"";
    for (char *line = events->data; *line;) {
        size_t length = strcspn(line, "\n");
        CHECK(strncmp(line, start, strlen(start)) == 0);
        const char *name = line + strlen(start);
        http_stream_named_event(call->exchange, name, strcspn(name, "\""), line, length);
        line += length + (line[length] == '\n');
    }
    call->has_sent = true;
}

static void send_event(struct call *call, struct buffer *event)
{
    if (event->length > 0 && call->route->dialect->names_events)
        send_named_events(call, event);
    else if (event->length > 0)
        http_stream_event(call->exchange, event->data, event->length);
    buffer_reuse(event);
}

/* The timer runs at half the interval, so that no silence is longer than the whole. */
static void on_keep_alive(evutil_socket_t socket, short events, void *context)
{
    (void)socket;
    (void)events;
    struct call *call = context;
    if (!call->has_sent) {
        call->route->dialect->write_keep_alive(call->inferences.items[0], &call->out);
        send_event(call, &call->out);
    } else {
        call->has_sent = false;
    }
}

static void start_keep_alive(struct call *call)
{
    if (!call->route->dialect->write_keep_alive || !call->inferences.items[0]->request.stream)
        return;
    struct timeval interval = clock_timeval(call->api->model.options.keep_alive_seconds / 2);
    call->has_sent = true;
    call->keep_alive = event_new(call->api->loop, -1, EV_PERSIST, on_keep_alive, call);
    CHECK(call->keep_alive && event_add(call->keep_alive, &interval) == 0);
}

static void end_stream(struct call *call)
{
    send_event(call, &call->out);
    if (call->route->dialect->ends_with_done)
        http_stream_event(call->exchange, "[DONE]", strlen("[DONE]"));
    http_stream_end(call->exchange);
    dispose(call);
}

static void fail_stream(struct call *call, const struct api_error *failure)
{
    if (call->route->dialect->write_failure)
        call->route->dialect->write_failure(call->inferences.items[0], failure, &call->out);
    else
        call->route->write_error(&call->out, failure->status, failure->error.message);
    end_stream(call);
}

static void fail(struct call *call, const struct api_error *failure)
{
    if (http_stream_started(call->exchange)) {
        fail_stream(call, failure);
    } else {
        api_reply_error(call->exchange, failure->status, failure->error.message);
        dispose(call);
    }
}

static void on_no_memory(void *context, const struct error *reason)
{
    struct call *call = context;
    struct api_error failure = {HTTP_TOO_MANY_REQUESTS, *reason};
    for (size_t i = 0; i < call->inferences.count; i++)
        if (call->inferences.items[i]->running > 0)
            call->inferences.items[i]->failure = failure;
    fail(call, &failure);
}

static void write_reply(void *context)
{
    struct call *call = context;
    const struct dialect *dialect = call->route->dialect;
    buffer_append_string(&call->out, dialect->split ? "[" : "");
    for (size_t i = 0; i < call->inferences.count; i++) {
        struct inference *inference = call->inferences.items[i];
        buffer_append_string(&call->out, i ? "," : "");
        if (inference->failure.status)
            call->route->write_error(&call->out, inference->failure.status, inference->failure.error.message);
        else
            dialect->write(inference, &call->out);
    }
    buffer_append_string(&call->out, dialect->split ? "]" : "");
}

static void send_reply(void *context)
{
    struct call *call = context;
    if (call->route->dialect->add_headers)
        call->route->dialect->add_headers(call->inferences.items[0], call->exchange);
    api_reply(call->exchange, &call->out);
    dispose(call);
}

static void reply(struct call *call)
{
    int64_t entries = 0;
    for (size_t i = 0; i < call->inferences.count; i++) {
        const struct inference *inference = call->inferences.items[i];
        entries +=
            inference->pooled_values + inference->completion_tokens * (inference->request.logprobs + 2) +
            inference->prompt_tokens * inference->request.choices * (inference->request.prompt_logprobs + 1);
    }
    call->with_worker = entries > LONG_REPLY_ENTRIES || call->foreseen_bytes > LONG_REPLY_BYTES;
    if (call->with_worker) {
        http_on_no_memory(call->exchange, NULL, NULL);
        workers_submit(call->api->workers, write_reply, send_reply, call);
    } else {
        write_reply(call);
        send_reply(call);
    }
}

static void on_progress(void *context, struct choice *choice)
{
    struct call *call = context;
    report_progress(call->api, call->exchange, choice);
    if (!choice->inference->request.stream)
        return;
    if (choice->finish != FINISH_NONE && choice->inference->running == 1)
        http_stream_will_end(call->exchange);
    call->route->dialect->write_event(choice->inference, choice, &call->api->event);
    send_event(call, &call->api->event);
}

static void prefetch(const void *context, const struct choice *choice)
{
    const struct call *call = context;
    PREFETCH(call);
    http_prefetch(call->exchange);
    if (call->route->dialect->prefetch_event)
        call->route->dialect->prefetch_event(choice->inference, choice);
}

static void on_end(void *context, struct inference *inference)
{
    struct call *call = context;
    if (inference->failure.status && !call->route->dialect->split) {
        fail(call, &inference->failure);
    } else if (inference->request.stream) {
        call->route->dialect->write(inference, &call->out);
        end_stream(call);
    } else if (--call->running == 0) {
        reply(call);
    }
}

static void start(struct api *api, struct http_exchange *exchange, void *prepared)
{
    struct call *call = prepared;
    call->api = api;
    call->exchange = exchange;
    report_start(exchange, &call->inferences);
    if (http_client_left(exchange)) {
        on_client_left(call);
        return;
    }
    if (!call->route->dialect->split && call->inferences.items[0]->failure.status) {
        fail_stream(call, &call->inferences.items[0]->failure);
        return;
    }
    if (!api_require_room(api, exchange)) {
        dispose(call);
        return;
    }
    struct api_error refusal = {.status = HTTP_TOO_MANY_REQUESTS};
    if (!http_hold(exchange, call->foreseen_bytes, &refusal.error)) {
        fail(call, &refusal);
        return;
    }
    http_on_no_memory(exchange, on_no_memory, call);
    http_on_client_left(exchange, on_client_left, call);
    start_keep_alive(call);
    for (size_t i = 0; i < call->inferences.count; i++) {
        if (call->inferences.items[i]->failure.status)
            continue;
        call->running++;
        call->inferences.items[i]->exchange = exchange;
        inference_start(call->inferences.items[i], api->engine,
                        (struct inference_listener){on_progress, on_end, call, prefetch});
    }
    if (call->running == 0)
        reply(call);
}

static bool check_head(const struct request *request, struct error *error)
{
    return request->chosen.adapter || !request->model->task.head_from_adapters ||
           FAIL(error, "the base model has no classifier for this task; give `model` the name of an adapter");
}

static struct inference *add_inference(struct call *call, const struct api_input *input)
{
    struct inference *inference = memory_new(1, call->route->dialect->size);
    ARRAY_PUSH(&call->inferences, inference);
    request_init(&inference->request, input->model);
    struct model_choice *chosen = &inference->request.chosen;
    *chosen = input->chosen;
    adapter_keep(chosen->adapter);
    snprintf(inference->id, sizeof inference->id, call->route->dialect->split ? "%s-%zu" : "%s", input->id,
             call->inferences.count - 1);
    inference->failure.status = HTTP_BADREQUEST;
    if ((!call->route->dialect->split ||
         model_choice_by_body(input->model, input->body, chosen, &inference->failure)) &&
        call->route->dialect->read(inference, input, &inference->failure.error) &&
        check_head(&inference->request, &inference->failure.error))
        inference->failure.status = 0;
    else if (inference->request.prompts.count > 0 && inference->request.prompts.items->images.lacks_room)
        inference->failure.status = HTTP_TOO_MANY_REQUESTS;
    return inference;
}

static bool add_inferences(struct call *call, struct api_input input, struct error *error)
{
    cJSON *bodies = call->route->dialect->split(input.body, error);
    if (!bodies)
        return false;
    size_t choices = 0;
    size_t most = (size_t)input.model->options.limits.choices;
    for (input.body = bodies->child; input.body && choices <= most; input.body = input.body->next)
        choices += (size_t)MAX(add_inference(call, &input)->request.candidates, 1);
    cJSON_Delete(bodies);
    return choices <= most ||
           FAIL(error,
                "the requests times n make more than %zu choices; send several lists, or raise --max-choices",
                most);
}

const struct api_route *call_choose_route(const struct api_input *input)
{
    const struct dialect *dialect = input->route->dialect;
    const struct api_route *other = dialect->divert ? dialect->divert(input->body) : NULL;
    if (dialect->pooled && !ability_has(input->model, ABILITY_GENERATE))
        other = dialect->pooled;
    return other ? other : input->route;
}

static void *prepare(const struct api_input *input, struct api_error *error)
{
    const struct api_route *route = call_choose_route(input);
    if (!ability_require(input->model, route->dialect->ability, &error->error))
        return NULL;
    struct call *call = memory_new(1, sizeof *call);
    call->route = route;
    bool ok;
    if (call->route->dialect->split) {
        ok = add_inferences(call, *input, &error->error);
    } else {
        const struct inference *inference = add_inference(call, input);
        *error = inference->failure;
        ok = error->status == 0 ||
             (route->dialect->fails_in_stream && route->dialect->fails_in_stream(inference));
    }
    if (!ok) {
        dispose(call);
        return NULL;
    }
    const struct dialect *dialect = route->dialect;
    for (size_t i = 0; i < call->inferences.count; i++) {
        struct inference *inference = call->inferences.items[i];
        call->foreseen_bytes += dialect->size;
        if (!inference->failure.status)
            call->foreseen_bytes += inference_foresee_bytes(
                inference, dialect->lists_prompt_ids && dialect->lists_prompt_ids(inference));
    }
    return call;
}

void call_handle(void *api, struct http_exchange *exchange)
{
    static const struct api_handler handler = {.prepare = prepare, .finish = start, .joins_queue = true};
    api_handle(api, exchange, &handler);
}
