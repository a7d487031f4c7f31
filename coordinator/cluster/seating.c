#include "coordinator/cluster/seating.h"

#include <stdlib.h>
#include <string.h>

struct members {
    ARRAY(struct group_member *) all;
};

static void add_host(struct seating *seating, const char *name)
{
    for (size_t i = 0; i < seating->hosts.count; i++)
        if (strcmp(seating->hosts.items[i].name, name) == 0)
            return;
    struct seated_host host = {0};
    memcpy(host.name, name, sizeof host.name);
    ARRAY_PUSH(&seating->hosts, host);
}

static void seat_on_host(struct seated_host *host, const struct members *members)
{
    bool *taken = memory_new(members->all.count + (size_t)host->seats, sizeof *taken);
    struct members arriving = {0};
    int32_t loading = 0;
    for (size_t i = 0; i < members->all.count; i++) {
        struct group_member *member = members->all.items[i];
        if (strcmp(member->identity.host, host->name) != 0)
            continue;
        loading += member->group->state != GROUP_READY;
        if (member->group->state == GROUP_GATHERED)
            ARRAY_PUSH(&arriving.all, member);
        else
            taken[member->seat.index] = true;
    }
    int32_t next = 0;
    for (size_t i = 0; i < arriving.all.count; i++) {
        while (taken[next])
            next++;
        arriving.all.items[i]->seat.index = next++;
    }
    host->seats = MAX(host->seats, next);
    for (size_t i = 0; i < arriving.all.count; i++) {
        arriving.all.items[i]->seat.count = host->seats;
        arriving.all.items[i]->seat.loading = loading;
    }
    free(arriving.all.items);
    free(taken);
}

void seating_assign(struct seating *seating, const struct replica_list *replicas)
{
    struct members members = {0};
    const struct replica *replica;
    TAILQ_FOREACH (replica, replicas, all) {
        const struct shard_group *group = replica->group;
        for (int32_t rank = 0; group && group->state != GROUP_GATHERING && rank < group->count; rank++) {
            ARRAY_PUSH(&members.all, &group->members[rank]);
            add_host(seating, group->members[rank].identity.host);
        }
    }
    for (size_t i = 0; i < seating->hosts.count; i++)
        seat_on_host(&seating->hosts.items[i], &members);
    free(members.all.items);
}
