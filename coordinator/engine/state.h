/* What engine.c, which runs generations, shares with control.c, which does what an operator asks. */
#pragma once

#include "coordinator/engine/control.h"
#include "coordinator/engine/routing.h"

/* A request of the operator's that takes a while. */
enum operation {
    OPERATION_NONE,
    OPERATION_PAUSE,        /* waits for the running requests */
    OPERATION_BEFORE_SLEEP, /* likewise */
    OPERATION_SLEEP,
    OPERATION_WAKE,
    OPERATION_UPDATE,
};

/* All zeros at first. */
struct control {
    enum pause_mode pause;
    unsigned asleep; /* the bits of `enum sleep_part` */
    enum operation operation;
    struct control_waiter waiter; /* for that operation */
    bool clears_after_wait;       /* of OPERATION_PAUSE */
    unsigned to_sleep;            /* what OPERATION_BEFORE_SLEEP will put to sleep */
    char *next_version;           /* of OPERATION_UPDATE; may be NULL */
    bool pauses_after_update;
    uint64_t updates;
    uint64_t outside_salt; /* see `scheduler_forget_prefixes` */
};

struct engine {
    struct event_base *loop;
    struct engine_config config;
    const struct task_path *path;
    struct cluster *cluster;
    struct router router;
    struct generation_shared shared;
    struct control control;
    struct event *plan_soon;
    bool opened;
    bool draining;
    bool stopped;
    bool has_idle_replica; /* a replica has just become idle */
    struct scheduler_counts of_past_schedulers;
    uint64_t losses;
    struct histogram step_rows;
    struct buffer frames; /* for a replica's shards, beside its plans */
};

/* Plans after the loop's other events, so that requests that arrive together share a step. */
static inline void engine_plan_soon(struct engine *engine)
{
    event_active(engine->plan_soon, EV_TIMEOUT, 0);
}

/* Call it before each round of plans. */
void control_tend(struct engine *engine);
/* For `cluster_events.changed`. The context is the engine. */
void control_on_changed(void *context, const char *failure);
/* Fails the operation that is under way, if there is one. */
void control_stop(struct engine *engine, const char *reason);
