/* The size of a starting shard's team, where no flag has given it. */
#pragma once

#include "comm/link/link.h"
#include "kernels/ops.h"

/* The same on all shards of the replica. `backend` was opened without teams, and holds no weights yet.
 * Collective. */
int32_t team_choose(const struct link_setup *setup, enum dtype checkpoint_dtype, struct backend *backend,
                    struct collectives *stage);
