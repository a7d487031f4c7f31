/* The links to one group of shards, from their hellos to the first failure: the setup, then plans out and
 * results in, and the watch for shards that are silent or stuck. */
#pragma once

#include "comm/link/plan.h"
#include "coordinator/cluster/gate.h"

/* Deadlines count ticks and not the clock, so a coordinator that was itself held up blames nobody. */
#define TICK_SECONDS 0.1

enum group_state {
    GROUP_GATHERING, /* not all shards have said hello */
    GROUP_GATHERED,
    GROUP_LOADING,
    GROUP_READY,
};

struct group_member {
    struct shard_group *group;
    struct bufferevent *link; /* NULL until it has said hello */
    struct link_identity identity;
    struct link_seat seat;
    struct link_status status;
    struct link_shard report;
    double silent_seconds;
    bool ready;
};

/* One shard's word on a LINK_LOAD_ADAPTER. */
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

/* All run from the loop. */
struct group_events {
    /* False, with the reason, fails the group. */
    bool (*ready)(void *context, struct error *error);
    /* False if the result answers no plan. */
    bool (*result)(void *context, const struct step_result *result);
    /* False if it answers no load. */
    bool (*adapter_answer)(void *context, const struct adapter_answer *answer);
    /* Must destroy the group. */
    void (*failed)(void *context, const char *reason);
    void *context;
};

/* Others may read it, and set the members' seats. */
struct shard_group {
    enum group_state state;
    int32_t count;
    int32_t arrived; /* members that have reached the next state */
    struct group_member *members;
    struct layout layout;     /* from GROUP_LOADING on; once ready, the one that the shards took */
    struct layout gpu_layout; /* see `struct link_setup` */
    bool stages_follow_hosts; /* they took that one, and it was another */
    struct link_ready limits; /* once ready */
    double idle_seconds;      /* in which it should have got on, and no shard did */
    int64_t unanswered;       /* plans */
    int64_t unanswered_loads; /* of adapters, counted once for each shard */
    double load_seconds;      /* for which there have been some, and no answer */
    struct group_events events;
    struct buffer out;
    ARRAY(struct sample) samples;
    ARRAY(float) values;
};

struct shard_group *shard_group_create(int32_t count, struct group_events events);
/* Closes the links, which makes the shards exit. They are told `reason`, if there is one. */
void shard_group_destroy(struct shard_group *group, const char *reason);

/* Takes the link, unless the shard does not fit the group. */
bool shard_group_add(struct shard_group *group, struct bufferevent *link,
                     const struct link_identity *identity);
/* Sends each member `setup` with its own seat. */
void shard_group_load(struct shard_group *group, struct link_setup setup);
void shard_group_send(struct shard_group *group, const struct plan *plan);
void shard_group_load_adapter(struct shard_group *group, const struct link_adapter *order);

/* Call every TICK_SECONDS. False, with the shard to blame, if one has been silent or a step has been stuck
 * for `step_timeout`. */
bool shard_group_tick(struct shard_group *group, double step_timeout, struct error *error);
/* Says which shard keeps the others from becoming ready. */
void shard_group_name_late(const struct shard_group *group, struct error *error);
/* The member that has got least far in loading. */
const struct group_member *shard_group_slowest(const struct shard_group *group);
