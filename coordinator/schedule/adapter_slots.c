#include "coordinator/schedule/adapter_slots.h"

#include <stdlib.h>

#define NOBODY INT32_MAX

struct slot {
    uint64_t adapter; /* 0 if it is empty */
    bool is_loading;
    int32_t users;        /* running sequences */
    uint64_t used_at;     /* when the last newcomer entered, or the last user left */
    int32_t first_waiter; /* the place in the queue of the first that wants it, or NOBODY */
};

struct adapter_slots {
    struct slot *items;
    int32_t count;
    const struct slot *closed; /* may be NULL */
    uint64_t clock;
};

struct adapter_slots *adapter_slots_create(int32_t count)
{
    struct adapter_slots *slots = memory_new(1, sizeof *slots);
    *slots = (struct adapter_slots){.items = memory_new((size_t)count, sizeof(struct slot)), .count = count};
    return slots;
}

void adapter_slots_destroy(struct adapter_slots *slots)
{
    free(slots->items);
    free(slots);
}

static struct slot *find(const struct adapter_slots *slots, uint64_t adapter)
{
    for (struct slot *slot = slots->items; slot < slots->items + slots->count; slot++)
        if (slot->adapter == adapter)
            return slot;
    return NULL;
}

bool adapter_slots_hold(const struct adapter_slots *slots, uint64_t adapter)
{
    return find(slots, adapter);
}

/* Notes who waits for each slot. Returns the first adapter that has none, or 0, and its place in the queue.
 */
static uint64_t survey(struct adapter_slots *slots, const struct sequence *waiting, int32_t *missing_place)
{
    for (int32_t i = 0; i < slots->count; i++)
        slots->items[i].first_waiter = NOBODY;
    uint64_t missing = 0;
    for (int32_t place = 0; waiting; waiting = TAILQ_NEXT(waiting, queue), place++) {
        if (!waiting->adapter || waiting->is_parked)
            continue;
        struct slot *slot = find(slots, waiting->adapter);
        if (slot) {
            slot->first_waiter = MIN(slot->first_waiter, place);
        } else if (!missing) {
            missing = waiting->adapter;
            *missing_place = place;
        }
    }
    return missing;
}

/* Among slots in use, the choice stays the same while that slot is closed, since no newcomer enters it. */
static bool is_sooner_given_up(const struct slot *one, const struct slot *other)
{
    if ((one->users == 0) != (other->users == 0))
        return one->users == 0;
    if (one->users == 0 && one->first_waiter != other->first_waiter)
        return one->first_waiter > other->first_waiter;
    return one->used_at < other->used_at;
}

bool adapter_slots_reserve(struct adapter_slots *slots, const struct sequence *waiting,
                           struct adapter_load *load)
{
    int32_t place = 0;
    uint64_t missing = slots->count > 0 ? survey(slots, waiting, &place) : 0;
    struct slot *chosen = NULL;
    for (struct slot *slot = slots->items; missing && slot < slots->items + slots->count; slot++)
        if (!slot->is_loading && slot->first_waiter > place && (!chosen || is_sooner_given_up(slot, chosen)))
            chosen = slot;
    slots->closed = chosen;
    if (!chosen || chosen->users > 0)
        return false;
    slots->closed = NULL;
    *chosen = (struct slot){.adapter = missing, .is_loading = true, .used_at = ++slots->clock};
    *load = (struct adapter_load){missing, (int32_t)(chosen - slots->items)};
    return true;
}

void adapter_slots_end_load(struct adapter_slots *slots, int32_t slot, bool succeeded)
{
    CHECK(slots->items[slot].is_loading);
    slots->items[slot].is_loading = false;
    if (!succeeded)
        slots->items[slot] = (struct slot){0};
}

/* A beam that has just branched off is no newcomer: its siblings hold the slot, and wait for it. */
static bool is_newcomer(const struct sequence *sequence)
{
    return (int32_t)sequence->tokens.count <= sequence->prompt_length;
}

bool adapter_slots_admit(const struct adapter_slots *slots, const struct sequence *sequence)
{
    if (!sequence->adapter)
        return true;
    const struct slot *slot = find(slots, sequence->adapter);
    return slot && !slot->is_loading && (slot != slots->closed || !is_newcomer(sequence));
}

void adapter_slots_enter(struct adapter_slots *slots, struct sequence *sequence)
{
    sequence->adapter_slot = 0;
    if (!sequence->adapter)
        return;
    struct slot *slot = find(slots, sequence->adapter);
    sequence->adapter_slot = (int32_t)(slot - slots->items) + 1;
    slot->users++;
    if (is_newcomer(sequence))
        slot->used_at = ++slots->clock;
}

void adapter_slots_leave(struct adapter_slots *slots, const struct sequence *sequence)
{
    if (!sequence->adapter)
        return;
    struct slot *slot = &slots->items[sequence->adapter_slot - 1];
    if (--slot->users == 0)
        slot->used_at = ++slots->clock;
}
