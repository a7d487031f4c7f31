/* The life of one /v1/chat/completions or /v1/completions call: a generation per choice, and one way out. */
#include <stdlib.h>

#include "common/numbers.h"
#include "coordinator/api/openai_reply.h"

struct branch {
    struct call *call;
    struct generation *generation; /* NULL once it has ended */
};

struct call {
    struct openai_request request;
    struct http_exchange *exchange;
    struct openai_reply reply;
    size_t choice_count;
    struct openai_choice *choices; /* prompt by prompt */
    struct branch *branches;       /* one per choice */
    size_t unfinished;
    struct openai_usage usage;
    struct buffer out;
};

/* The exchange has been ended, or was never taken. */
static void dispose(struct call *call)
{
    for (size_t i = 0; i < call->choice_count; i++) {
        if (call->branches[i].generation)
            engine_cancel(call->branches[i].generation);
        openai_choice_free(&call->choices[i]);
    }
    openai_reply_free(&call->reply);
    openai_request_free(&call->request);
    buffer_free(&call->out);
    free(call->choices);
    free(call->branches);
    free(call);
}

static void send_event(struct call *call)
{
    http_stream_event(call->exchange, call->out.data, call->out.length);
    buffer_truncate(&call->out, 0);
}

static void end_stream(struct call *call)
{
    http_stream_event(call->exchange, "[DONE]", 6);
    http_stream_end(call->exchange);
}

static void on_client_left(void *context)
{
    struct call *call = context;
    http_stream_end(call->exchange);
    dispose(call);
}

static void fail(struct call *call, int status, const char *message)
{
    if (http_stream_started(call->exchange)) {
        api_write_error(&call->out, status, message);
        send_event(call);
        end_stream(call);
    } else {
        api_reply_error(call->exchange, status, message);
    }
    dispose(call);
}

static void succeed(struct call *call)
{
    if (!call->request.stream) {
        openai_reply_write(&call->reply, call->choices, call->choice_count, &call->usage, &call->out);
        api_reply(call->exchange, &call->out);
    } else {
        if (call->request.include_usage) {
            openai_reply_write(&call->reply, NULL, 0, &call->usage, &call->out);
            send_event(call);
        }
        end_stream(call);
    }
    dispose(call);
}

static void on_event(void *context, const struct generation_event *event)
{
    struct branch *branch = context;
    struct call *call = branch->call;
    struct openai_choice *choice = &call->choices[branch - call->branches];
    if (event->finish != FINISH_NONE)
        branch->generation = NULL;
    if (event->failure) {
        fail(call, event->finish == FINISH_FAILED ? HTTP_INTERNAL : HTTP_SERVUNAVAIL, event->failure);
        return;
    }

    call->usage.completion_tokens++;
    openai_choice_add(&call->reply, choice, event);
    if (call->request.stream) {
        openai_reply_write(&call->reply, choice, 1, NULL, &call->out);
        send_event(call);
    }
    if (event->finish == FINISH_NONE)
        return;
    if (choice->index % call->request.choices_per_prompt == 0)
        call->usage.cached_tokens += event->cached_tokens;
    if (--call->unfinished == 0)
        succeed(call);
}

static void start_choice(struct api *api, struct call *call, int32_t index)
{
    const struct openai_request *request = &call->request;
    const struct token_list *prompt = &request->prompts.items[index / request->choices_per_prompt];
    int32_t ordinal = index % request->choices_per_prompt;
    struct generation_request generation = {
        .prompt = prompt->items,
        .prompt_length = (int32_t)prompt->count,
        .max_tokens =
            request->max_tokens ? request->max_tokens : api->model.max_context - (int32_t)prompt->count,
        .sampling = request->sampling,
        .cache_salt = request->cache_salt,
        .stops = &request->stops,
        .ignore_end_tokens = request->ignore_end_tokens,
        .skip_special_tokens = request->skip_special_tokens,
        .continues_text = !request->chat,
    };
    generation.sampling.key = random_at(random_at(request->sampling.key, 0), (uint64_t)ordinal);
    call->choices[index].index = index;
    call->branches[index] =
        (struct branch){call, engine_generate(api->engine, &generation, on_event, &call->branches[index])};
    call->usage.prompt_tokens += ordinal == 0 ? generation.prompt_length : 0;
}

static void start(struct api *api, struct http_exchange *exchange, void *prepared)
{
    struct call *call = prepared;
    call->exchange = exchange;
    if (http_client_left(exchange)) {
        on_client_left(call);
        return;
    }
    if (!api_require_ready(api, exchange)) {
        dispose(call);
        return;
    }
    http_on_client_left(exchange, on_client_left, call);
    openai_reply_init(&call->reply, &api->model, &call->request);
    call->unfinished = call->choice_count = call->request.prompts.count * call->request.choices_per_prompt;
    call->choices = memory_new(call->choice_count, sizeof *call->choices);
    call->branches = memory_new(call->choice_count, sizeof *call->branches);
    for (size_t i = 0; i < call->choice_count; i++)
        start_choice(api, call, (int32_t)i);
}

static void *prepare(const struct served_model *model, bool chat, cJSON *body, struct api_error *error)
{
    struct call *call = memory_new(1, sizeof *call);
    if (openai_request_parse(&call->request, model, chat, body, &error->error))
        return call;
    dispose(call);
    return NULL;
}

static void *prepare_chat(const struct served_model *model, cJSON *body, struct api_error *error)
{
    return prepare(model, true, body, error);
}

static void *prepare_completion(const struct served_model *model, cJSON *body, struct api_error *error)
{
    return prepare(model, false, body, error);
}

void openai_chat_completions(void *api, struct http_exchange *exchange)
{
    static const struct api_handler handler = {prepare_chat, start};
    api_handle(api, exchange, &handler);
}

void openai_completions(void *api, struct http_exchange *exchange)
{
    static const struct api_handler handler = {prepare_completion, start};
    api_handle(api, exchange, &handler);
}
