/* Answers queries: finds the longest hit that host memory and disk can complete, and brings its items into
 * host memory. Every function here has the lock, and lets go of it while it uses the disk. */
#include <stdlib.h>

#include "shard/offload/state.h"

/* After an item that cannot be read, or has no room, a shorter hit is tried. */
#define MOST_ATTEMPTS 8

static void unpin_all(stored_list *items)
{
    while (items->count > 0)
        items->items[--items->count]->pins--;
}

void finder_free_ticket(struct offload *offload, struct ticket *ticket)
{
    unpin_all(&ticket->found);
    TAILQ_REMOVE(&offload->tickets, ticket, all);
    free(ticket->found.items);
    free(ticket->entries);
    free(ticket);
}

static bool exists(struct offload *offload, const struct offload_key *key, int32_t part)
{
    if (host_store_find(&offload->host, key, part))
        return true;
    pthread_mutex_unlock(&offload->lock);
    bool is_on_disk = disk_store_has(&offload->disk, key, part);
    pthread_mutex_lock(&offload->lock);
    return is_on_disk;
}

/* Returns how many entries it has filled in: no hit goes past one without the full group's block. */
static int32_t survey(struct offload *offload, const struct ticket *ticket, offload_parts *present)
{
    for (int32_t i = 0; i < ticket->query.count; i++) {
        const struct offload_entry *entry = &ticket->entries[i];
        int32_t number = ticket->query.first + i;
        present[i] = entry->on_device;
        offload_parts wanted =
            offload_needed(&offload->mover.cache->groups, offload_has_states(offload), number, number + 1);
        for (int32_t part = 0; part <= OFFLOAD_STATE; part++)
            if ((wanted & ~present[i]) >> part & 1 && exists(offload, &entry->key, part))
                present[i] |= 1U << part;
        if (!(present[i] & 1))
            return i;
    }
    return ticket->query.count;
}

enum outcome {
    FETCHED,
    UNREADABLE,
    NO_ROOM
};

static enum outcome fetch(struct offload *offload, struct ticket *ticket, int32_t index, int32_t part)
{
    const struct offload_key *key = &ticket->entries[index].key;
    struct stored *item = host_store_find(&offload->host, key, part);
    if (item) {
        item->pins++;
        ARRAY_PUSH(&ticket->found, item);
        return FETCHED;
    }
    item = host_store_add(&offload->host, key, part,
                          mover_item_bytes(&offload->mover, part, ticket->query.first + index));
    if (!item)
        return NO_ROOM;
    item->is_filling = item->is_on_disk = true;
    pthread_mutex_unlock(&offload->lock);
    bool ok = offload->disk.folder >= 0 && disk_store_read(&offload->disk, item);
    pthread_mutex_lock(&offload->lock);
    item->is_filling = false;
    if (ok)
        ARRAY_PUSH(&ticket->found, item);
    else
        host_store_remove(&offload->host, item);
    return ok ? FETCHED : UNREADABLE;
}

/* Fetches all that the longest hit needs, and notes that in `found`. If it cannot, it corrects `present` or
 * lowers `*count` for the next attempt. */
static bool attempt(struct offload *offload, struct ticket *ticket, offload_parts *present, int32_t *count,
                    offload_parts *found)
{
    const struct cache_groups *groups = &offload->mover.cache->groups;
    bool has_states = offload_has_states(offload);
    int32_t first = ticket->query.first;
    int32_t hit = offload_longest_hit(groups, has_states, (struct range){first, *count}, present);
    for (int32_t i = 0; i < hit - first; i++) {
        found[i] = offload_needed(groups, has_states, first + i, hit) & ~ticket->entries[i].on_device;
        for (int32_t part = 0; part <= OFFLOAD_STATE; part++) {
            enum outcome outcome = found[i] >> part & 1 ? fetch(offload, ticket, i, part) : FETCHED;
            if (outcome == UNREADABLE)
                present[i] &= ~(1U << part);
            if (outcome == NO_ROOM)
                *count = i - i / 4; /* which leaves room for the windows at the shorter hit's end */
            if (outcome != FETCHED || ticket->has_ended)
                return false;
        }
    }
    return true;
}

static void answer(struct offload *offload, struct ticket *ticket)
{
    size_t entries = (size_t)ticket->query.count;
    offload_parts *present = memory_new(entries, sizeof *present);
    struct buffer frame = {0};
    link_begin_frame(&frame, LINK_OFFLOAD_FOUND);
    buffer_append(&frame, &ticket->query.ticket, sizeof ticket->query.ticket);
    offload_parts *found = memset(buffer_extend(&frame, entries), 0, entries);
    link_end_frame(&frame, 0);

    int32_t count = survey(offload, ticket, present);
    for (int i = 0; i < MOST_ATTEMPTS && !attempt(offload, ticket, present, &count, found); i++) {
        unpin_all(&ticket->found);
        memset(found, 0, entries);
    }
    ticket->state = TICKET_ANSWERED;
    if (ticket->has_ended)
        finder_free_ticket(offload, ticket);
    pthread_mutex_unlock(&offload->lock);
    offload->answers.send(offload->answers.context, &frame);
    pthread_mutex_lock(&offload->lock);
    buffer_free(&frame);
    free(present);
}

void *finder_run(void *argument)
{
    struct offload *offload = argument;
    pthread_mutex_lock(&offload->lock);
    while (!offload->is_stopping) {
        struct ticket *ticket = TAILQ_FIRST(&offload->tickets);
        while (ticket && ticket->state != TICKET_WAITING)
            ticket = TAILQ_NEXT(ticket, all);
        if (ticket) {
            ticket->state = TICKET_SEARCHING;
            answer(offload, ticket);
        } else {
            pthread_cond_wait(&offload->has_tickets, &offload->lock);
        }
    }
    pthread_mutex_unlock(&offload->lock);
    return NULL;
}
