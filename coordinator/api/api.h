/* What the handlers of all routes share. JSON ends in this folder. */
#pragma once

#include "base/json.h"
#include "coordinator/api/image_rules.h"
#include "coordinator/engine/adapter_registry.h"
#include "coordinator/engine/engine.h"
#include "coordinator/engine/workers.h"
#include "coordinator/http/server.h"
#include "coordinator/telemetry/telemetry.h"
#include "coordinator/text/grammar/grammar.h"
#include "coordinator/text/jinja/chat_template.h"
#include "model/tasks/settings.h"

/* Never changes once the engine is ready, so workers read it freely. */
struct served_model {
    const char *const *names; /* the first is the one that replies use */
    int32_t name_count;
    const char *root; /* MODEL, as it was given */
    /* If MODEL is an adapter, `names` stand for the adapter that has the first of them, and this for its
     * base. */
    const char *base_name;
    struct adapter_registry *adapters; /* NULL on a server without any */
    int64_t created;
    int32_t vocabulary_size;
    int32_t max_context;
    const struct generation_config *generation;
    struct task_config task;
    const struct task_settings *settings;      /* of a forward-only task */
    const struct tokenizer *tokenizer;         /* NULL with dummy weights and no tokenizer.json */
    const struct chat_template *chat_template; /* may be NULL */
    const struct image_rules *images;          /* NULL if it takes only text */
    const char *tokenizer_folder;
    struct api_options options;
    struct grammar_compiler *grammars;
    struct reply_syntax syntax;
};

struct api {
    struct served_model model;
    struct engine *engine;
    struct workers *workers;
    struct telemetry *telemetry;
    int32_t sequences_per_replica;
    struct workers *fetchers;     /* for requests that may wait for the hub; NULL if none can */
    ARRAY(struct api_job *) held; /* requests that came before the first shards were ready */
    /* Huge bodies wait while those that are being read may take all of the memory budget. */
    ARRAY(struct api_job *) unread;
    size_t reading_bytes;
};

struct http_site api_site(struct api *api);
/* Lets the held requests go on, or refuses them with `refusal`. */
void api_release_held(struct api *api, const char *refusal);

/* For the handlers. */

struct api_error {
    int status; /* 400 unless set */
    struct error error;
};

/* Appends an error in one dialect's shape, and returns the status that the dialect has for it. */
typedef int api_error_writer(struct buffer *out, int status, const char *message);

/* The `data` of a route. A route without any has OpenAI's errors. */
struct api_route {
    api_error_writer *write_error;
    const struct dialect *dialect; /* for a route that generates */
};

/* These two use the shape of the exchange's route. */
int api_write_error(const struct http_exchange *exchange, struct buffer *out, int status,
                    const char *message);
void api_reply_error(struct http_exchange *exchange, int status, const char *message);
/* Sends `body` with status 200, and frees it. */
void api_reply(struct http_exchange *exchange, struct buffer *body);

/* What health routes report. */
bool api_can_serve(const struct api *api);
/* The gate of every route that needs the model. False, with 503 sent, before the first shards are ready and
 * once the server is stopping. */
bool api_require_ready(const struct api *api, struct http_exchange *exchange);
/* The same just before generations start, where it also refuses with 429 while the queue is full. */
bool api_require_room(const struct api *api, struct http_exchange *exchange);

/* What a request runs on: see model_choice.h. */
struct model_choice {
    const char *name;        /* one of the model's own strings, or the adapter's */
    struct adapter *adapter; /* held; NULL for the base model */
};

/* A request whose body is a JSON object. */
struct api_input {
    const struct served_model *model;
    const struct api_route *route;  /* may be NULL */
    struct model_choice chosen;     /* by the path or the body */
    char id[HTTP_MAX_ID_BYTES + 1]; /* the exchange's */
    cJSON *body;
    const char *query; /* may be NULL */
    const char *tail;  /* the bytes after the JSON, in Triton's binary form */
    size_t tail_length;
};

struct api_handler {
    /* On a worker: what `finish` needs, or NULL with the error set. The input does not outlive it. */
    void *(*prepare)(const struct api_input *input, struct api_error *error);
    /* On the loop: takes over the exchange and what was prepared. The client may have left. */
    void (*finish)(struct api *api, struct http_exchange *exchange, void *prepared);
    bool ignores_body;
    bool joins_queue; /* so a full queue refuses it before its body is parsed */
};

void api_handle(struct api *api, struct http_exchange *exchange, const struct api_handler *handler);

/* A request's JSON, or JSON within one of its strings. */
cJSON *api_parse(const struct served_model *model, const char *text, size_t length, struct error *error);
/* For an object whose members are fields. Each look-up walks them all, and may be made for each prompt. */
bool api_check_field_count(const cJSON *object, struct error *error);

uint64_t api_random(void);

/* Starts an item of a list or a member of an object: appends a comma unless one has just been opened. */
struct buffer *api_next_item(struct buffer *out);
/* Appends a JSON list. */
void api_write_token_ids(struct buffer *out, const struct token_list *tokens);
/* Always a number, even for a token that cannot occur. */
void api_write_logprob(struct buffer *out, float logprob);

/* Each takes a `struct api`. */
void status_health(void *api, struct http_exchange *exchange);
void status_version(void *api, struct http_exchange *exchange);
void status_models(void *api, struct http_exchange *exchange);
void status_cluster(void *api, struct http_exchange *exchange);
void status_metrics(void *api, struct http_exchange *exchange);
