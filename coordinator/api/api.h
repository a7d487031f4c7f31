/* The routes, and what their handlers share. JSON ends in this folder. */
#pragma once

#include "common/json.h"
#include "coordinator/engine/engine.h"
#include "coordinator/engine/workers.h"
#include "coordinator/http/server.h"
#include "coordinator/text/jinja/chat_template.h"

/* Never changes once the engine is ready, so workers read it freely. */
struct served_model {
    const char *const *names; /* the first is the one that replies use */
    int32_t name_count;
    const char *root; /* MODEL, as it was given */
    int64_t created;
    int32_t vocabulary_size;
    int32_t max_context;
    const struct generation_config *generation;
    const struct tokenizer *tokenizer;         /* NULL with dummy weights and no tokenizer.json */
    const struct chat_template *chat_template; /* may be NULL */
};

struct api {
    struct served_model model;
    struct engine *engine;
    struct workers *workers;
};

struct http_site api_site(struct api *api);

/* For the handlers. */

struct api_error {
    int status; /* 400 unless set */
    struct error error;
};

/* Errors have OpenAI's shape. */
void api_write_error(struct buffer *out, int status, const char *message);
void api_reply_error(struct http_exchange *exchange, int status, const char *message);
/* Sends `body` with status 200, and frees it. */
void api_reply(struct http_exchange *exchange, struct buffer *body);
/* False, with 503 sent, while nothing can be served. */
bool api_require_ready(const struct api *api, struct http_exchange *exchange);

/* A route that takes a JSON object. */
struct api_handler {
    /* On a worker: what `finish` needs, or NULL with the error set. The body's `model` has been checked. */
    void *(*prepare)(const struct served_model *model, cJSON *body, struct api_error *error);
    /* On the loop: takes over the exchange and what was prepared. The client may have left. */
    void (*finish)(struct api *api, struct http_exchange *exchange, void *prepared);
};

void api_handle(struct api *api, struct http_exchange *exchange, const struct api_handler *handler);

uint64_t api_random(void);

/* Each takes a `struct api`. */
void openai_chat_completions(void *api, struct http_exchange *exchange);
void openai_completions(void *api, struct http_exchange *exchange);
void tokens_tokenize(void *api, struct http_exchange *exchange);
void tokens_detokenize(void *api, struct http_exchange *exchange);
void status_health(void *api, struct http_exchange *exchange);
void status_version(void *api, struct http_exchange *exchange);
void status_models(void *api, struct http_exchange *exchange);
void status_cluster(void *api, struct http_exchange *exchange);
