#include <stdlib.h>

#include "base/activity.h"
#include "base/log.h"
#include "base/types/team.h"
#include "shard/offload/state.h"

/* Pinning memory takes a while, so it is done in pieces that show progress. */
#define SLAB_BYTES (256 * MIB)

static bool reserve_host_memory(struct offload *offload, uint64_t bytes, struct error *error)
{
    struct backend *backend = offload->mover.backend;
    size_t chunk_bytes = offload->mover.chunk_bytes;
    size_t chunks = bytes / chunk_bytes;
    /* Another member's block, and a block without pages, are items that take no chunk. */
    size_t most_items = (chunks + 1) * ((size_t)cache_groups_team(&offload->mover.cache->groups) + 1) +
                        (offload->mover.page_bytes > 0 ? 0 : bytes / KIB / 16);
    offload->host = host_store_create(chunk_bytes, most_items);
    if (chunks == 0)
        return FAIL(error, "--kv-offloading-size leaves a shard %s, and one page needs %s; raise it",
                    size_text(bytes).text, size_text(chunk_bytes).text);
    while (offload->host.chunk_count < chunks) {
        size_t count = MIN(chunks - offload->host.chunk_count, DIVIDE_UP(SLAB_BYTES, chunk_bytes));
        char *slab = backend->ops->allocate_host(backend, count * chunk_bytes);
        if (!slab)
            return FAIL(error, "cannot have %s of host memory for a shard's KV; lower --kv-offloading-size",
                        size_text(bytes).text);
        host_store_grow(&offload->host, slab, count);
        activity_set_share_done((double)offload->host.chunk_count / (double)chunks);
        activity_note();
    }
    return true;
}

struct offload *offload_create(struct backend *backend, const struct kv_cache *cache,
                               const struct offload_config *config, struct error *error)
{
    struct offload *offload = memory_new(1, sizeof *offload);
    offload->mover = mover_create(backend, cache, config->drafter_cache);
    offload->disk =
        (struct disk_store){-1, -1, .identity = config->identity, .chunk_bytes = offload->mover.chunk_bytes};
    pthread_mutex_init(&offload->lock, NULL);
    pthread_cond_init(&offload->has_tickets, NULL);
    pthread_cond_init(&offload->has_writes, NULL);
    TAILQ_INIT(&offload->tickets);
    if ((!config->options->folder[0] || disk_store_open(&offload->disk, config->options, error)) &&
        reserve_host_memory(offload, config->host_bytes, error))
        return offload;
    offload_destroy(offload);
    return NULL;
}

static void drop_tickets(struct offload *offload)
{
    for (struct ticket *ticket = TAILQ_FIRST(&offload->tickets), *next; ticket; ticket = next) {
        next = TAILQ_NEXT(ticket, all);
        finder_free_ticket(offload, ticket);
    }
}

void offload_destroy(struct offload *offload)
{
    if (!offload)
        return;
    drop_tickets(offload);
    host_store_destroy(&offload->host);
    disk_store_close(&offload->disk);
    mover_destroy(&offload->mover);
    pthread_mutex_destroy(&offload->lock);
    pthread_cond_destroy(&offload->has_tickets);
    pthread_cond_destroy(&offload->has_writes);
    free(offload->marked.items);
    free(offload->unmarked.items);
    free(offload->to_write.items);
    free(offload);
}

static void *write_files(void *argument)
{
    struct offload *offload = argument;
    pthread_mutex_lock(&offload->lock);
    while (!offload->is_stopping || offload->to_write.count > 0) {
        if (offload->to_write.count == 0)
            pthread_cond_wait(&offload->has_writes, &offload->lock);
        stored_list taken = offload->to_write;
        offload->to_write = (stored_list){0};
        for (size_t i = 0; i < taken.count; i++) {
            struct stored *item = taken.items[i];
            double stamp = item->stamp;
            pthread_mutex_unlock(&offload->lock);
            bool is_kept = disk_store_keep(&offload->disk, item, stamp);
            pthread_mutex_lock(&offload->lock);
            offload->unwritten_chunks -= item->is_on_disk ? 0 : item->chunk_count;
            item->is_on_disk = is_kept;
            item->is_queued = false;
            item->pins--;
        }
        free(taken.items);
    }
    pthread_mutex_unlock(&offload->lock);
    return NULL;
}

/* Hands the item's pin on to the writer, or drops it. A disk that cannot keep up loses items, and leaves half
 * of the host memory for queries. */
static void end_move(struct offload *offload, struct stored *item)
{
    size_t chunks = item->is_on_disk ? 0 : item->chunk_count;
    if (offload->disk.folder < 0 || item->is_queued ||
        (offload->unwritten_chunks > 0 &&
         offload->unwritten_chunks + chunks > offload->host.chunk_count / 2)) {
        item->pins--;
        return;
    }
    item->is_queued = true;
    offload->unwritten_chunks += chunks;
    ARRAY_PUSH(&offload->to_write, item);
}

/* A new mark is set only when the last has been passed, so moves that never pause still end in turns. */
static void collect_moves(struct offload *offload, bool wait)
{
    struct backend *backend = offload->mover.backend;
    while (offload->marked.count > 0 || offload->unmarked.count > 0) {
        if (offload->marked.count == 0) {
            stored_list empty = offload->marked;
            offload->marked = offload->unmarked;
            offload->unmarked = empty;
            backend->ops->mark_moves(backend);
        }
        if (!backend->ops->moves_have_ended(backend, wait))
            return;
        pthread_mutex_lock(&offload->lock);
        for (size_t i = 0; i < offload->marked.count; i++)
            end_move(offload, offload->marked.items[i]);
        offload->marked.count = 0;
        pthread_cond_signal(&offload->has_writes);
        pthread_mutex_unlock(&offload->lock);
    }
}

void offload_start(struct offload *offload, struct offload_answers answers)
{
    if (!offload)
        return;
    offload->answers = answers;
    CHECK(pthread_create(&offload->finder, NULL, finder_run, offload) == 0 &&
          pthread_create(&offload->writer, NULL, write_files, offload) == 0);
}

void offload_stop(struct offload *offload)
{
    if (!offload)
        return;
    collect_moves(offload, false);
    pthread_mutex_lock(&offload->lock);
    offload->is_stopping = true;
    pthread_cond_signal(&offload->has_tickets);
    pthread_cond_signal(&offload->has_writes);
    pthread_mutex_unlock(&offload->lock);
    pthread_join(offload->finder, NULL);
    pthread_join(offload->writer, NULL);
}

void offload_renew(struct offload *offload, struct offload_key identity)
{
    collect_moves(offload, true);
    drop_tickets(offload);
    offload->marked.count = offload->unmarked.count = offload->to_write.count = 0;
    offload->unwritten_chunks = 0;
    host_store_empty(&offload->host);
    offload->disk.identity = identity;
    offload->is_stopping = false;
}

/* Saving an item that is there already only renews its stamp. */
static void move_items(struct offload *offload, struct link_reader payload, enum move_direction direction)
{
    bool is_full = false;
    struct offload_item order;
    while (link_read(&payload, &order, sizeof order)) {
        int32_t pages[MAX_PAGE_TABLES * MAX_TEAM_SHARDS];
        CHECK(order.page_count >= 0 && (size_t)order.page_count <= COUNT_OF(pages) &&
              link_read(&payload, pages, (size_t)order.page_count * sizeof *pages));
        size_t bytes = mover_own_pages(&offload->mover, &order, pages);
        struct stored *item = host_store_find(&offload->host, &order.key, order.part);
        CHECK(direction == MOVE_TO_HOST || (item && !item->is_filling));
        bool moves = direction == MOVE_TO_DEVICE || !item;
        if (item && item->is_filling)
            continue;
        if (item)
            item->pins++;
        else if (!is_full)
            item = host_store_add(&offload->host, &order.key, order.part, bytes);
        is_full |= !item;
        if (!item)
            continue;
        CHECK(item->bytes == bytes);
        item->stamp = MAX(item->stamp, order.stamp);
        ARRAY_PUSH(&offload->unmarked, item);
        if (moves)
            mover_add(&offload->mover, item, pages, direction);
    }
}

static void add_ticket(struct offload *offload, struct link_reader payload)
{
    struct ticket *ticket = memory_new(1, sizeof *ticket);
    CHECK(link_read(&payload, &ticket->query, sizeof ticket->query) && ticket->query.count > 0 &&
          payload.left == (size_t)ticket->query.count * sizeof *ticket->entries);
    ticket->entries = memory_duplicate(payload.next, 1, payload.left);
    TAILQ_INSERT_TAIL(&offload->tickets, ticket, all);
    pthread_cond_signal(&offload->has_tickets);
}

static void restore(struct offload *offload, struct link_reader payload)
{
    uint64_t number;
    CHECK(link_read(&payload, &number, sizeof number));
    move_items(offload, payload, MOVE_TO_DEVICE);
    struct ticket *ticket = TAILQ_FIRST(&offload->tickets);
    while (ticket && ticket->query.ticket != number)
        ticket = TAILQ_NEXT(ticket, all);
    CHECK(ticket);
    ticket->has_ended = true;
    if (ticket->state != TICKET_SEARCHING)
        finder_free_ticket(offload, ticket);
}

bool offload_take(struct offload *offload, enum link_frame frame, struct link_reader payload)
{
    if (!offload ||
        (frame != LINK_OFFLOAD_SAVE && frame != LINK_OFFLOAD_FIND && frame != LINK_OFFLOAD_RESTORE))
        return false;
    pthread_mutex_lock(&offload->lock);
    if (frame == LINK_OFFLOAD_SAVE)
        move_items(offload, payload, MOVE_TO_HOST);
    else if (frame == LINK_OFFLOAD_FIND)
        add_ticket(offload, payload);
    else
        restore(offload, payload);
    pthread_mutex_unlock(&offload->lock);
    mover_flush(&offload->mover, frame == LINK_OFFLOAD_SAVE ? MOVE_TO_HOST : MOVE_TO_DEVICE);
    collect_moves(offload, frame == LINK_OFFLOAD_SAVE && payload.left == 0);
    return true;
}

void offload_before_plan(struct offload *offload, const struct plan *plan)
{
    if (!offload)
        return;
    mover_guard(&offload->mover, plan);
    collect_moves(offload, false);
}
