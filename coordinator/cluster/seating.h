/* Gives each shard a seat: its local rank among all shards on its host, which decides its GPU, its cores and
 * its share of memory. */
#pragma once

#include "coordinator/cluster/replica.h"

struct seated_host {
    char name[LINK_HOST_BYTES];
    int32_t seats; /* the most shards that the host has had */
};

/* All zeros at first; free `hosts.items`. */
struct seating {
    ARRAY(struct seated_host) hosts;
};

/* Gives every GROUP_GATHERED group the lowest seats that no other group holds. A restarted group therefore
 * gets the seats that it had. */
void seating_assign(struct seating *seating, const struct replica_list *replicas);
