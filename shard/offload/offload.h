/* A shard's KV in host memory and on disk; comm/link/offload.h has the protocol. Every function takes NULL
 * for `offload`, and is for the stepping thread. */
#pragma once

#include "comm/link/offload.h"
#include "comm/link/plan.h"
#include "shard/memory/kv_cache.h"

struct offload;

struct offload_config {
    const struct offload_options *options;
    uint64_t host_bytes;                  /* this shard's */
    struct offload_key identity;          /* of all that changes this shard's KV, besides a request */
    const struct kv_cache *drafter_cache; /* all zeros without a drafter */
};

/* The back end and the cache must outlive it. */
struct offload *offload_create(struct backend *backend, const struct kv_cache *cache,
                               const struct offload_config *config, struct error *error);
void offload_destroy(struct offload *offload);

/* Sends whole frames to the coordinator, from any thread. */
struct offload_answers {
    void (*send)(void *context, const struct buffer *frames);
    void *context;
};

void offload_start(struct offload *offload, struct offload_answers answers);
/* Returns once the files that were waiting are written. */
void offload_stop(struct offload *offload);

/* Between a stop and a start: empties the host memory, and gives later files this identity. Not for NULL. */
void offload_renew(struct offload *offload, struct offload_key identity);

/* False, with nothing done, if it is not one of the protocol's frames. */
bool offload_take(struct offload *offload, enum link_frame frame, struct link_reader payload);
/* Call it before the plan's copies and its step. */
void offload_before_plan(struct offload *offload, const struct plan *plan);
