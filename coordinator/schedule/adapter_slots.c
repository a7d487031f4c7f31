#include "coordinator/schedule/adapter_slots.h"

#include <stdlib.h>

struct slot {
    uint64_t adapter; /* 0 if it is empty */
    bool is_loading;
    int32_t users;    /* running sequences */
    uint64_t used_at; /* when the last newcomer entered, or the last user left */
    /* As of the last `survey`; NULL if no sequence waits for this slot. */
    const struct sequence *first_waiter;
};

struct adapter_slots {
    struct slot *items;
    int32_t count;
    const struct slot *closed; /* the slot that admits no new requests, so that it drains; may be NULL */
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

/* A NULL sequence comes after every real one. */
static bool comes_before(const struct sequence *one, const struct sequence *other)
{
    return one && (!other || sequence_precedes(one, other));
}

/* Sets each slot's `first_waiter`. Returns the first waiting sequence whose adapter has no slot, or NULL. */
static const struct sequence *survey(struct adapter_slots *slots, const struct waiting *waiting)
{
    for (int32_t i = 0; i < slots->count; i++)
        slots->items[i].first_waiter = NULL;
    const struct sequence *first_without = NULL;
    for (size_t i = 0; i < waiting->lanes.count; i++) {
        const struct sequence *waiter = TAILQ_FIRST(&waiting->lanes.items[i]->sequences);
        while (waiter && waiter->progress.is_parked)
            waiter = TAILQ_NEXT(waiter, placement.queue);
        if (!waiter || !waiter->request.adapter)
            continue;
        struct slot *slot = find(slots, waiter->request.adapter);
        const struct sequence **first = slot ? &slot->first_waiter : &first_without;
        if (comes_before(waiter, *first))
            *first = waiter;
    }
    return first_without;
}

/* Whether slot `one` should be overwritten sooner than `other`. Among slots in use the choice is stable,
 * because the chosen slot is closed and so its `used_at` stays the same. */
static bool is_sooner_given_up(const struct slot *one, const struct slot *other)
{
    if ((one->users == 0) != (other->users == 0))
        return one->users == 0;
    if (one->users == 0 && one->first_waiter != other->first_waiter)
        return comes_before(other->first_waiter, one->first_waiter);
    return one->used_at < other->used_at;
}

bool adapter_slots_reserve(struct adapter_slots *slots, const struct waiting *waiting,
                           struct adapter_load *load)
{
    const struct sequence *waiter = slots->count > 0 ? survey(slots, waiting) : NULL;
    struct slot *chosen = NULL;
    for (struct slot *slot = slots->items; waiter && slot < slots->items + slots->count; slot++)
        if (!slot->is_loading && comes_before(waiter, slot->first_waiter) &&
            (!chosen || is_sooner_given_up(slot, chosen)))
            chosen = slot;
    slots->closed = chosen;
    if (!chosen || chosen->users > 0)
        return false;
    slots->closed = NULL;
    *chosen =
        (struct slot){.adapter = waiter->request.adapter, .is_loading = true, .used_at = ++slots->clock};
    *load = (struct adapter_load){waiter->request.adapter, (int32_t)(chosen - slots->items)};
    return true;
}

void adapter_slots_end_load(struct adapter_slots *slots, int32_t slot, bool succeeded)
{
    CHECK(slots->items[slot].is_loading);
    slots->items[slot].is_loading = false;
    if (!succeeded)
        slots->items[slot] = (struct slot){0};
}

/* A newcomer is a sequence with no output yet. A beam that has just branched off is not one: its siblings
 * hold the slot and wait for it, so even a closed slot must admit it. */
static bool is_newcomer(const struct sequence *sequence)
{
    return sequence->progress.output.count == 0;
}

bool adapter_slots_admit(const struct adapter_slots *slots, const struct sequence *sequence)
{
    if (!sequence->request.adapter)
        return true;
    const struct slot *slot = find(slots, sequence->request.adapter);
    return slot && !slot->is_loading && (slot != slots->closed || !is_newcomer(sequence));
}

void adapter_slots_enter(struct adapter_slots *slots, struct sequence *sequence)
{
    sequence->placement.adapter_slot = 0;
    if (!sequence->request.adapter)
        return;
    struct slot *slot = find(slots, sequence->request.adapter);
    sequence->placement.adapter_slot = (int32_t)(slot - slots->items) + 1;
    slot->users++;
    if (is_newcomer(sequence))
        slot->used_at = ++slots->clock;
}

void adapter_slots_leave(struct adapter_slots *slots, const struct sequence *sequence)
{
    if (!sequence->request.adapter)
        return;
    struct slot *slot = &slots->items[sequence->placement.adapter_slot - 1];
    if (--slot->users == 0)
        slot->used_at = ++slots->clock;
}
