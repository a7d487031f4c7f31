/* Which adapter lies in which of a replica's resident slots, and which is loaded next. No I/O.
 *
 * A sequence whose adapter is not resident lets others pass. If every slot is in use, the first such sequence
 * closes one to newcomers, and gets it when its users have ended. So nobody waits for ever, and only those
 * who want that one slot's adapter wait with it. */
#pragma once

#include "coordinator/schedule/scheduler.h"
#include "coordinator/schedule/waiting.h"

struct adapter_slots;

struct adapter_slots *adapter_slots_create(int32_t count);
void adapter_slots_destroy(struct adapter_slots *slots);

/* Whether the adapter has a slot, loaded or not. */
bool adapter_slots_hold(const struct adapter_slots *slots, uint64_t adapter);

/* Reserves a slot for the first adapter that the queue lacks. False if there is none, or
 * every slot is in use. */
bool adapter_slots_reserve(struct adapter_slots *slots, const struct waiting *waiting,
                           struct adapter_load *load);
void adapter_slots_end_load(struct adapter_slots *slots, int32_t slot, bool succeeded);

/* These three take any sequence, with an adapter or without. */
bool adapter_slots_admit(const struct adapter_slots *slots, const struct sequence *sequence);
void adapter_slots_enter(struct adapter_slots *slots, struct sequence *sequence);
void adapter_slots_leave(struct adapter_slots *slots, const struct sequence *sequence);
