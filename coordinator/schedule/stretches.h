/* Where a sequence's rows are for M-RoPE. An image's tokens share one time and count their own rows and
 * columns from there, and the text after it goes on from the largest of those. Every run is told anew, so no
 * offset has to outlive a prefix hit, a preemption or a restart. */
#pragma once

#include "comm/link/plan.h"
#include "coordinator/schedule/attachment.h"

/* Adds the stretches of a sequence's `positions`, which are the step's rows from `first_row` on. */
void stretches_plan(struct plan *plan, struct span_list spans, struct range positions, int32_t first_row);
