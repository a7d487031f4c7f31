#include "coordinator/schedule/waiting.h"

#include <stdlib.h>

void waiting_free(struct waiting *waiting)
{
    CHECK(waiting->lanes.count == 0);
    free(waiting->lanes.items);
    free(waiting->walked.items);
}

int32_t waiting_size_class(int32_t tokens_to_read)
{
    int32_t size_class = 0;
    for (int32_t pages = tokens_to_read / KV_PAGE_TOKENS; pages > 0; pages /= 2)
        size_class++;
    return size_class;
}

static struct lane *lane_for(struct waiting *waiting, uint64_t adapter, int32_t size_class)
{
    for (size_t i = 0; i < waiting->lanes.count; i++)
        if (waiting->lanes.items[i]->adapter == adapter && waiting->lanes.items[i]->size_class == size_class)
            return waiting->lanes.items[i];
    struct lane *lane = memory_new(1, sizeof *lane);
    lane->adapter = adapter;
    lane->size_class = size_class;
    TAILQ_INIT(&lane->sequences);
    ARRAY_PUSH(&waiting->lanes, lane);
    return lane;
}

void waiting_add(struct waiting *waiting, struct sequence *sequence, int32_t size_class)
{
    struct lane *lane = sequence->placement.lane = lane_for(waiting, sequence->request.adapter, size_class);
    sequence_list_insert(&lane->sequences, sequence, lane->newest);
    lane->newest = sequence;
}

static void strike(struct lane **lanes, size_t *count, const struct lane *lane)
{
    for (size_t i = 0; i < *count; i++) {
        if (lanes[i] == lane) {
            lanes[i] = lanes[--*count];
            return;
        }
    }
}

void waiting_remove(struct waiting *waiting, struct sequence *sequence)
{
    struct lane *lane = sequence->placement.lane;
    if (lane->next == sequence)
        waiting_pass(sequence);
    if (lane->newest == sequence)
        lane->newest = NULL;
    TAILQ_REMOVE(&lane->sequences, sequence, placement.queue);
    sequence->placement.lane = NULL;
    if (!TAILQ_EMPTY(&lane->sequences))
        return;
    strike(waiting->lanes.items, &waiting->lanes.count, lane);
    strike(waiting->walked.items, &waiting->walked.count, lane);
    free(lane);
}

void waiting_begin_walk(struct waiting *waiting,
                        bool (*is_open)(const void *context, const struct lane *lane), const void *context)
{
    waiting->walked.count = 0;
    for (size_t i = 0; i < waiting->lanes.count; i++) {
        struct lane *lane = waiting->lanes.items[i];
        lane->next = is_open(context, lane) ? TAILQ_FIRST(&lane->sequences) : NULL;
        if (lane->next)
            ARRAY_PUSH(&waiting->walked, lane);
    }
}

struct sequence *waiting_peek(const struct waiting *waiting)
{
    struct sequence *first = NULL;
    for (size_t i = 0; i < waiting->walked.count; i++) {
        struct sequence *next = waiting->walked.items[i]->next;
        if (next && (!first || sequence_precedes(next, first)))
            first = next;
    }
    return first;
}

void waiting_pass(const struct sequence *sequence)
{
    sequence->placement.lane->next = TAILQ_NEXT(sequence, placement.queue);
}

void waiting_pass_lane(const struct sequence *sequence)
{
    sequence->placement.lane->next = NULL;
}
