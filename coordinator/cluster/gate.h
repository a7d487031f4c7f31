/* Accepts the connections of shards, and admits those that know the secret and run this build. */
#pragma once

#include <event2/bufferevent.h>
#include <event2/event.h>

#include "comm/link/greeting.h"

struct gate;

/* Takes ownership of the link, on which more frames may be waiting. `refusal` is NULL, or the reason why this
 * shard cannot serve although it knows the secret. */
typedef void (*gate_callback)(void *context, struct bufferevent *link, const struct link_identity *identity,
                              const char *refusal);

/* The caller still owns `listener`. It and `secret` must outlive the gate. */
struct gate *gate_create(struct event_base *loop, int listener, const char *secret, gate_callback callback,
                         void *context);
void gate_destroy(struct gate *gate);

/* Closes a link with LINK_FAILURE, or with LINK_FAREWELL if there is no `reason`. */
void gate_dismiss(struct bufferevent *link, const char *reason);
