/* What this process may use of its machine, counting the limits of its control groups. */
#pragma once

#include <stdint.h>

#include "base/types/collectives.h"

/* Memory that can be taken without swapping or meeting a limit. */
uint64_t machine_memory_available(void);

/* This shard's share of the available memory, when `loading` shards on its host are about to allocate. A
 * cgroup's free memory is divided among the shards in that cgroup. Collective. */
uint64_t machine_memory_share(struct collectives *job, int32_t loading);

/* The address space that `ulimit` still allows this process. */
uint64_t machine_address_space_available(void);

/* How many cores' worth of time the process may use; INT32_MAX if there is no quota. */
int32_t machine_core_quota(void);
/* How many cores the process may run on at once, by its affinity and that quota. */
int32_t machine_usable_cores(void);

/* Raises the limit on descriptors: each connection takes one, and the usual limit is about a thousand. */
void machine_allow_many_connections(void);
