/* A call to any route that runs the model: it is parsed on a worker, run, answered whole or as a stream, and
 * freed in one place, whether it finishes, fails or its client leaves. */
#pragma once

#include "coordinator/api/ability.h"
#include "coordinator/api/inference.h"

/* A dialect is one wire format: how its requests are read and its replies written. All functions but `read`
 * and `write` may be NULL. */
struct dialect {
    size_t size;                    /* of the dialect's own struct, which starts with a `struct inference` */
    enum ability ability;           /* what the model must be able to do */
    const struct api_route *pooled; /* the route to use instead if the model does not generate */
    /* Runs on a worker: fills and completes the inference's request. */
    bool (*read)(struct inference *inference, const struct api_input *input, struct error *error);
    /* Runs on any thread: appends the whole reply or, in a stream, the last event if there is one. */
    void (*write)(struct inference *inference, struct buffer *out);
    /* In a stream: appends the event for the choice's newest token. */
    void (*write_event)(struct inference *inference, struct choice *choice, struct buffer *out);
    /* In a stream that has been silent for a while: appends events that tell the client to go on waiting. */
    void (*write_keep_alive)(struct inference *inference, struct buffer *out);
    /* Appends the events that end a stream which has failed. Without it, the route's error is the event. */
    void (*write_failure)(struct inference *inference, const struct api_error *failure, struct buffer *out);
    /* Whether a request that `read` has refused gets its error as a stream, and not as a status. */
    bool (*fails_in_stream)(const struct inference *inference);
    /* Prefetches the dialect's own memory that `write_event` will use. */
    void (*prefetch_event)(const struct inference *inference, const struct choice *choice);
    /* Called after `write`, for a reply that is not streamed. */
    void (*add_headers)(const struct inference *inference, struct http_exchange *exchange);
    /* Frees the members of the dialect's own struct. */
    void (*release)(struct inference *inference);
    /* Splits one body into a list of bodies. The reply is then a list too, with an error in the place of each
     * that fails. */
    cJSON *(*split)(cJSON *body, struct error *error);
    /* Returns the route that this body is meant for, if another one shares the path; otherwise NULL. */
    const struct api_route *(*divert)(const cJSON *body);
    /* Whether the reply repeats the prompt's token ids for each choice. */
    bool (*lists_prompt_ids)(const struct inference *inference);
    bool ends_with_done; /* a stream's last event is [DONE] */
    /* The dialect writes any number of events at a time, one on each line. Each starts with its `type`, which
     * is also sent as the event's name. */
    bool names_events;
};

/* The input's own route, unless `divert` or `pooled` gives another. */
const struct api_route *call_choose_route(const struct api_input *input);

/* The handler of a route whose `struct api_route` has a dialect. */
void call_handle(void *api, struct http_exchange *exchange);
