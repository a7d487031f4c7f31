/* What the shards' store of supplied rows holds. A cell has one tile's rows, or a piece of a list of vectors.
 * It keeps them until it is the least recently used and another attachment needs it, so an attachment's data
 * travels, and a tile passes the tower, only when no cell has its rows.
 *
 * Shards run plans in order, so only the cells of the plan being made are pinned. */
#pragma once

#include "comm/link/plan.h"
#include "coordinator/schedule/attachment.h"

struct row_store;

struct row_store *row_store_create(struct store_shape shape);
void row_store_destroy(struct row_store *store);

void row_store_begin_plan(struct row_store *store);
/* Whether the plan can be sure of one more cell, and has had all that was asked for so far. */
bool row_store_has_room(const struct row_store *store);

/* Whether these spans need nothing that the plan has run out of. */
bool row_store_can_spare(const struct row_store *store, struct span_list spans);

/* Adds to the plan the supplied rows among a sequence's `positions`, which become the step's rows from
 * `first_row` on. Returns how many of the positions can run: fewer, or none, once the step has used every
 * cell or has its share of tiles. */
int32_t row_store_supply(struct row_store *store, struct plan *plan, struct span_list spans,
                         struct range positions, int32_t first_row);

/* How many tiles have gone to the tower. */
uint64_t row_store_tiles_encoded(const struct row_store *store);
