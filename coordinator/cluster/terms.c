#include "coordinator/cluster/terms.h"

#include <string.h>

void terms_meet_cpus(struct terms *terms, const struct shard_group *group)
{
    for (int32_t rank = 0; !terms->features_are_fixed && rank < group->count; rank++)
        terms->cpu_features_off |= ~group->members[rank].identity.cpu_features;
}

static bool each_stage_is_on_one_host(const struct shard_group *group, int32_t tensor_shards)
{
    for (int32_t rank = 0; rank < group->count; rank++) {
        const struct group_member *first = &group->members[rank - rank % tensor_shards];
        if (strcmp(group->members[rank].identity.host, first->identity.host) != 0)
            return false;
    }
    return true;
}

/* Tensor parallelism all-reduces twice in every layer, which GPUs do far faster within a host than over a
 * network. So this returns the layout with the largest stages that each stay on one host, or `flat` if the
 * model allows none. */
static struct layout stages_by_host(const struct shard_group *group, const struct model_config *model,
                                    struct layout flat)
{
    if (each_stage_is_on_one_host(group, group->count))
        return flat;
    for (int32_t tensor_shards = group->count / 2; tensor_shards > 0; tensor_shards--) {
        struct layout layout = layout_even(tensor_shards, group->count / tensor_shards);
        layout.team_shards = flat.team_shards;
        struct error unused;
        if (group->count % tensor_shards == 0 && each_stage_is_on_one_host(group, tensor_shards) &&
            layout_check(&layout, model, &unused))
            return layout;
    }
    return flat;
}

/* Teams change the order of attention's sums, so a restarted group must not choose others than it had. */
static void keep_teams(const struct terms *terms, struct layout *layout)
{
    if (layout->tensor_shards == terms->layout.tensor_shards && layout->stages == terms->layout.stages)
        layout->team_shards = terms->layout.team_shards;
}

bool terms_offer(struct terms *terms, const struct shard_group *group, struct link_setup *setup,
                 struct error *error)
{
    struct layout *layout = &setup->options.layout;
    if (!layout_fit_shards(layout, group->count, error))
        return false;
    setup->gpu_layout =
        setup->options.stages_follow_hosts ? stages_by_host(group, &setup->model, *layout) : *layout;
    /* Shards that find no GPUs check the other layout themselves. */
    if (!layout_check(&setup->gpu_layout, &setup->model, error))
        return false;
    setup->options.had_gpus = terms->has_gpus;
    if (terms->context_is_fixed) {
        setup->options.max_context = terms->max_context;
        keep_teams(terms, layout);
        keep_teams(terms, &setup->gpu_layout);
        /* Once the server is open, an adapter whose files are gone or broken fails only its own requests. */
        setup->trial_count = 0;
    }
    if (!setup->options.compute.deterministic)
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

/* Groups that load at the same time learn only here that some have GPUs and others none. Once the server is
 * open, a group with GPUs is welcome beside those without. */
static bool agree_on_devices(struct terms *terms, const struct group_member *first, struct error *error)
{
    bool on_gpus = first->report.on_gpu;
    if (!on_gpus)
        error_format(&terms->without_gpus, "shard 0 on %s has no usable GPU: %s", first->identity.host,
                     first->report.why_no_gpu);
    if (on_gpus ? terms->without_gpus.message[0] && !terms->context_is_fixed : terms->has_gpus)
        return FAIL(error, "%s; another replica has GPUs, so mend that, or use --device cpu for all",
                    terms->without_gpus.message);
    terms->has_gpus |= on_gpus;
    return true;
}

bool terms_accept(struct terms *terms, const struct shard_group *group, struct error *error)
{
    const struct group_member *first = group->members;
    if (terms->knows_weights && first->report.weights_hash != terms->weights_hash)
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
    if (!agree_on_devices(terms, first, error))
        return false;
    /* Replicas that start together may choose differently. The largest teams are sure to hold the context. */
    if (!terms->context_is_fixed && group->layout.team_shards > terms->layout.team_shards)
        terms->layout = group->layout;
    terms->weights_hash = first->report.weights_hash;
    terms->knows_weights = true;
    terms->max_context = terms->max_context ? MIN(terms->max_context, context) : context;
    return true;
}
