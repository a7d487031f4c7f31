/* Worker threads, for work that grows with a request's size and would otherwise stall the event loop and
 * every stream on it. */
#pragma once

#include <event2/event.h>

enum {
    WORKER_COUNT = 4
};

struct workers;

struct workers *workers_create(struct event_base *loop);
/* First finishes the jobs that were submitted. */
void workers_destroy(struct workers *workers);

/* Runs `work` on a worker, and then `done` on the loop. */
void workers_submit(struct workers *workers, void (*work)(void *context), void (*done)(void *context),
                    void *context);
