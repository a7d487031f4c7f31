/* What the handlers of all routes share. No JSON passes from this folder to the engine. */
#pragma once

#include "base/json.h"
#include "coordinator/api/image_rules.h"
#include "coordinator/engine/adapter_registry.h"
#include "coordinator/engine/control.h"
#include "coordinator/engine/workers.h"
#include "coordinator/http/server.h"
#include "coordinator/telemetry/telemetry.h"
#include "coordinator/text/grammar/grammar.h"
#include "coordinator/text/jinja/chat_template.h"
#include "model/tasks/settings.h"

/* The served model. It never changes once the engine is ready, so worker threads read it without locks. */
struct served_model {
    const char *const *names; /* the first is the one that replies use */
    int32_t name_count;
    const char *root; /* MODEL, as it was given */
    /* If MODEL is an adapter, `names` refer to the adapter (registered under the first of them), and this
     * name to its base model. */
    const char *base_name;
    struct adapter_registry *adapters; /* NULL on a server without adapters */
    int64_t created;
    int32_t vocabulary_size;
    int32_t max_context;
    const struct generation_config *generation;
    struct task_config task;
    const struct task_settings *settings;      /* the coordinator's settings for a forward-only task */
    const struct tokenizer *tokenizer;         /* NULL with dummy weights and no tokenizer.json */
    const struct chat_template *chat_template; /* may be NULL */
    const struct image_rules *images;          /* NULL if the model takes only text */
    const char *tokenizer_folder;
    struct api_options options;
    const struct link_setup *setup; /* as the server started */
    const char *config_overrides;   /* --hf-overrides, or NULL */
    const cJSON *config; /* config.json with those, as the server started; NULL without admin routes */
    struct grammar_compiler *grammars;
    struct reply_format format;
    struct response_store *responses; /* it has a lock of its own */
};

struct api {
    struct served_model model;
    struct event_base *loop;
    struct engine *engine;
    struct workers *workers;
    struct telemetry *telemetry;
    int32_t sequences_per_replica;
    struct workers *fetchers;     /* threads for requests that may download from the hub; NULL if none may */
    ARRAY(struct api_job *) held; /* requests that came before the first shards were ready */
    /* Large bodies wait here while those being parsed could use up the memory budget. */
    ARRAY(struct api_job *) unread;
    size_t reading_bytes;
    struct buffer event; /* where all streams write their events, so that it stays in the CPU's cache */
};

struct http_site api_site(struct api *api, const struct api_options *options);
/* Lets the held requests proceed or, if `refusal` is not NULL, refuses them with that message. */
void api_release_held(struct api *api, const char *refusal);

/* The rest of this file is for route handlers. */

struct api_error {
    int status; /* 400 unless set */
    struct error error;
};

/* Appends an error in one dialect's shape, and returns the HTTP status that the dialect uses for it. */
typedef int api_error_writer(struct buffer *out, int status, const char *message);

/* The `data` of an HTTP route. A route without it writes errors in OpenAI's shape. */
struct api_route {
    api_error_writer *write_error;
    const struct dialect *dialect; /* for a route that runs the model */
    /* Both may be NULL. */
    const char *model_prefix; /* an unknown `model` that starts with it means the served model */
    const char *id_header;    /* repeats the request's id */
};

/* Both write the error in the shape of the exchange's route. */
int api_write_error(const struct http_exchange *exchange, struct buffer *out, int status,
                    const char *message);
void api_reply_error(struct http_exchange *exchange, int status, const char *message);
/* Sends `body` with status 200, and frees it. */
void api_reply(struct http_exchange *exchange, struct buffer *body);

/* What health routes report. */
bool api_can_serve(const struct api *api);
/* Every route that needs the model calls this. It sends 503 and returns false before the first shards are
 * ready, and once the server is stopping. */
bool api_require_ready(const struct api *api, struct http_exchange *exchange);
/* Like `api_require_ready`, and also sends 503 in a pause that takes no requests, and 429 while the queue is
 * full. Call it just before generations start. */
bool api_require_room(const struct api *api, struct http_exchange *exchange);

/* The base model or adapter that a request runs on: see model_choice.h. */
struct model_choice {
    const char *name;        /* points into `served_model` or into the adapter */
    struct adapter *adapter; /* a counted reference; NULL for the base model */
};

/* A request whose body is a JSON object. */
struct api_input {
    const struct served_model *model;
    const struct api_route *route;  /* may be NULL */
    struct model_choice chosen;     /* named by the path or the body */
    char id[HTTP_MAX_ID_BYTES + 1]; /* the exchange's request id */
    size_t key_number;              /* see http_key_number */
    cJSON *body;
    const char *query; /* may be NULL */
    const char *tail;  /* the bytes after the JSON, in Triton's binary form */
    size_t tail_length;
};

struct api_handler {
    /* Runs on a worker. Returns what `finish` needs, or NULL with the error set. The input is freed
     * afterwards. */
    void *(*prepare)(const struct api_input *input, struct api_error *error);
    /* Runs on the event loop, and takes ownership of the exchange and of `prepared`. The client may have
     * left. */
    void (*finish)(struct api *api, struct http_exchange *exchange, void *prepared);
    bool ignores_body;
    bool may_download; /* so it runs on a fetcher */
    bool joins_queue;  /* if so, a full queue refuses the request before its body is parsed */
};

void api_handle(struct api *api, struct http_exchange *exchange, const struct api_handler *handler);
/* A handler's `finish`, for a `prepare` that returns the whole reply as a new `struct buffer`. */
void api_send_prepared(struct api *api, struct http_exchange *exchange, void *reply);

/* Parses a request's JSON, or JSON inside one of its strings, within the server's limits. */
cJSON *api_parse(const struct served_model *model, const char *text, size_t length, struct error *error);
/* Refuses an object with too many members: each field look-up walks them all, and may be repeated for each
 * prompt. */
bool api_check_field_count(const cJSON *object, struct error *error);

uint64_t api_random(void);

/* Starts an item of a list or a member of an object: appends a comma unless one has just been opened. */
struct buffer *api_next_item(struct buffer *out);
/* Appends a JSON list. */
void api_write_token_ids(struct buffer *out, const struct token_list *tokens);
/* Always writes a number, even for a token whose probability is zero. */
void api_write_logprob(struct buffer *out, float logprob);

/* Route handlers. `api` is a `struct api`. */
void status_health(void *api, struct http_exchange *exchange);
void status_version(void *api, struct http_exchange *exchange);
void status_models(void *api, struct http_exchange *exchange);
void status_model(void *api, struct http_exchange *exchange);
void status_cluster(void *api, struct http_exchange *exchange);
void status_metrics(void *api, struct http_exchange *exchange);
