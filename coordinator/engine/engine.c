#include "coordinator/engine/engine.h"

#include <stdlib.h>

/* One step runs while the next waits with the shards, so they never idle for the coordinator. */
#define STEPS_IN_FLIGHT 2

struct generation {
    struct sequence sequence; /* first, so that a sequence leads back here */
    struct engine *engine;
    bool ignore_end_tokens;
    bool skip_special_tokens;
    struct detokenizer detokenizer;
    struct stop_scanner stops;
    generation_callback callback;
    void *context;
    LIST_ENTRY(generation) all;
};

struct engine {
    struct event_base *loop;
    struct engine_config config;
    struct replica *replica;
    struct scheduler *scheduler; /* once the replica is ready */
    bool stopped;
    struct event *plan_soon;
    LIST_HEAD(, generation) generations;
    struct buffer decoded;
    struct buffer released;
};

static void send_plans(evutil_socket_t unused, short events, void *argument)
{
    (void)unused, (void)events;
    struct engine *engine = argument;
    for (const struct plan *plan; !engine->stopped && (plan = scheduler_plan(engine->scheduler));)
        replica_send(engine->replica, plan);
}

/* After the loop's other events, so that requests that arrive together share a step. */
static void plan_soon(struct engine *engine)
{
    event_active(engine->plan_soon, EV_TIMEOUT, 0);
}

/* Every generation ends here. */
void engine_cancel(struct generation *generation)
{
    scheduler_remove(generation->engine->scheduler, &generation->sequence);
    plan_soon(generation->engine);
    LIST_REMOVE(generation, all);
    detokenizer_free(&generation->detokenizer);
    stop_scanner_free(&generation->stops);
    free(generation->sequence.tokens.items);
    free(generation);
}

static void announce(struct generation *generation, const struct generation_event *event)
{
    generation_callback callback = generation->callback;
    void *context = generation->context;
    if (event->finish != FINISH_NONE)
        engine_cancel(generation);
    callback(context, event);
}

static void on_token(struct sequence *sequence, const struct sample *sample)
{
    struct generation *generation = (struct generation *)sequence;
    struct engine *engine = generation->engine;
    const struct tokenizer *tokenizer = engine->config.tokenizer;
    int32_t token = sample->chosen.token;
    if (token == SAMPLE_NOT_A_NUMBER) {
        announce(generation,
                 &(struct generation_event){.finish = FINISH_FAILED,
                                            .failure = "the model's logits are not finite; its weights are "
                                                       "damaged, or it needs a wider --dtype"});
        return;
    }

    bool ends =
        !generation->ignore_end_tokens && generation_config_is_end_token(engine->config.generation, token);
    struct generation_event event = {
        .finish = ends                                                      ? FINISH_STOP
                  : (int32_t)sequence->tokens.count == sequence->max_length ? FINISH_LENGTH
                                                                            : FINISH_NONE,
        .sample = sample,
        .hidden =
            ends || (tokenizer && generation->skip_special_tokens && tokenizer_is_special(tokenizer, token)),
        .cached_tokens = sequence->cached_tokens,
    };
    buffer_truncate(&engine->decoded, 0);
    buffer_truncate(&engine->released, 0);
    if (tokenizer && !ends)
        detokenizer_push(&generation->detokenizer, token, &engine->decoded);
    if (tokenizer && event.finish != FINISH_NONE)
        detokenizer_finish(&generation->detokenizer, &engine->decoded);
    if (stop_scanner_feed(&generation->stops, engine->decoded.data, engine->decoded.length,
                          &engine->released))
        event.finish = FINISH_STOP;
    else if (event.finish != FINISH_NONE)
        stop_scanner_flush(&generation->stops, &engine->released);
    event.text = buffer_text(&engine->released);
    event.text_length = engine->released.length;
    announce(generation, &event);
}

static void on_ready(void *context)
{
    struct engine *engine = context;
    const struct link_ready *limits = &replica_report(engine->replica)->limits;
    engine->scheduler = scheduler_create((struct scheduler_limits){
        .slots = engine->config.setup->options.max_sequences,
        .rows = limits->max_rows,
        .pages = limits->kv_pages,
        .steps_in_flight = STEPS_IN_FLIGHT,
        .prefix_caching = engine->config.prefix_caching,
    });
    if (!engine->stopped)
        engine->config.on_ready(engine->config.context);
}

static bool on_result(void *context, uint64_t plan_number, const struct sample *samples, int32_t count)
{
    struct engine *engine = context;
    if (scheduler_expected_samples(engine->scheduler, plan_number) != count)
        return false;
    scheduler_complete(engine->scheduler, samples, on_token);
    plan_soon(engine);
    return true;
}

static void on_failed(void *context, const char *reason)
{
    struct engine *engine = context;
    if (engine->stopped)
        return;
    engine_stop(engine, reason);
    engine->config.on_failed(engine->config.context, reason);
}

struct engine *engine_create(struct event_base *loop, struct engine_config config)
{
    struct engine *engine = memory_new(1, sizeof *engine);
    engine->loop = loop;
    engine->config = config;
    engine->plan_soon = evtimer_new(loop, send_plans, engine);
    CHECK(engine->plan_soon);
    return engine;
}

void engine_attach(struct engine *engine, int link_socket)
{
    CHECK(!engine->replica);
    engine->replica = replica_create(engine->loop, link_socket, engine->config.setup,
                                     (struct replica_events){on_ready, on_result, on_failed, engine});
}

void engine_stop(struct engine *engine, const char *reason)
{
    engine->stopped = true;
    while (!LIST_EMPTY(
        &engine->generations)) /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): LIST_REMOVE moves the head */
        announce(LIST_FIRST(&engine->generations),
                 &(struct generation_event){.finish = FINISH_UNAVAILABLE, .failure = reason});
}

void engine_destroy(struct engine *engine)
{
    CHECK(LIST_EMPTY(&engine->generations));
    if (engine->replica)
        replica_destroy(engine->replica);
    if (engine->scheduler)
        scheduler_destroy(engine->scheduler);
    event_free(engine->plan_soon);
    buffer_free(&engine->decoded);
    buffer_free(&engine->released);
    free(engine);
}

const struct replica_report *engine_report(const struct engine *engine)
{
    return engine->scheduler && !engine->stopped ? replica_report(engine->replica) : NULL;
}

struct scheduler_counts engine_counts(const struct engine *engine)
{
    return engine->scheduler ? scheduler_counts(engine->scheduler) : (struct scheduler_counts){0};
}

struct generation *engine_generate(struct engine *engine, const struct generation_request *request,
                                   generation_callback callback, void *context)
{
    CHECK(engine_report(engine));
    size_t length = (size_t)request->prompt_length;
    struct generation *generation = memory_new(1, sizeof *generation);
    *generation = (struct generation){
        .sequence = {.tokens = {memory_duplicate(request->prompt, length, sizeof(int32_t)), length, length},
                     .max_length = request->prompt_length + request->max_tokens,
                     .sampling = request->sampling,
                     .cache_salt = request->cache_salt},
        .engine = engine,
        .ignore_end_tokens = request->ignore_end_tokens,
        .skip_special_tokens = request->skip_special_tokens,
        .callback = callback,
        .context = context,
    };
    if (engine->config.tokenizer)
        detokenizer_init(&generation->detokenizer, engine->config.tokenizer, request->skip_special_tokens,
                         request->continues_text);
    stop_scanner_init(&generation->stops, request->stops);
    LIST_INSERT_HEAD(&engine->generations, generation, all);
    scheduler_add(engine->scheduler, &generation->sequence);
    plan_soon(engine);
    return generation;
}
