#include "coordinator/engine/engine.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "coordinator/engine/adapter_loads.h"
#include "coordinator/engine/state.h"
#include "model/drafter_config.h"
#include "model/tasks/traits.h"

/* One step runs while the next waits with the shards, so they never idle for the coordinator. */
#define LEAST_STEPS_IN_FLIGHT 2
/* On a CPU, a step of so many rows takes far longer than a round trip to the shards. */
#define SLOW_STEP_ROWS 256

/* How often a query for KV outside the device is looked at, to see whether it is late. */
#define QUERY_CHECK_SECONDS 0.5

/* The engine treats generation and the forward-only tasks alike, except for these two steps. */
struct task_path {
    generation_preparer *prepare;
    /* Hands a step's result to its generations. False if the result does not fit the plan. */
    bool (*take_result)(struct scheduler *scheduler, const struct step_result *result,
                        const struct task_config *task);
};

static bool take_tokens(struct scheduler *scheduler, const struct step_result *result,
                        const struct task_config *task)
{
    (void)task;
    if (scheduler_expected_samples(scheduler, result->plan_number) != result->sample_count)
        return false;
    generation_complete_step(scheduler, result->samples);
    return true;
}

static bool take_vectors(struct scheduler *scheduler, const struct step_result *result,
                         const struct task_config *task)
{
    int64_t vectors = scheduler_expected_samples(scheduler, result->plan_number);
    if (vectors * task->outputs != (int64_t)result->value_count)
        return false;
    generation_complete_vectors(scheduler, result->values, task->outputs);
    return true;
}

static const struct task_path task_paths[] = {
    [TASK_RESULT_TOKENS] = {generation_prepare_sampling, take_tokens},
    [TASK_RESULT_VECTORS] = {generation_prepare_pooling, take_vectors},
};

static const double step_row_bounds[] = {1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 0};

static void send_plan(struct engine *engine, const struct replica *replica, const struct plan *plan)
{
    int32_t rows = 0;
    for (size_t i = 0; i < plan->runs.count; i++)
        rows += plan->runs.items[i].row_count;
    if (rows > 0)
        histogram_add(&engine->step_rows, rows);
    shard_group_send(replica->group, plan);
}

static void feed(struct engine *engine, const struct replica *replica)
{
    struct scheduler *scheduler = replica->scheduler;
    scheduler_set_time(scheduler, clock_seconds());
    scheduler_awaits_found(scheduler);
    for (;;) {
        scheduler_take_saves(scheduler, &engine->frames);
        const struct plan *plan = scheduler_plan(scheduler);
        scheduler_take_orders(scheduler, &engine->frames);
        shard_group_send_frames(replica->group, &engine->frames);
        if (!plan)
            break;
        send_plan(engine, replica, plan);
    }
    struct timeval wait = clock_timeval(QUERY_CHECK_SECONDS);
    if (scheduler_awaits_found(scheduler))
        event_add(engine->plan_soon, &wait);
}

static void send_plans(evutil_socket_t unused, short events, void *argument)
{
    (void)unused, (void)events;
    struct engine *engine = argument;
    if (engine->stopped)
        return;
    control_tend(engine);
    if (engine->draining && TAILQ_EMPTY(&engine->router.generations)) {
        engine->stopped = true;
        engine->config.on_stopped(engine->config.context, NULL);
        return;
    }
    if (engine->has_idle_replica)
        routing_recall_waiting(&engine->router);
    engine->has_idle_replica = false;
    routing_place_held(&engine->router);
    const struct replica *replica;
    TAILQ_FOREACH (replica, engine->router.replicas, all)
        if (replica->scheduler)
            adapter_loads_begin(&engine->router, replica);
    TAILQ_FOREACH (replica, engine->router.replicas, all)
        if (replica->scheduler)
            feed(engine, replica);
}

/* Every generation ends here. */
void engine_cancel(struct generation *generation)
{
    struct engine *engine = generation->placement.engine;
    const struct replica *replica = generation->placement.replica;
    routing_remove(&engine->router, generation);
    generation_destroy(generation);
    engine->has_idle_replica |= replica && replica->generations == 0;
    engine_plan_soon(engine);
}

static void on_opened(void *context, int32_t max_context)
{
    struct engine *engine = context;
    engine->opened = true;
    if (!engine->stopped)
        engine->config.on_opened(engine->config.context, max_context);
}

static struct drafter_limits drafter_of(const struct link_setup *setup, bool on_gpu)
{
    const struct model_config *drafter = &setup->drafter.model;
    if (!drafter->drafter.kind)
        return (struct drafter_limits){0};
    return (struct drafter_limits){
        .cost = drafter_cost(drafter, (enum weight_format)setup->drafter.quantization, &setup->model,
                             (enum weight_format)setup->options.quantization, on_gpu),
        .lead = drafter_reads_features(&drafter->drafter),
        .context = drafter->embedding.learned_positions ? drafter->max_context : MODEL_MAX_CONTEXT,
        .window = drafter->drafter.window};
}

static struct speculation_limits speculation_on(const struct engine *engine, const struct shard_group *group)
{
    const struct link_setup *setup = engine->config.setup;
    bool on_gpu = group->members[0].report.on_gpu;
    bool has_experts = stack_find_block(&setup->model.stack, BLOCK_EXPERTS) >= 0;
    return (struct speculation_limits){
        .depth = engine->config.speculation.depth,
        .device = has_experts ? (on_gpu ? STEP_COST_GPU_EXPERTS : STEP_COST_CPU_EXPERTS)
                              : (on_gpu ? STEP_COST_GPU : STEP_COST_CPU),
        .follows_clock = !on_gpu || setup->options.compute.deterministic,
        .drafter = drafter_of(setup, on_gpu)};
}

static struct offload_limits offload_on(const struct engine *engine, const struct shard_group *group)
{
    const struct link_setup *setup = engine->config.setup;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (struct offload_limits){offload_is_on(&setup->offload) && !setup->model.encoder ? group->count : 0,
                                   setup->options.compute.step_timeout,
                                   (double)now.tv_sec + (double)now.tv_nsec * 1e-9 - clock_seconds(),
                                   engine->control.outside_salt};
}

static void on_ready(void *context, struct replica *replica)
{
    struct engine *engine = context;
    const struct shard_group *group = replica->group;
    replica->scheduler = scheduler_create((struct scheduler_limits){
        .slots = engine->config.setup->options.max_sequences,
        .rows = group->limits.max_rows,
        .draws = group->limits.max_draws,
        .pages = group->limits.kv_pages,
        .groups = group->limits.groups,
        .state_slots = group->limits.state_slots,
        .context = group->limits.max_context,
        .stages = group->layout.stages,
        .steps_in_flight = MAX(group->layout.stages, LEAST_STEPS_IN_FLIGHT),
        .has_slow_steps = group->layout.stages == 1 && group->limits.max_rows >= SLOW_STEP_ROWS &&
                          strcmp(group->members[0].report.device, "cpu") == 0,
        .prefix_caching = engine->config.prefix_caching,
        .adapter_slots = engine->config.setup->options.max_loras,
        .store = group->limits.store,
        .speculation = speculation_on(engine, group),
        .offload = offload_on(engine, group),
    });
    replica->adapters = adapter_loads_create(engine->config.setup->options.max_loras);
    engine->has_idle_replica = true;
    engine_plan_soon(engine);
    bool has_only_reloaded = replica->was_ready && cluster_mode(engine->cluster) == CLUSTER_CHANGING;
    if (!engine->stopped && !has_only_reloaded)
        engine->config.on_replica_ready(engine->config.context, replica);
}

static bool on_result(void *context, struct replica *replica, const struct step_result *result)
{
    struct engine *engine = context;
    scheduler_set_time(replica->scheduler, clock_seconds());
    if (!engine->path->take_result(replica->scheduler, result, &engine->config.setup->model.task))
        return false;
    engine_plan_soon(engine);
    return true;
}

static bool on_adapter_answer(void *context, struct replica *replica, const struct adapter_answer *answer)
{
    struct engine *engine = context;
    engine_plan_soon(engine);
    return adapter_loads_take(&engine->router, replica, answer);
}

static bool on_found(void *context, struct replica *replica, struct link_reader payload)
{
    engine_plan_soon(context);
    return scheduler_take_found(replica->scheduler, payload);
}

static void add_offload_counts(struct offload_counts *total, struct offload_counts more)
{
    total->asked_tokens += more.asked_tokens;
    total->restored_tokens += more.restored_tokens;
}

static void retire(struct replica *replica)
{
    scheduler_destroy(replica->scheduler);
    adapter_loads_destroy(replica->adapters);
    replica->scheduler = NULL;
    replica->adapters = NULL;
}

/* The totals must not go back when a scheduler ends. */
static void keep_counts(struct engine *engine, const struct replica *replica)
{
    struct scheduler_counts counts = scheduler_counts(replica->scheduler);
    struct scheduler_counts *kept = &engine->of_past_schedulers;
    kept->preemptions += counts.preemptions;
    kept->steps += counts.steps;
    kept->tiles_encoded += counts.tiles_encoded;
    proposal_counts_add(&kept->proposals, &counts.proposals);
    add_offload_counts(&kept->offload, counts.offload);
}

/* The scheduler takes with it all knowledge of what the shards have cached. */
static void on_unloaded(void *context, struct replica *replica)
{
    CHECK(replica->generations == 0);
    keep_counts(context, replica);
    retire(replica);
}

static bool on_lost(void *context, struct replica *replica)
{
    struct engine *engine = context;
    struct generation *culprit = routing_evacuate(&engine->router, replica);
    keep_counts(engine, replica);
    engine->losses++;
    bool adapter_is_to_blame = !culprit && adapter_loads_blame(&engine->router, replica);
    retire(replica);
    engine_plan_soon(engine);
    if (!culprit)
        return adapter_is_to_blame;
    struct error reason;
    error_format(&reason,
                 "the shards died twice while running this request alone, so it is not tried again: %s",
                 replica->last_failure.message);
    log_warning("a request of %zu tokens has been failed: the shards died twice while running it alone",
                (size_t)sequence_token_count(&culprit->sequence));
    generation_fail(culprit, FINISH_FAILED, reason.message);
    return true;
}

static void on_failed(void *context, const char *reason)
{
    struct engine *engine = context;
    if (engine->stopped)
        return;
    engine_stop(engine, reason);
    engine->config.on_stopped(engine->config.context, reason);
}

struct engine *engine_create(struct event_base *loop, struct engine_config config)
{
    const struct task_path *path = &task_paths[task_traits(&config.setup->model.task)->result];
    struct engine *engine = memory_new(1, sizeof *engine);
    *engine = (struct engine){.loop = loop,
                              .config = config,
                              .path = path,
                              .shared = {.config = config.generation,
                                         .vocabulary_size = config.setup->model.vocabulary_size,
                                         .model = &config.setup->model,
                                         .prepare = path->prepare,
                                         .release = engine_cancel,
                                         .weight_version = memory_duplicate_string("default"),
                                         .speculation = config.speculation},
                              .step_rows.bounds = step_row_bounds,
                              .plan_soon = evtimer_new(loop, send_plans, engine)};
    TAILQ_INIT(&engine->router.generations);
    CHECK(engine->plan_soon);
    return engine;
}

void engine_start(struct engine *engine, struct shard_source source, struct cluster_limits limits)
{
    engine->cluster =
        cluster_create(engine->loop, engine->config.setup, source, limits,
                       (struct cluster_events){on_opened, on_ready, on_result, on_adapter_answer, on_found,
                                               on_lost, on_unloaded, control_on_changed, on_failed, engine});
    engine->router.replicas = cluster_replicas(engine->cluster);
}

void engine_use_tokenizer(struct engine *engine, const struct tokenizer *tokenizer)
{
    engine->shared.tokenizer = tokenizer;
}

void engine_drain(struct engine *engine)
{
    engine->draining = true;
    cluster_announce_drain(engine->cluster);
    engine_plan_soon(engine);
}

void engine_stop(struct engine *engine, const char *reason)
{
    engine->stopped = true;
    control_stop(engine, reason);
    while (!TAILQ_EMPTY(&engine->router.generations))
        generation_fail(TAILQ_FIRST(&engine->router.generations), FINISH_UNAVAILABLE, reason);
}

void engine_destroy(struct engine *engine)
{
    CHECK(TAILQ_EMPTY(&engine->router.generations));
    struct replica *replica;
    TAILQ_FOREACH (replica, engine->router.replicas, all)
        if (replica->scheduler)
            retire(replica);
    cluster_destroy(engine->cluster);
    event_free(engine->plan_soon);
    buffer_free(&engine->frames);
    generation_shared_free(&engine->shared);
    free(engine);
}

enum engine_state engine_state(const struct engine *engine)
{
    if (engine->stopped || engine->draining)
        return engine->stopped ? ENGINE_STOPPED : ENGINE_DRAINING;
    if (!engine->opened)
        return ENGINE_STARTING;
    if (cluster_mode(engine->cluster) != CLUSTER_AWAKE)
        return cluster_mode(engine->cluster) == CLUSTER_WITHOUT_WEIGHTS ? ENGINE_WITHOUT_WEIGHTS
                                                                        : ENGINE_SERVING;
    const struct replica *replica;
    TAILQ_FOREACH (replica, engine->router.replicas, all)
        if (replica->scheduler)
            return ENGINE_SERVING;
    return ENGINE_RECOVERING;
}

const struct replica_list *engine_replicas(const struct engine *engine)
{
    return engine->router.replicas;
}

struct engine_counts engine_counts(const struct engine *engine)
{
    struct scheduler_counts total = engine->of_past_schedulers;
    total.waiting = engine->router.held;
    const struct replica *replica;
    TAILQ_FOREACH (replica, engine->router.replicas, all) {
        if (!replica->scheduler)
            continue;
        struct scheduler_counts counts = scheduler_counts(replica->scheduler);
        total.running += counts.running;
        total.waiting += counts.waiting;
        total.pages += counts.pages;
        total.pages_used += counts.pages_used;
        total.has_windows |= counts.has_windows;
        total.most_running += counts.most_running;
        total.state_slots += counts.state_slots;
        total.state_snapshots += counts.state_snapshots;
        total.preemptions += counts.preemptions;
        total.steps += counts.steps;
        total.tiles_encoded += counts.tiles_encoded;
        proposal_counts_add(&total.proposals, &counts.proposals);
        add_offload_counts(&total.offload, counts.offload);
    }
    return (struct engine_counts){total, engine->router.replayed, engine->losses, &engine->step_rows};
}

void engine_list_adapters(const struct engine *engine, bool running, adapter_list *list)
{
    const struct generation *generation;
    TAILQ_FOREACH (generation, &engine->router.generations, placement.all) {
        if (!generation->sequence.request.adapter ||
            running != (generation->scheduler && generation_has_started(generation)))
            continue;
        size_t i = 0;
        while (i < list->count && strcmp(list->items[i]->name, generation->adapter->name) != 0)
            i++;
        if (i == list->count)
            ARRAY_PUSH(list, adapter_keep(generation->adapter));
    }
}

struct generation *engine_generate(struct engine *engine, const struct generation_request *request,
                                   generation_callback callback, void *context)
{
    CHECK(engine->opened && !engine->stopped);
    struct generation *generation = generation_create(&engine->shared, request, callback, context);
    generation->placement.engine = engine;
    routing_add(&engine->router, generation);
    engine_plan_soon(engine);
    return generation;
}
