/* The life of a call to any route that generates: read on a worker, run, answered whole or as a stream, and
 * freed in one place, whether it finishes, fails or its client leaves. */
#pragma once

#include "coordinator/api/ability.h"
#include "coordinator/api/inference.h"

/* How one wire format is read and written. All but `read` and `write` may be NULL. */
struct dialect {
    size_t size;                    /* of its own struct, which starts with a `struct inference` */
    enum ability ability;           /* that the model must have */
    const struct api_route *pooled; /* takes the route's place if the model does not generate */
    /* On a worker: completes the task's request. */
    bool (*read)(struct inference *inference, const struct api_input *input, struct error *error);
    /* On any thread: appends the whole reply; or in a stream the last event, if there is one. */
    void (*write)(struct inference *inference, struct buffer *out);
    /* In a stream: appends the event for the choice's newest token. */
    void (*write_event)(struct inference *inference, struct choice *choice, struct buffer *out);
    /* After `write`, for a whole reply. */
    void (*add_headers)(const struct inference *inference, struct http_exchange *exchange);
    /* Frees its own members. */
    void (*release)(struct inference *inference);
    /* Makes a list of bodies of one. The reply is then a list too, with an error in the place of each that
     * fails. */
    cJSON *(*split)(cJSON *body, struct error *error);
    /* Another route that has the same path and is meant by this body, or NULL. */
    const struct api_route *(*divert)(const cJSON *body);
    /* Whether the reply repeats the prompt's token ids for each choice. */
    bool (*lists_prompt_ids)(const struct inference *inference);
    bool ends_with_done; /* a stream's last event is [DONE] */
};

/* The input's own route, unless `divert` or `pooled` gives another. */
const struct api_route *call_choose_route(const struct api_input *input);

/* The handler of a route whose `struct api_route` has a dialect. */
void call_handle(void *api, struct http_exchange *exchange);
