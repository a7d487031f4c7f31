#include "coordinator/engine/engine.h"

#include <stdlib.h>

/* One step runs while the next waits with the shards, so they never idle for the coordinator. */
#define STEPS_IN_FLIGHT 2

struct engine {
    struct event_base *loop;
    struct engine_config config;
    struct replica *replica;
    struct scheduler *scheduler; /* once the replica is ready */
    bool stopped;
    struct event *plan_soon;
    TAILQ_HEAD(, generation) generations;
    struct generation_shared shared;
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
    struct engine *engine = generation->placement.engine;
    TAILQ_REMOVE(&engine->generations, generation, placement.all);
    generation_destroy(generation);
    plan_soon(engine);
}

static void on_ready(void *context)
{
    struct engine *engine = context;
    const struct link_ready *limits = &replica_report(engine->replica)->limits;
    engine->scheduler = scheduler_create((struct scheduler_limits){
        .slots = engine->config.setup->options.max_sequences,
        .rows = limits->max_rows,
        .pages = limits->kv_pages,
        .stages = 1,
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
    generation_complete_step(engine->scheduler, samples);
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
    engine->shared = (struct generation_shared){
        .config = config.generation, .tokenizer = config.tokenizer, .release = engine_cancel};
    TAILQ_INIT(&engine->generations);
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
    while (!TAILQ_EMPTY(&engine->generations))
        generation_fail(TAILQ_FIRST(&engine->generations), FINISH_UNAVAILABLE, reason);
}

void engine_destroy(struct engine *engine)
{
    CHECK(TAILQ_EMPTY(&engine->generations));
    if (engine->replica)
        replica_destroy(engine->replica);
    if (engine->scheduler)
        scheduler_destroy(engine->scheduler);
    event_free(engine->plan_soon);
    buffer_free(&engine->shared.decoded);
    buffer_free(&engine->shared.released);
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
    struct generation *generation = generation_create(&engine->shared, request, callback, context);
    generation->placement.engine = engine;
    TAILQ_INSERT_TAIL(&engine->generations, generation, placement.all);
    generation_enter(generation, engine->scheduler);
    plan_soon(engine);
    return generation;
}
