/* Threads for TLS handshakes, whose arithmetic takes up to milliseconds for each client. A thread runs one
 * step: it goes as far as the bytes that have arrived allow, and never waits for a client. The event loop
 * does all waiting, and keeps all timeouts. Event loop only. */
#pragma once

#include <event2/event.h>

#include "coordinator/http/channel.h"

struct handshakers;
struct handshake_step;

/* `on_step` is called from the event loop. It gives the channel back, with what `channel_shake_hands`
 * returned. No thread starts before the first step. */
struct handshakers *handshakers_create(struct event_base *loop,
                                       void (*on_step)(void *owner, struct channel channel, int outcome));
/* Every step must have ended or been abandoned. */
void handshakers_destroy(struct handshakers *handshakers);

/* The owner must not use the channel until `on_step`. */
struct handshake_step *handshakers_submit(struct handshakers *handshakers, struct channel channel,
                                          void *owner);
/* Closes the step's channel, now or as soon as its thread is done with it. `on_step` is not called. */
void handshakers_abandon(struct handshakers *handshakers, struct handshake_step *step);
