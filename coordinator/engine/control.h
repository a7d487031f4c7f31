/* What an operator, or a trainer, can ask of the engine: to pause, to sleep, to take other weights, to forget
 * prefixes and to abort requests. The engine must have opened. Event loop only. */
#pragma once

#include "coordinator/engine/engine.h"

/* What becomes of the requests that are under way. In all but PAUSE_KEEP, new ones are refused. */
enum pause_mode {
    PAUSE_NONE,
    PAUSE_ABORT,
    PAUSE_WAIT, /* they run to their end */
    PAUSE_KEEP, /* they stand still, and new ones join them */
};

/* The shards give all of their memory back, and take it again once neither of the first two sleeps. */
enum sleep_part {
    SLEEP_WEIGHTS = 1,
    SLEEP_KV_CACHE = 2,
    SLEEP_SCHEDULING = 4,
    SLEEP_ALL = 7,
};

/* `done` is called once, perhaps at once. `failure` is NULL after a success. */
struct control_waiter {
    void (*done)(void *context, const char *failure);
    void *context;
};

struct weight_update {
    struct link_weights weights;
    const char *version; /* NULL for the number of updates so far */
    bool aborts_requests;
    bool stays_paused;
};

/* These return false, and never call the waiter, if they conflict with the engine's state or with another
 * operation that is under way. */
bool control_pause(struct engine *engine, enum pause_mode mode, bool clears_cache,
                   struct control_waiter waiter, struct error *error);
bool control_resume(struct engine *engine, struct error *error);
/* `parts` is SLEEP_SCHEDULING or SLEEP_ALL. */
bool control_sleep(struct engine *engine, unsigned parts, enum pause_mode mode, struct control_waiter waiter,
                   struct error *error);
/* Once no part sleeps, it also resumes. An engine without weights tries its last ones again. */
bool control_wake(struct engine *engine, unsigned parts, struct control_waiter waiter, struct error *error);
/* Requests stand still meanwhile. Afterwards all their KV is computed again, with the new weights. */
bool control_update(struct engine *engine, const struct weight_update *update, struct control_waiter waiter,
                    struct error *error);

/* `running` has the running requests computed again too, and `outside` covers host memory and disk. */
void control_forget_prefixes(struct engine *engine, bool running, bool outside);
/* Aborts the requests for whose id `is_chosen` holds, or all if that is NULL. Returns how many. */
int32_t control_abort(struct engine *engine, bool (*is_chosen)(const void *context, const char *id),
                      const void *context);
void control_set_version(struct engine *engine, const char *version);

struct control_status {
    bool is_paused;
    bool is_sleeping;
    bool is_unloaded; /* the shards hold no model, and will not until the operator asks */
    bool is_updating;
    const char *refusal; /* NULL, or why a new request cannot be taken */
    const char *version; /* valid until the next change */
    const struct link_weights *weights;
};

struct control_status control_status(const struct engine *engine);
/* How many requests are under way. */
int32_t control_count_requests(const struct engine *engine);
