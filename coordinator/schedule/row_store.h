/* Tracks what the shards' store of supplied rows holds. A tile takes one cell or several consecutive ones,
 * and a list of vectors takes any cells. When another attachment needs room, the least recently used cells
 * are overwritten. So an attachment's data is sent, and a tile is encoded by the vision tower, only when the
 * store lacks some of its rows.
 *
 * Shards run plans in order, so only the cells of the plan being made are pinned. */
#pragma once

#include "comm/link/plan.h"
#include "coordinator/schedule/attachment.h"

struct row_store;

struct row_store *row_store_create(struct store_shape shape);
void row_store_destroy(struct row_store *store);

void row_store_begin_plan(struct row_store *store);
/* Whether the current plan can take one more cell and one more tile, and has not been refused any so far. */
bool row_store_has_room(const struct row_store *store);

/* Whether these spans need nothing that the plan has run out of. */
bool row_store_can_spare(const struct row_store *store, struct span_list spans);

/* Adds to the plan the supplied rows among a sequence's `positions`, which become the step's rows from
 * `first_row` on. Returns how many of the positions can run. That is fewer than all, or none, once the step
 * has used every cell or reached its limit of tiles. */
int32_t row_store_supply(struct row_store *store, struct plan *plan, struct span_list spans,
                         struct range positions, int32_t first_row);

/* How many tiles have gone to the tower. */
uint64_t row_store_tiles_encoded(const struct row_store *store);
