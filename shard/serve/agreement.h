/* How the shards of a replica succeed or fail together. */
#pragma once

#include "base/error.h"
#include "base/types/collectives.h"
#include "comm/link/link.h"

/* Fills `host` with this shard's name for its host, padded with zeros. */
void agreement_name_host(char host[LINK_HOST_BYTES]);

/* True if `ok` holds on every shard. Otherwise all get the error of the first shard that failed, with that
 * shard's name unless all have failed. Collective. */
bool agreement_reach(struct collectives *job, bool ok, struct error *error);
