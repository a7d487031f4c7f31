/* What this folder's files share. The stepping thread saves and restores (offload.c), one thread answers
 * queries (finder.c), and one writes files. */
#pragma once

#include <pthread.h>

#include "shard/offload/disk_store.h"
#include "shard/offload/mover.h"
#include "shard/offload/offload.h"

struct ticket {
    struct offload_query query;
    struct offload_entry *entries;
    stored_list found; /* each with a pin */
    enum {
        TICKET_WAITING,
        TICKET_SEARCHING,
        TICKET_ANSWERED
    } state;
    bool has_ended; /* while it was being searched, so the finder frees it */
    TAILQ_ENTRY(ticket) all;
};

struct offload {
    /* The stepping thread's. Each item has a pin until its move has ended. */
    struct mover mover;
    stored_list marked;
    stored_list unmarked;

    struct disk_store disk;
    struct offload_answers answers;
    pthread_t finder;
    pthread_t writer;

    pthread_mutex_t lock; /* for all below, and for the items' fields */
    pthread_cond_t has_tickets;
    pthread_cond_t has_writes;
    struct host_store host;
    TAILQ_HEAD(, ticket) tickets;
    stored_list to_write; /* each with a pin */
    size_t unwritten_chunks;
    bool is_stopping;
};

static inline bool offload_has_states(const struct offload *offload)
{
    return offload->mover.cache->state_slots > 0;
}

/* finder.c */

void *finder_run(void *argument);
/* Call it with the lock. */
void finder_free_ticket(struct offload *offload, struct ticket *ticket);
