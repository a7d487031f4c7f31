/* A generation that must stand still is taken off its scheduler and held, as after the loss of its replica.
 * So a pause needs no state in the scheduler, and what was computed is found again in the prefix cache. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>

#include "coordinator/engine/state.h"

#define SLEEP_MEMORY (SLEEP_WEIGHTS | SLEEP_KV_CACHE)

static bool is_unloaded(const struct engine *engine)
{
    enum cluster_mode mode = cluster_mode(engine->cluster);
    return mode == CLUSTER_ASLEEP || mode == CLUSTER_WITHOUT_WEIGHTS;
}

/* Call it after every change of the pause or of the cluster's mode. */
static void set_admittance(struct engine *engine)
{
    struct router *router = &engine->router;
    enum admittance before = router->admittance;
    router->admittance = cluster_mode(engine->cluster) != CLUSTER_AWAKE             ? ADMIT_NONE
                         : engine->control.pause == PAUSE_KEEP && !engine->draining ? ADMIT_TRIALS
                                                                                    : ADMIT_ALL;
    if (router->admittance > before)
        routing_hold_all(router);
    if (router->admittance != before)
        engine_plan_soon(engine);
}

static bool require_no_operation(const struct engine *engine, struct error *error)
{
    static const char *const doings[] = {[OPERATION_PAUSE] = "waiting for its requests to end",
                                         [OPERATION_BEFORE_SLEEP] = "waiting for its requests to end",
                                         [OPERATION_SLEEP] = "going to sleep",
                                         [OPERATION_WAKE] = "waking up",
                                         [OPERATION_UPDATE] = "taking new weights"};
    enum operation operation = engine->control.operation;
    return operation == OPERATION_NONE ||
           FAIL(error, "the server is still %s; try again when that call has been answered",
                doings[operation]);
}

static void begin_operation(struct engine *engine, enum operation operation, struct control_waiter waiter)
{
    engine->control.operation = operation;
    engine->control.waiter = waiter;
    engine_plan_soon(engine);
}

static void end_operation(struct engine *engine, const char *failure)
{
    struct control *control = &engine->control;
    free(control->next_version);
    control->next_version = NULL;
    control->operation = OPERATION_NONE;
    set_admittance(engine);
    engine_plan_soon(engine);
    control->waiter.done(control->waiter.context, failure);
}

/* Aborting */

/* The generations of one request are neighbours, and share the memory of its id. */
static bool opens_request(const struct generation *generation, const char **last_id)
{
    bool opens = generation->placement.request_id != *last_id;
    *last_id = generation->placement.request_id;
    return opens;
}

int32_t control_count_requests(const struct engine *engine)
{
    int32_t count = 0;
    const char *last_id = NULL;
    const struct generation *generation;
    TAILQ_FOREACH (generation, &engine->router.generations, placement.all)
        count += !generation->placement.is_trial && opens_request(generation, &last_id);
    return count;
}

/* Ending one generation may cancel any other, so the chosen ones first move to the front of the list. */
int32_t control_abort(struct engine *engine, bool (*is_chosen)(const void *context, const char *id),
                      const void *context)
{
    struct generation_list *all = &engine->router.generations;
    int32_t count = 0;
    const char *last_id = NULL;
    for (struct generation *generation = TAILQ_FIRST(all), *next; generation; generation = next) {
        next = TAILQ_NEXT(generation, placement.all);
        if (generation->placement.is_trial ||
            (is_chosen && !is_chosen(context, generation->placement.request_id)))
            continue;
        count += opens_request(generation, &last_id);
        generation->placement.is_to_be_aborted = true;
        TAILQ_REMOVE(all, generation, placement.all);
        TAILQ_INSERT_HEAD(all, generation, placement.all);
    }
    while (!TAILQ_EMPTY(all) && TAILQ_FIRST(all)->placement.is_to_be_aborted)
        generation_abort(TAILQ_FIRST(all));
    return count;
}

void control_forget_prefixes(struct engine *engine, bool running, bool outside)
{
    uint64_t *salt = &engine->control.outside_salt;
    if (outside)
        CHECK(getrandom(salt, sizeof *salt, 0) == sizeof *salt);
    if (running)
        routing_hold_all(&engine->router);
    const struct replica *replica;
    TAILQ_FOREACH (replica, engine->router.replicas, all)
        if (replica->scheduler)
            scheduler_forget_prefixes(replica->scheduler, *salt);
    engine_plan_soon(engine);
}

/* Pausing and sleeping */

static void set_pause(struct engine *engine, enum pause_mode mode)
{
    engine->control.pause = mode;
    if (mode == PAUSE_ABORT)
        control_abort(engine, NULL, NULL);
    set_admittance(engine);
}

/* The pause may change during an update, which holds all requests anyway. */
static bool may_change_pause(const struct engine *engine, struct error *error)
{
    return engine->control.operation == OPERATION_UPDATE || require_no_operation(engine, error);
}

bool control_pause(struct engine *engine, enum pause_mode mode, bool clears_cache,
                   struct control_waiter waiter, struct error *error)
{
    if (!(mode == PAUSE_WAIT ? require_no_operation : may_change_pause)(engine, error))
        return false;
    set_pause(engine, mode);
    if (mode == PAUSE_WAIT) {
        engine->control.clears_after_wait = clears_cache;
        begin_operation(engine, OPERATION_PAUSE, waiter);
        return true;
    }
    if (clears_cache)
        control_forget_prefixes(engine, false, false);
    waiter.done(waiter.context, NULL);
    return true;
}

bool control_resume(struct engine *engine, struct error *error)
{
    if (!may_change_pause(engine, error))
        return false;
    if (engine->control.asleep & SLEEP_MEMORY)
        return FAIL(error, "the server is asleep; /wake_up resumes it");
    engine->control.asleep = 0;
    engine->control.pauses_after_update = false;
    set_pause(engine, PAUSE_NONE);
    engine_plan_soon(engine);
    return true;
}

bool control_sleep(struct engine *engine, unsigned parts, enum pause_mode mode, struct control_waiter waiter,
                   struct error *error)
{
    if (!require_no_operation(engine, error))
        return false;
    set_pause(engine, mode);
    engine->control.to_sleep = parts;
    begin_operation(engine, OPERATION_BEFORE_SLEEP, waiter);
    return true;
}

static void fall_asleep(struct engine *engine)
{
    struct control *control = &engine->control;
    control->asleep |= control->to_sleep;
    if (!(control->to_sleep & SLEEP_MEMORY)) {
        end_operation(engine, NULL);
        return;
    }
    control->operation = OPERATION_SLEEP;
    cluster_sleep(engine->cluster);
    set_admittance(engine);
}

bool control_wake(struct engine *engine, unsigned parts, struct control_waiter waiter, struct error *error)
{
    struct control *control = &engine->control;
    if (!require_no_operation(engine, error))
        return false;
    if (control->asleep & ~parts & SLEEP_MEMORY) {
        control->asleep &= ~parts;
        waiter.done(waiter.context, NULL);
        return true;
    }
    begin_operation(engine, OPERATION_WAKE, waiter);
    if (is_unloaded(engine))
        cluster_wake(engine->cluster);
    else
        control_on_changed(engine, NULL);
    return true;
}

/* New weights */

void control_set_version(struct engine *engine, const char *version)
{
    free(engine->shared.weight_version);
    engine->shared.weight_version = memory_duplicate_string(version);
}

bool control_update(struct engine *engine, const struct weight_update *update, struct control_waiter waiter,
                    struct error *error)
{
    if (!require_no_operation(engine, error))
        return false;
    if (update->aborts_requests)
        control_abort(engine, NULL, NULL);
    engine->control.next_version = update->version ? memory_duplicate_string(update->version) : NULL;
    engine->control.pauses_after_update = update->stays_paused;
    begin_operation(engine, OPERATION_UPDATE, waiter);
    cluster_update(engine->cluster, &update->weights);
    set_admittance(engine);
    return true;
}

static void take_new_weights(struct engine *engine)
{
    struct control *control = &engine->control;
    char count[24];
    snprintf(count, sizeof count, "%" PRIu64, ++control->updates);
    control_set_version(engine, control->next_version ? control->next_version : count);
    struct generation *generation;
    TAILQ_FOREACH (generation, &engine->router.generations, placement.all)
        generation_drop_unreported(generation);
    if (control->pauses_after_update && control->pause == PAUSE_NONE)
        control->pause = PAUSE_KEEP;
}

void control_on_changed(void *context, const char *failure)
{
    struct engine *engine = context;
    struct control *control = &engine->control;
    if (engine->stopped)
        return;
    if (!failure && control->operation == OPERATION_UPDATE)
        take_new_weights(engine);
    if (!failure && control->operation == OPERATION_WAKE && control->asleep) {
        control->asleep = 0;
        control->pause = PAUSE_NONE;
    }
    end_operation(engine, failure);
}

/* The engine's side */

void control_tend(struct engine *engine)
{
    struct control *control = &engine->control;
    struct generation_list *all = &engine->router.generations;
    set_admittance(engine);
    if (engine->draining && is_unloaded(engine))
        control_abort(engine, NULL, NULL);
    /* A trainer that has paused will try another update, so its requests wait for that. */
    while (cluster_mode(engine->cluster) == CLUSTER_WITHOUT_WEIGHTS && control->pause != PAUSE_KEEP &&
           !TAILQ_EMPTY(all))
        generation_fail(TAILQ_FIRST(all), FINISH_UNAVAILABLE, cluster_trouble(engine->cluster));
    if (control->pause == PAUSE_WAIT && !TAILQ_EMPTY(all) && !is_unloaded(engine))
        return;
    if (control->operation == OPERATION_BEFORE_SLEEP)
        fall_asleep(engine);
    if (control->operation != OPERATION_PAUSE)
        return;
    if (control->clears_after_wait)
        control_forget_prefixes(engine, false, false);
    end_operation(engine, NULL);
}

void control_stop(struct engine *engine, const char *reason)
{
    if (engine->control.operation != OPERATION_NONE)
        end_operation(engine, reason);
}

struct control_status control_status(const struct engine *engine)
{
    const struct control *control = &engine->control;
    const char *refusal = control->pause == PAUSE_NONE || control->pause == PAUSE_KEEP ? NULL
                          : control->asleep ? "the server is asleep; try again after /wake_up"
                                            : "the server is paused; try again after /resume";
    bool has_trouble = cluster_mode(engine->cluster) == CLUSTER_WITHOUT_WEIGHTS;
    return (struct control_status){.is_paused = control->pause != PAUSE_NONE,
                                   .is_sleeping = control->asleep != 0,
                                   .is_unloaded = is_unloaded(engine),
                                   .is_updating = control->operation == OPERATION_UPDATE,
                                   .refusal = has_trouble ? cluster_trouble(engine->cluster) : refusal,
                                   .version = engine->shared.weight_version,
                                   .weights = cluster_weights(engine->cluster)};
}
