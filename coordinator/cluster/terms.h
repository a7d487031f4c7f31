/* What the first replicas settle for all later ones, so that a request can move between them. */
#pragma once

#include "coordinator/cluster/shard_group.h"

/* All zeros at first. */
struct terms {
    uint64_t weights_hash;
    int32_t max_context;       /* 0 until a group has been accepted */
    uint32_t cpu_features_off; /* what --deterministic does without */
    bool context_is_fixed;     /* until then each group may lower it */
    bool features_are_fixed;
    bool has_gpus;             /* some group has run on GPUs */
    struct error without_gpus; /* empty, or why --device auto gave some group the CPU */
};

/* Completes `setup` for a group that has gathered, or refuses the group. */
bool terms_offer(struct terms *terms, const struct shard_group *group, struct link_setup *setup,
                 struct error *error);
/* Refuses a group that has loaded something else than the others did. */
bool terms_accept(struct terms *terms, const struct shard_group *group, struct error *error);
/* Does without what this group's CPUs lack, unless an offer has been made already. */
void terms_meet_cpus(struct terms *terms, const struct shard_group *group);
