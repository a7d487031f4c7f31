/* Connects requests, schedulers and replicas: token ids go in, and text comes out a token at a time. When a
 * replica's shards are lost, its generations continue on another replica or wait for new shards. The engine
 * knows no wire format, and trusts its callers to have validated each request. Event loop only. */
#pragma once

#include "base/histogram.h"
#include "coordinator/cluster/cluster.h"
#include "coordinator/engine/generation.h"

/* What these fields point to must outlive the engine. */
struct engine_config {
    const struct link_setup *setup;
    const struct generation_config *generation;
    bool prefix_caching;
    void (*on_replica_ready)(void *context, const struct replica *replica);
    /* Generations may be started from now on. */
    void (*on_opened)(void *context, int32_t max_context);
    /* The engine has stopped by itself: with a `failure`, or with NULL because it has drained. */
    void (*on_stopped)(void *context, const char *failure);
    void *context;
    struct speculation_options speculation;
};

enum engine_state {
    ENGINE_STARTING,
    ENGINE_SERVING, /* or paused, asleep or taking new weights, as control.h tells */
    ENGINE_WITHOUT_WEIGHTS,
    ENGINE_RECOVERING, /* no replica is ready; generations are accepted, and wait */
    ENGINE_DRAINING,
    ENGINE_STOPPED,
};

struct engine_counts {
    /* Summed over replicas; `waiting` includes generations on no replica. */
    struct scheduler_counts schedulers;
    uint64_t replayed; /* generations whose shards were lost */
    uint64_t losses;   /* how often a ready replica was lost */
    const struct histogram *step_rows;
};

struct engine *engine_create(struct event_base *loop, struct engine_config config);
void engine_start(struct engine *engine, struct shard_source source, struct cluster_limits limits);
/* Call before the event loop runs. Without a tokenizer, events have tokens but no text. */
void engine_use_tokenizer(struct engine *engine, const struct tokenizer *tokenizer);
/* Accepts no more generations, and stops when the last has ended. */
void engine_drain(struct engine *engine);
/* Fails every generation and accepts no more. */
void engine_stop(struct engine *engine, const char *reason);
void engine_destroy(struct engine *engine);

enum engine_state engine_state(const struct engine *engine);
const struct replica_list *engine_replicas(const struct engine *engine);
struct engine_counts engine_counts(const struct engine *engine);
/* Fills an empty list with the LoRA adapters of the generations that run, or of those that wait. */
void engine_list_adapters(const struct engine *engine, bool running, adapter_list *list);

/* The engine must have opened, and not stopped. */
struct generation *engine_generate(struct engine *engine, const struct generation_request *request,
                                   generation_callback callback, void *context);
/* Ends and frees the generation. No event follows. */
void engine_cancel(struct generation *generation);
