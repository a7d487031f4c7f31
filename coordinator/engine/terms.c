#include "coordinator/engine/terms.h"

void terms_meet_cpus(struct terms *terms, const struct shard_group *group)
{
    for (int32_t rank = 0; !terms->features_are_fixed && rank < group->count; rank++)
        terms->cpu_features_off |= ~group->members[rank].identity.cpu_features;
}

bool terms_offer(struct terms *terms, const struct shard_group *group, struct link_setup *setup,
                 struct error *error)
{
    struct layout *layout = &setup->options.layout;
    if (!layout_fit_shards(layout, group->count, error) || !layout_check(layout, &setup->model, error))
        return false;
    if (terms->context_is_fixed)
        setup->options.max_context = terms->max_context;
    if (!setup->options.deterministic)
        return true;

    terms->features_are_fixed = true;
    setup->cpu_features_off = terms->cpu_features_off;
    for (const struct group_member *member = group->members; member < group->members + group->count; member++)
        if (~terms->cpu_features_off & ~member->identity.cpu_features)
            return FAIL(error,
                        "the CPU of shard %d on %s lacks instructions that the first replica uses, which "
                        "--deterministic does not allow; start with a replica on the oldest CPU",
                        member->identity.rank, member->identity.host);
    return true;
}

bool terms_accept(struct terms *terms, const struct shard_group *group, struct error *error)
{
    const struct group_member *first = group->members;
    if (terms->max_context && first->report.checkpoint_hash != terms->checkpoint_hash)
        return FAIL(
            error, "shard 0 on %s has another checkpoint than the first replica had; give all the same files",
            first->identity.host);
    int32_t context = group->limits.max_context;
    if (terms->context_is_fixed && context < terms->max_context)
        return FAIL(
            error,
            "the shards on %s hold a context of %d tokens, and the server has promised %d; give them more "
            "memory, or start the server with a lower --max-model-len",
            first->identity.host, context, terms->max_context);
    terms->checkpoint_hash = first->report.checkpoint_hash;
    terms->max_context = terms->max_context ? MIN(terms->max_context, context) : context;
    return true;
}
