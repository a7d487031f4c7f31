/* The coordinator's end of the link to one group of shards: the handshake, then plans out and results in. */
#pragma once

#include <event2/event.h>

#include "comm/link/plan.h"

struct replica_report {
    struct link_ready limits;
    int32_t shard_count; /* 0 until ready */
    struct link_shard *shards;
    struct link_times *times;
};

/* All run from the loop. None may destroy the replica. */
struct replica_events {
    void (*ready)(void *context);
    /* False if the result answers no plan. */
    bool (*result)(void *context, uint64_t plan_number, const struct sample *samples, int32_t count);
    /* The last event. */
    void (*failed)(void *context, const char *reason);
    void *context;
};

struct replica;

/* Takes the socket. `setup` must outlive the replica. */
struct replica *replica_create(struct event_base *loop, int socket, const struct link_setup *setup,
                               struct replica_events events);
/* Closes the link, which makes the shards exit. */
void replica_destroy(struct replica *replica);

void replica_send(struct replica *replica, const struct plan *plan);
const struct replica_report *replica_report(const struct replica *replica);

/* Whether a model can be split over this many shards. */
bool replica_check_shard_count(const struct model_config *model, int32_t shards, struct error *error);
