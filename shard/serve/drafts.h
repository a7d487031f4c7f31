/* Runs a plan of drafts: spells each of the drafter's passes out as a batch, and gathers their samples. */
#pragma once

#include "shard/models/model.h"
#include "shard/serve/slots.h"

struct drafts;

/* Each sample lists `logprobs` top tokens, as in `struct sampling`. */
struct drafts *drafts_create(struct model *drafter, const struct slots *slots,
                             const struct link_ready *limits, int32_t logprobs);
/* Accepts NULL. */
void drafts_destroy(struct drafts *drafts);

/* Waits for all passes, and returns how many `samples` they gave; -1 if the device has failed. No step may be
 * uncollected. `samples` has room for the draws of a step. A plan that breaks a limit aborts. Collective. */
int32_t drafts_run(struct drafts *drafts, const struct plan *plan, struct sample *samples,
                   struct error *error);
