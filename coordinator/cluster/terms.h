/* The terms that the first replicas fix for all later ones (weights, context length, CPU features), so that a
 * request can move between replicas. */
#pragma once

#include "coordinator/cluster/shard_group.h"

/* All zeros at first. */
struct terms {
    uint64_t weights_hash;
    bool knows_weights;        /* some group has loaded the present version, and given that hash */
    int32_t max_context;       /* 0 until a group has been accepted */
    struct layout layout;      /* of a first group; later ones of its shape get its teams */
    uint32_t cpu_features_off; /* the CPU features that --deterministic does not use */
    bool context_is_fixed;     /* until it is, each group may lower `max_context` */
    bool features_are_fixed;
    bool has_gpus;             /* some group has run on GPUs */
    struct error without_gpus; /* empty, or why --device auto gave some group the CPU */
};

/* Fills in the terms in `setup` for a group whose shards have all connected, or refuses the group. */
bool terms_offer(struct terms *terms, const struct shard_group *group, struct link_setup *setup,
                 struct error *error);
/* Refuses a group that has loaded something else than the others did. */
bool terms_accept(struct terms *terms, const struct shard_group *group, struct error *error);
/* Turns off the features that this group's CPUs lack, unless `terms_offer` has already fixed them. */
void terms_meet_cpus(struct terms *terms, const struct shard_group *group);
