/* Which LoRA adapter is in which of a replica's adapter slots, and which is loaded next. No I/O.
 *
 * While a sequence waits for its adapter to be loaded, other sequences go ahead. If every slot is in use, the
 * first such sequence closes one slot to new requests, and gets it when that slot's running sequences have
 * ended. So no sequence starves, and only new requests for the closed slot's adapter are held up. */
#pragma once

#include "coordinator/schedule/scheduler.h"
#include "coordinator/schedule/waiting.h"

struct adapter_slots;

struct adapter_slots *adapter_slots_create(int32_t count);
void adapter_slots_destroy(struct adapter_slots *slots);

/* Whether the adapter has a slot, loaded or not. */
bool adapter_slots_hold(const struct adapter_slots *slots, uint64_t adapter);

/* Reserves a slot for the first waiting sequence whose adapter has none. False if there is no such sequence,
 * or if every slot is in use. */
bool adapter_slots_reserve(struct adapter_slots *slots, const struct waiting *waiting,
                           struct adapter_load *load);
void adapter_slots_end_load(struct adapter_slots *slots, int32_t slot, bool succeeded);

/* Admit, enter and leave accept any sequence, with or without an adapter. */
bool adapter_slots_admit(const struct adapter_slots *slots, const struct sequence *sequence);
void adapter_slots_enter(struct adapter_slots *slots, struct sequence *sequence);
void adapter_slots_leave(struct adapter_slots *slots, const struct sequence *sequence);
