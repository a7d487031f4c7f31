/* The links to one group of shards, from their handshakes to the first failure. It sends the setup and the
 * plans, receives the results, and detects shards that are silent or stuck. */
#pragma once

#include "comm/link/plan.h"
#include "comm/link/weights.h"
#include "coordinator/cluster/gate.h"

/* Deadlines count ticks and not clock time, so a coordinator that was itself stalled blames no shard. */
#define TICK_SECONDS 0.1

enum group_state {
    GROUP_GATHERING, /* not all shards have connected */
    GROUP_GATHERED,
    GROUP_LOADING,
    GROUP_READY,
    GROUP_IDLE, /* it has its setup, and no model on its devices */
};

struct group_member {
    struct shard_group *group;
    struct bufferevent *link; /* NULL until the shard has connected */
    struct link_identity identity;
    struct link_seat seat;
    struct link_status status;
    struct link_shard report;
    double phase_began_at; /* when a status first named the present phase */
    double share_at_first; /* the `share_done` of that status */
    double silent_seconds;
    bool ready;
};

/* One shard's answer to a LINK_LOAD_ADAPTER. */
struct adapter_answer {
    const struct group_member *member;
    struct link_adapter_loaded loaded;
    struct error reason;
};

/* What a plan gave: samples, or a forward-only task's vectors. */
struct step_result {
    uint64_t plan_number;
    const struct sample *samples;
    int32_t sample_count;
    const float *values; /* of one vector after the other */
    size_t value_count;
};

/* All are called from the event loop. */
struct group_events {
    /* Returning false, with the error set, fails the group. */
    bool (*ready)(void *context, struct error *error);
    /* Returns false if the result matches no plan. */
    bool (*result)(void *context, const struct step_result *result);
    /* Returns false if the answer matches no adapter load. */
    bool (*adapter_answer)(void *context, const struct adapter_answer *answer);
    /* Takes the payload of LINK_OFFLOAD_FOUND. Returns false if it matches no query. */
    bool (*found)(void *context, struct link_reader payload);
    /* All shards have answered an order with LINK_ORDER_DONE. `failure` is NULL after a success. */
    void (*order_done)(void *context, const char *failure);
    /* Must destroy the group. */
    void (*failed)(void *context, const char *reason);
    void *context;
};

/* Other modules may read this struct, and set the members' seats. */
struct shard_group {
    enum group_state state;
    int32_t count;
    int32_t arrived; /* members that have reached the next state */
    struct group_member *members;
    struct layout layout;     /* set at GROUP_LOADING; once ready, the layout that the shards chose */
    struct layout gpu_layout; /* see `struct link_setup` */
    bool stages_follow_hosts; /* the shards chose `gpu_layout`, and it differed from the one offered */
    struct link_ready limits; /* set once the group is ready */
    double idle_seconds;      /* for which it has had work, and no shard has made progress */
    int64_t unanswered;       /* plans sent whose results have not come */
    int64_t unanswered_loads; /* adapter loads, counted once for each shard */
    double load_seconds;      /* for which loads have been pending without any answer */
    int32_t awaited;          /* answers to an order */
    struct error refusal;     /* the first failure among them, or empty */
    bool was_ready;
    bool failed_alone; /* its `refusal` is of a load outside any change, so the cluster gives it up */
    uint64_t round;    /* for changes.c */
    struct group_events events;
    struct buffer out;
    ARRAY(struct sample) samples;
    ARRAY(struct token_logprob) lists; /* of those samples */
    ARRAY(float) values;
};

struct shard_group *shard_group_create(int32_t count, struct group_events events);
/* Closes the links, which makes the shards exit. They are told `reason`, if there is one. */
void shard_group_destroy(struct shard_group *group, const char *reason);

/* Takes ownership of the link, unless the shard does not fit the group. */
bool shard_group_add(struct shard_group *group, struct bufferevent *link,
                     const struct link_identity *identity);
/* Sends each member `setup` with its own seat. */
void shard_group_load(struct shard_group *group, struct link_setup setup);
void shard_group_send(struct shard_group *group, const struct plan *plan);
/* Sends an order of comm/link/weights.h. Unless that is ORDER_FORGET, the group must not be busy. An order to
 * load or unload drops whatever else has not been answered. */
void shard_group_order(struct shard_group *group, const struct link_order *order);
static inline bool shard_group_is_busy(const struct shard_group *group)
{
    return group->state == GROUP_LOADING || group->awaited > 0;
}
/* Sends whole frames to the first shard of each stage, and empties `frames`. */
void shard_group_send_frames(const struct shard_group *group, struct buffer *frames);
void shard_group_load_adapter(struct shard_group *group, const struct link_adapter *order);

/* Call every TICK_SECONDS. Returns false, with an error that names the shard, if one has been silent or a
 * step has been stuck for `step_timeout`. */
bool shard_group_tick(struct shard_group *group, double step_timeout, struct error *error);
/* Says which shard keeps the others from becoming ready. */
void shard_group_name_late(const struct shard_group *group, struct error *error);
/* The member that has got least far in loading. */
const struct group_member *shard_group_slowest(const struct shard_group *group);
