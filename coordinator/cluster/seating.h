/* Gives each shard a place among all on its host, from which follow its GPU, cores and share of memory. */
#pragma once

#include "coordinator/cluster/replica.h"

struct seated_host {
    char name[LINK_HOST_BYTES];
    int32_t seats; /* the most that it has had */
};

/* All zeros at first; free `hosts.items`. */
struct seating {
    ARRAY(struct seated_host) hosts;
};

/* Seats every group that is GROUP_GATHERED, in the lowest places that no other group holds. A restarted group
 * therefore gets the places that it had. */
void seating_assign(struct seating *seating, const struct replica_list *replicas);
