/* Joins requests, the scheduler, the shards and the text: token ids go in, and text comes out a token at a
 * time. It knows no wire format, and trusts its callers to have validated each request. Loop thread only. */
#pragma once

#include <event2/event.h>

#include "coordinator/engine/generation.h"
#include "coordinator/engine/replica.h"

/* What these point to must outlive the engine. */
struct engine_config {
    const struct link_setup *setup;
    const struct generation_config *generation;
    const struct tokenizer *tokenizer; /* NULL gives tokens without text */
    bool prefix_caching;
    void (*on_ready)(void *context);
    /* The shards are gone, and every generation has been failed. */
    void (*on_failed)(void *context, const char *reason);
    void *context;
};

struct engine *engine_create(struct event_base *loop, struct engine_config config);
/* Gives the engine the link to its shards. */
void engine_attach(struct engine *engine, int link_socket);
/* Fails every generation and takes no more. */
void engine_stop(struct engine *engine, const char *reason);
void engine_destroy(struct engine *engine);

/* NULL unless generations can be started. */
const struct replica_report *engine_report(const struct engine *engine);
struct scheduler_counts engine_counts(const struct engine *engine);

struct generation *engine_generate(struct engine *engine, const struct generation_request *request,
                                   generation_callback callback, void *context);
/* No event follows. */
void engine_cancel(struct generation *generation);
