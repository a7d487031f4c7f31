/* Threads for work that grows with a request's size, so that the loop, and every stream on it, keeps moving.
 */
#pragma once

#include <event2/event.h>

enum {
    WORKER_COUNT = 4
};

struct workers;

struct workers *workers_create(struct event_base *loop);
/* Finishes the jobs that were submitted. */
void workers_destroy(struct workers *workers);

/* Runs `work` on a worker, and then `done` on the loop. */
void workers_submit(struct workers *workers, void (*work)(void *context), void (*done)(void *context),
                    void *context);
