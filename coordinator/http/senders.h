/* Sender threads, which write the events of streams to their sockets. Writing a token costs more than all the
 * rest that the coordinator does for it, most of it in the kernel, and needs nothing but the channel.
 *
 * The event loop lends a channel to the senders for one write. Until the loan has ended, the loop must not
 * read, write or close that channel. The senders touch nothing else of a connection, and never wait for a
 * client. All functions here are called on the event loop. */
#pragma once

#include <event2/event.h>

#include "coordinator/http/channel.h"

/* A channel's current loan. Its holder sets `owner`, zeroes the rest, and keeps it at one address. */
struct loan {
    void *owner;
    struct send_batch *batch; /* NULL unless the channel is lent */
    int32_t index;            /* in the batch */
};

/* How a loan's write went. `rest` is valid until the next call of a function here. */
struct send_outcome {
    bool is_broken;
    const char *rest; /* the bytes that the socket did not take */
    size_t rest_length;
};

struct senders;

/* `on_sent` is called from the event loop when a loan has ended, and may lend the channel again. */
struct senders *senders_create(struct event_base *loop,
                               void (*on_sent)(void *owner, struct send_outcome outcome));
/* No channel may still be lent. */
void senders_destroy(struct senders *senders);
/* Starts threads until there are `count`, or as many as are of use. There are none at first. */
void senders_grow(struct senders *senders, int32_t count);

/* Lends the channel for a write of a copy of the bytes. The write begins by the end of this turn of the loop.
 * Returns false, and takes nothing, if there is no thread, if the senders have no room, or if the channel is
 * lent already and its write can no longer be lengthened. */
bool senders_write(struct senders *senders, struct loan *loan, const struct channel *channel,
                   const char *bytes, size_t length);
/* Waits for the write of a lent channel, and ends the loan without a call of `on_sent`. */
struct send_outcome senders_recall(struct senders *senders, struct loan *loan);
