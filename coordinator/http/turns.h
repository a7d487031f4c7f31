/* Thousands of clients may come or go at once. What that costs is spread over turns of the loop, so that
 * streams and health checks get theirs in between. Loop thread only. */
#pragma once

#include <event2/event.h>
#include <stdbool.h>
#include <sys/queue.h>

/* A place in one queue. */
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

/* `serve` runs from the loop, once the turn has left the queue. It may free the owner. */
void turns_init(struct turns *turns, struct event_base *loop, void (*serve)(void *owner));
void turns_free(struct turns *turns);

/* One that waits already keeps its place. */
void turns_join(struct turns *turns, struct turn *turn, bool at_front);
/* Whether it waits or not. */
void turns_leave(struct turns *turns, struct turn *turn);
