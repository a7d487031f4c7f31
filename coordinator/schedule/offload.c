#include "coordinator/schedule/offload.h"

#include <openssl/sha.h>
#include <stdlib.h>

#include "base/types/team.h"
#include "coordinator/schedule/state.h"

enum {
    LEAST_ASKED_BLOCKS = 4, /* fewer are computed sooner than the shards answer */
    MOST_FETCHES = 64,
};

/* Later blocks of a sequence get earlier stamps, so that a prefix is evicted from its end. */
#define SECONDS_PER_ENTRY 1e-6

void offloader_free(struct offloader *offloader)
{
    free(offloader->fetches.items);
    buffer_free(&offloader->saves);
    buffer_free(&offloader->orders);
}

/* Makes `key` that of the prefix that ends with `entry`. Unless that is 0, it must be that of the prefix
 * before. */
static void extend_key(const struct offloader *offloader, struct offload_key *key,
                       const struct sequence *sequence, int32_t entry)
{
    struct {
        struct offload_key before;
        struct block_inputs inputs;
    } link = {*key, prefix_cache_inputs(sequence, entry)};
    if (entry == 0)
        memcpy(&link.before, &sequence->request.cache_scope, sizeof link.before);
    for (size_t i = 0; entry == 0 && i < sizeof offloader->limits.salt; i++)
        link.before.bytes[i] ^= (uint8_t)(offloader->limits.salt >> 8 * i);
    SHA256((const uint8_t *)&link, sizeof link, key->bytes);
}

/* A beam's output may be replaced by another's. */
static int32_t lasting_blocks(const struct sequence *sequence, int32_t blocks)
{
    return sequence->request.steering == STEER_TOKENS
               ? MIN(blocks, sequence->request.prompt_length / KV_PAGE_TOKENS)
               : blocks;
}

static void write_item(struct buffer *out, struct offload_item item, const int32_t *pages)
{
    buffer_append(out, &item, sizeof item);
    buffer_append(out, pages, (size_t)item.page_count * sizeof *pages);
}

static void write_block(struct buffer *out, struct offload_item item, const struct page_pool *pool,
                        int32_t block)
{
    int32_t pages[MAX_PAGE_TABLES * MAX_TEAM_SHARDS];
    item.page_count = page_pool_list(pool, block, pages);
    write_item(out, item, pages);
}

/* Saving */

static struct buffer *saves_of(struct offloader *offloader)
{
    if (offloader->saves.length == 0)
        link_begin_frame(&offloader->saves, LINK_OFFLOAD_SAVE);
    offloader->has_unsettled_moves = true;
    return &offloader->saves;
}

void offload_save(struct scheduler *scheduler, struct sequence *sequence)
{
    struct offloader *offloader = &scheduler->offloader;
    struct block_tables *tables = &sequence->placement.tables;
    struct saved_prefix *saved = &tables->saved;
    for (; offloader->limits.shards > 0 && saved->entries < lasting_blocks(sequence, tables->published);
         saved->entries++) {
        saved->stamp =
            saved->entries == 0 ? offloader->limits.epoch + scheduler->now : saved->stamp - SECONDS_PER_ENTRY;
        extend_key(offloader, &saved->key, sequence, saved->entries);
        for (int32_t group = 0; group < scheduler->cache.groups.count; group++)
            if (saved->entries >= tables->groups[group].first_held)
                write_block(saves_of(offloader),
                            (struct offload_item){saved->key, saved->stamp, .part = group},
                            scheduler->cache.pool, tables->groups[group].blocks.items[saved->entries]);
    }
}

void offload_save_state(struct scheduler *scheduler, struct sequence *sequence, int32_t slot)
{
    const struct block_tables *tables = &sequence->placement.tables;
    offload_save(scheduler, sequence);
    if (tables->saved.entries > 0 && tables->saved.entries == tables->published)
        write_item(saves_of(&scheduler->offloader),
                   (struct offload_item){tables->saved.key, tables->saved.stamp, OFFLOAD_STATE, 1}, &slot);
}

void scheduler_take_saves(struct scheduler *scheduler, struct buffer *out)
{
    struct offloader *offloader = &scheduler->offloader;
    if (offloader->saves.length == 0)
        return;
    link_end_frame(&offloader->saves, 0);
    buffer_append(out, offloader->saves.data, offloader->saves.length);
    buffer_reuse(&offloader->saves);
}

void scheduler_take_orders(struct scheduler *scheduler, struct buffer *out)
{
    struct offloader *offloader = &scheduler->offloader;
    if (offloader->orders.length > 0)
        buffer_append(out, offloader->orders.data, offloader->orders.length);
    buffer_reuse(&offloader->orders);
    if (offloader->has_unsettled_moves && scheduler->completed == scheduler->planned) {
        link_end_frame(out, link_begin_frame(out, LINK_OFFLOAD_SAVE));
        offloader->has_unsettled_moves = false;
    }
}

/* Asking */

/* What the device has of a sequence's first entries. */
struct survey {
    offload_parts *parts; /* [entries] */
    int32_t *blocks;      /* [entries, groups], where `parts` says so */
};

static struct survey survey_device(const struct cache *cache, const struct sequence *sequence,
                                   int32_t entries)
{
    struct survey survey = {memory_new((size_t)entries, sizeof *survey.parts),
                            memory_new((size_t)entries * cache->groups.count, sizeof *survey.blocks)};
    struct prefix_walk walk = {.prefix = prefix_cache_root(cache, sequence)};
    for (int32_t entry = 0, *block = survey.blocks; entry < entries; entry++) {
        walk.inputs = prefix_cache_inputs(sequence, entry);
        for (int32_t group = 0; group < cache->groups.count; group++, block++) {
            *block = cache->rules[group]->find(cache->pool, group, &walk);
            if (*block == NO_BLOCK && group == 0)
                return survey;
            survey.parts[entry] |= *block == NO_BLOCK ? 0 : 1U << group;
        }
        if (cache_has_states(cache) && state_cache_find(&cache->states, walk.prefix) != NO_BLOCK)
            survey.parts[entry] |= 1U << OFFLOAD_STATE;
    }
    return survey;
}

static void free_survey(struct survey *survey)
{
    free(survey->parts);
    free(survey->blocks);
}

static struct fetch *fetch_of(const struct offloader *offloader, const struct sequence *sequence)
{
    for (size_t i = 0; i < offloader->fetches.count; i++)
        if (offloader->fetches.items[i].sequence == sequence)
            return &offloader->fetches.items[i];
    return NULL;
}

/* The items to restore follow, and then `end_fetch` with what this returned. */
static size_t begin_restoring(struct offloader *offloader, const struct fetch *fetch)
{
    size_t start = link_begin_frame(&offloader->orders, LINK_OFFLOAD_RESTORE);
    buffer_append(&offloader->orders, &fetch->query.ticket, sizeof fetch->query.ticket);
    return start;
}

static void end_fetch(struct offloader *offloader, struct fetch *fetch, size_t start)
{
    link_end_frame(&offloader->orders, start);
    free(fetch->keys);
    free(fetch->found);
    *fetch = offloader->fetches.items[--offloader->fetches.count];
}

static void drop_fetch(struct offloader *offloader, struct fetch *fetch)
{
    if (fetch)
        end_fetch(offloader, fetch, begin_restoring(offloader, fetch));
}

void offload_forget(struct scheduler *scheduler, struct sequence *sequence)
{
    if (sequence->placement.has_asked)
        drop_fetch(&scheduler->offloader, fetch_of(&scheduler->offloader, sequence));
    sequence->placement.has_asked = false;
}

static void send_query(struct scheduler *scheduler, struct sequence *sequence, struct range entries)
{
    struct offloader *offloader = &scheduler->offloader;
    size_t count = (size_t)entries.count;
    struct fetch fetch = {sequence,
                          {++offloader->tickets, entries.first, entries.count},
                          memory_new(count, sizeof *fetch.keys),
                          memset(memory_new(count, sizeof *fetch.found), UINT8_MAX, count),
                          offloader->limits.shards,
                          scheduler->now};
    struct survey device = survey_device(&scheduler->cache, sequence, entries.first + entries.count);
    size_t start = link_begin_frame(&offloader->orders, LINK_OFFLOAD_FIND);
    buffer_append(&offloader->orders, &fetch.query, sizeof fetch.query);
    struct offload_entry asked = {0};
    for (int32_t entry = 0; entry < entries.first + entries.count; entry++) {
        extend_key(offloader, &asked.key, sequence, entry);
        if (entry < entries.first)
            continue;
        asked.on_device = device.parts[entry];
        fetch.keys[entry - entries.first] = asked.key;
        buffer_append(&offloader->orders, &asked, sizeof asked);
    }
    link_end_frame(&offloader->orders, start);
    free_survey(&device);
    ARRAY_PUSH(&offloader->fetches, fetch);
    offloader->counts.asked_tokens += count * KV_PAGE_TOKENS;
}

/* The shards keep what they find until its sequence is admitted, so no more is asked for than the pool holds.
 * A fetch of a sequence that is behind this one gives way, and is asked for again in its turn. */
static bool make_room_for(struct scheduler *scheduler, const struct sequence *sequence)
{
    struct offloader *offloader = &scheduler->offloader;
    for (;;) {
        int64_t pages = 0;
        struct fetch *last = NULL;
        for (size_t i = 0; i < offloader->fetches.count; i++) {
            struct fetch *fetch = &offloader->fetches.items[i];
            pages += (int64_t)fetch->query.count * scheduler->cache.entry_pages;
            last = last && sequence_precedes(fetch->sequence, last->sequence) ? last : fetch;
        }
        if (!last || (offloader->fetches.count < MOST_FETCHES && pages < scheduler->limits.pages))
            return true;
        if (!sequence_precedes(sequence, last->sequence))
            return false;
        offload_forget(scheduler, last->sequence);
    }
}

/* The choices of a prompt need one query. Returns the sibling that asks or has asked for all, or NULL. */
static const struct sequence *sibling_of(const struct scheduler *scheduler, const struct sequence *sequence)
{
    uint64_t fork_group = sequence->progress.output.count == 0 ? sequence->request.fork_group : 0;
    for (size_t i = 0; fork_group && i < scheduler->offloader.fetches.count; i++)
        if (scheduler->offloader.fetches.items[i].sequence->request.fork_group == fork_group)
            return scheduler->offloader.fetches.items[i].sequence;
    const struct sequence *running = fork_group ? TAILQ_FIRST(&scheduler->running) : NULL;
    while (running && running->request.fork_group != fork_group)
        running = TAILQ_NEXT(running, placement.queue);
    return running;
}

enum offload_turn offload_ask(struct scheduler *scheduler, struct sequence *sequence)
{
    struct offloader *offloader = &scheduler->offloader;
    if (offloader->limits.shards == 0 || sequence_awaits_samples(sequence))
        return OFFLOAD_READY;
    if (sequence->placement.has_asked) {
        const struct fetch *fetch = fetch_of(offloader, sequence);
        return fetch && fetch->unanswered > 0 ? OFFLOAD_ASKING : OFFLOAD_READY;
    }
    const struct sequence *sibling = sibling_of(scheduler, sequence);
    if (sibling)
        return sibling->placement.slot < 0 && fetch_of(offloader, sibling)->unanswered > 0 ? OFFLOAD_ASKING
                                                                                           : OFFLOAD_READY;
    int32_t first = scheduler_cached_tokens(scheduler, sequence) / KV_PAGE_TOKENS;
    int32_t count = lasting_blocks(sequence, sequence_sharable_blocks(sequence)) - first;
    if (count < LEAST_ASKED_BLOCKS)
        return OFFLOAD_READY;
    if (!make_room_for(scheduler, sequence))
        return OFFLOAD_LATER;
    send_query(scheduler, sequence, (struct range){first, count});
    sequence->placement.has_asked = true;
    return OFFLOAD_ASKING;
}

bool scheduler_take_found(struct scheduler *scheduler, struct link_reader payload)
{
    struct offloader *offloader = &scheduler->offloader;
    uint64_t ticket;
    if (!link_read(&payload, &ticket, sizeof ticket) || ticket == 0 || ticket > offloader->tickets)
        return false;
    for (size_t i = 0; i < offloader->fetches.count; i++) {
        struct fetch *fetch = &offloader->fetches.items[i];
        if (fetch->query.ticket != ticket)
            continue;
        if (payload.left != (size_t)fetch->query.count || fetch->unanswered == 0)
            return false;
        offload_parts any = 0;
        for (size_t entry = 0; entry < payload.left; entry++)
            any |= fetch->found[entry] &= (offload_parts)payload.next[entry];
        fetch->unanswered--;
        if (!any)
            drop_fetch(offloader, fetch);
        break;
    }
    return true;
}

bool scheduler_awaits_found(struct scheduler *scheduler)
{
    struct offloader *offloader = &scheduler->offloader;
    bool awaits = false;
    for (size_t i = offloader->fetches.count; i > 0; i--) {
        struct fetch *fetch = &offloader->fetches.items[i - 1];
        bool is_late = scheduler->now - fetch->asked_at > offloader->limits.timeout;
        awaits |= fetch->unanswered > 0 && !is_late;
        if (fetch->unanswered > 0 && is_late)
            drop_fetch(offloader, fetch);
    }
    return awaits;
}

/* Restoring */

struct restoring {
    struct cache *cache;
    const struct fetch *fetch;
    struct survey device;
    int32_t hit;
    ARRAY(int32_t) held; /* blocks, in the order of their entries */
};

static offload_parts needed_of(const struct restoring *restoring, int32_t entry)
{
    return offload_needed(&restoring->cache->groups, cache_has_states(restoring->cache), entry,
                          restoring->hit);
}

/* Holds the hit's blocks that are on the device, so that the others do not evict them. Returns their pages,
 * on an average member of a team. */
static int64_t hold_present(struct restoring *restoring)
{
    const struct cache *cache = restoring->cache;
    double pages = 0;
    for (int32_t entry = 0; entry < restoring->hit; entry++) {
        offload_parts present = needed_of(restoring, entry) & restoring->device.parts[entry];
        for (int32_t group = 0; group < cache->groups.count; group++) {
            if (!(present >> group & 1))
                continue;
            int32_t block = restoring->device.blocks[(size_t)entry * cache->groups.count + group];
            page_pool_share(cache->pool, block);
            ARRAY_PUSH(&restoring->held, block);
            pages += (double)cache->groups.items[group].tables / cache_groups_spread(&cache->groups, group);
        }
    }
    return (int64_t)pages;
}

/* Takes and publishes the missing blocks, and lists them for the shards. Returns the id of the hit's prefix,
 * or 0 if a member of the team ran out of pages on the way. */
static uint64_t restore_blocks(struct restoring *restoring, struct buffer *orders)
{
    struct cache *cache = restoring->cache;
    const struct fetch *fetch = restoring->fetch;
    struct prefix_walk walk = {.prefix = prefix_cache_root(cache, fetch->sequence)};
    for (int32_t entry = 0; entry < restoring->hit; entry++) {
        walk.inputs = prefix_cache_inputs(fetch->sequence, entry);
        offload_parts missing = needed_of(restoring, entry) & ~restoring->device.parts[entry];
        for (int32_t group = 0; group < cache->groups.count; group++) {
            if (!(missing >> group & 1)) {
                cache->rules[group]->find(cache->pool, group, &walk);
                continue;
            }
            int32_t pages = cache->groups.items[group].tables;
            int32_t member = cache_member_of(cache, group, entry);
            if (pages > (member == EVERY_MEMBER ? page_pool_available(cache->pool)
                                                : page_pool_available_on(cache->pool, member)))
                return 0;
            int32_t block = page_pool_take(cache->pool, pages, member);
            cache->rules[group]->publish(cache->pool, group, block, &walk);
            ARRAY_PUSH(&restoring->held, block);
            write_block(orders, (struct offload_item){fetch->keys[entry - fetch->query.first], .part = group},
                        cache->pool, block);
        }
    }
    return walk.prefix;
}

/* The longest hit of what the device has now, and what the shards have found. */
static int32_t longest_hit(const struct restoring *restoring)
{
    const struct offload_query *query = &restoring->fetch->query;
    int32_t entries = query->first + query->count;
    offload_parts *present = memory_duplicate(restoring->device.parts, (size_t)entries, sizeof *present);
    for (int32_t i = 0; i < query->count; i++)
        present[query->first + i] |= restoring->fetch->found[i];
    int32_t hit = offload_longest_hit(&restoring->cache->groups, cache_has_states(restoring->cache),
                                      (struct range){0, entries}, present);
    free(present);
    return hit;
}

void offload_restore(struct scheduler *scheduler, struct sequence *sequence, int64_t needed)
{
    struct offloader *offloader = &scheduler->offloader;
    struct cache *cache = &scheduler->cache;
    struct fetch *fetch = sequence->placement.has_asked ? fetch_of(offloader, sequence) : NULL;
    if (!fetch || fetch->unanswered > 0 || seats_free(scheduler) == 0)
        return;
    int32_t entries = fetch->query.first + fetch->query.count;
    struct restoring restoring = {cache, fetch, .device = survey_device(cache, sequence, entries)};
    int32_t before = offload_longest_hit(&cache->groups, cache_has_states(cache), (struct range){0, entries},
                                         restoring.device.parts);
    restoring.hit = longest_hit(&restoring);
    if (restoring.hit > before && needed - hold_present(&restoring) <= page_pool_available(cache->pool)) {
        size_t start = begin_restoring(offloader, fetch);
        uint64_t prefix = restore_blocks(&restoring, &offloader->orders);
        bool lacks_state =
            cache_has_states(cache) && !(restoring.device.parts[restoring.hit - 1] >> OFFLOAD_STATE & 1);
        int32_t slot = prefix && lacks_state ? state_cache_restore(&cache->states, prefix) : -1;
        if (slot >= 0)
            write_item(&offloader->orders,
                       (struct offload_item){fetch->keys[restoring.hit - 1 - fetch->query.first], 0,
                                             OFFLOAD_STATE, 1},
                       &slot);
        if (prefix && (!lacks_state || slot >= 0))
            offloader->counts.restored_tokens += (uint64_t)(restoring.hit - before) * KV_PAGE_TOKENS;
        offloader->has_unsettled_moves = true;
        scheduler->estimate.fork_group = 0;
        end_fetch(offloader, fetch, start);
    }
    while (restoring.held.count > 0)
        page_pool_release(cache->pool, restoring.held.items[--restoring.held.count]);
    free(restoring.held.items);
    free_survey(&restoring.device);
}
