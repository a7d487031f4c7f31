/* A queue that spreads work over turns of the event loop. Thousands of clients may connect or leave at once,
 * and streams and health checks must still be served in between. Event loop only. */
#pragma once

#include <event2/event.h>
#include <stdbool.h>
#include <sys/queue.h>

/* An entry of a queue. */
struct turn {
    void *owner;
    bool is_waiting;
    TAILQ_ENTRY(turn) queue;
};

struct turns {
    TAILQ_HEAD(, turn) waiting;
    void (*serve)(void *owner);
    struct event *event;
    bool is_serving;
};

/* `serve` is called from the event loop, after the entry has left the queue. It may free the owner. */
void turns_init(struct turns *turns, struct event_base *loop, void (*serve)(void *owner));
void turns_free(struct turns *turns);

/* An entry that is already waiting keeps its position. */
void turns_join(struct turns *turns, struct turn *turn);
/* Does nothing if the entry is not waiting. */
void turns_leave(struct turns *turns, struct turn *turn);
