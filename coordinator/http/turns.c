#include "coordinator/http/turns.h"

#include "base/clock.h"
#include "base/error.h"

#define SECONDS_PER_TURN 0.002

static void serve_some(evutil_socket_t unused, short events, void *argument)
{
    (void)unused, (void)events;
    struct turns *turns = argument;
    double end = clock_seconds() + SECONDS_PER_TURN;
    turns->is_serving = true;
    do {
        struct turn *turn = TAILQ_FIRST(&turns->waiting);
        if (!turn)
            break;
        turns_leave(turns, turn);
        turns->serve(turn->owner);
    } while (clock_seconds() < end);
    turns->is_serving = false;
    /* Unlike an active event, a timer waits until the loop has looked at the sockets again. */
    if (!TAILQ_EMPTY(&turns->waiting))
        CHECK(event_add(turns->event, &(struct timeval){0}) == 0);
}

void turns_init(struct turns *turns, struct event_base *loop, void (*serve)(void *owner))
{
    *turns = (struct turns){.serve = serve, .event = evtimer_new(loop, serve_some, turns)};
    CHECK(turns->event);
    TAILQ_INIT(&turns->waiting);
}

void turns_free(struct turns *turns)
{
    event_free(turns->event);
}

void turns_join(struct turns *turns, struct turn *turn)
{
    if (turn->is_waiting)
        return;
    if (TAILQ_EMPTY(&turns->waiting) && !turns->is_serving)
        event_active(turns->event, EV_TIMEOUT, 0);
    TAILQ_INSERT_TAIL(&turns->waiting, turn, queue);
    turn->is_waiting = true;
}

void turns_leave(struct turns *turns, struct turn *turn)
{
    if (turn->is_waiting)
        TAILQ_REMOVE(&turns->waiting, turn, queue);
    turn->is_waiting = false;
}
