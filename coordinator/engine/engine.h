/* Joins requests, the scheduler, the shards and the text: token ids go in, and text comes out a token at a
 * time. It knows no wire format, and trusts its callers to have validated each request. Loop thread only. */
#pragma once

#include <event2/event.h>

#include "coordinator/engine/replica.h"
#include "coordinator/schedule/scheduler.h"
#include "coordinator/text/stop.h"
#include "coordinator/text/tokenizer/tokenizer.h"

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

struct generation_request {
    const int32_t *prompt; /* copied */
    int32_t prompt_length;
    int32_t max_tokens; /* with the prompt, fits the context */
    struct sampling sampling;
    uint64_t cache_salt;
    const struct stop_set *stops; /* must outlive the generation */
    bool ignore_end_tokens;
    bool skip_special_tokens;
    bool continues_text;
};

enum finish_reason {
    FINISH_NONE,
    FINISH_STOP,
    FINISH_LENGTH,
    FINISH_FAILED,      /* this generation alone */
    FINISH_UNAVAILABLE, /* the engine has stopped */
};

/* One per token, or one for a failure. After any but FINISH_NONE, the generation is gone. */
struct generation_event {
    enum finish_reason finish;
    const char *failure;
    const struct sample *sample;
    bool hidden;      /* the token is not part of the text */
    const char *text; /* whole characters that no stop string can take back; may lag behind the tokens */
    size_t text_length;
    int32_t cached_tokens;
};

/* May cancel other generations, but not its own. */
typedef void (*generation_callback)(void *context, const struct generation_event *event);

struct engine;
struct generation;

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
