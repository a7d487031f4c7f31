#include "coordinator/announce.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/log.h"
#include "base/types/kv_page.h"
#include "model/partition.h"

static void announce_experts(const char *owner, const struct shard_group *group,
                             const struct model_config *model)
{
    struct partition first = partition_model(model, &group->layout, 0);
    for (int32_t i = 0; i < model->stack.block_count; i++) {
        if (first.blocks[i].has_whole_experts) {
            log_info("%seach shard holds whole experts, %s", owner,
                     model->expert_parallel ? "as --enable-expert-parallel asks"
                                            : "since they are too narrow to split");
            return;
        }
    }
}

static void announce_states(const char *owner, const struct shard_group *group, int32_t max_sequences)
{
    int32_t slots = group->limits.state_slots;
    int32_t running = link_most_running(max_sequences, slots);
    if (running < max_sequences)
        log_warning("%sthe memory holds %d recurrent state%s, which lowers --max-num-seqs from %d to %d; %s "
                    "gives more",
                    owner, slots, slots == 1 ? "" : "s", max_sequences, running,
                    group->members->report.on_gpu ? "a larger -tp or -pp"
                                                  : "a larger --kv-cache-memory-bytes");
    else if (slots > 0)
        log_info("%sthe memory holds %d recurrent state%s: one for each running sequence, and the rest for "
                 "the prefix cache",
                 owner, slots, slots == 1 ? "" : "s");
}

void announce_replica(const struct replica *replica, const struct link_setup *setup, bool by_number)
{
    const struct model_config *model = &setup->model;
    const struct shard_group *group = replica->group;
    struct partition whole = partition_whole(model);
    int32_t all_heads = partition_first_heads(model, &whole).queries.count;
    char owner[32] = "";
    if (by_number)
        snprintf(owner, sizeof owner, "replica %d, ", replica->number);
    if (group->stages_follow_hosts && !replica->restarts)
        log_info(
            "%sthe GPUs are on several hosts, so the layout is -tp %d -pp %d, which sums only within a host; "
            "-pp 1 would make them one stage",
            owner, group->layout.tensor_shards, group->layout.stages);
    for (const struct group_member *member = group->members; member < group->members + group->count;
         member++) {
        const struct link_shard *shard = &member->report;
        char layers[48] = "";
        if (group->layout.stages > 1)
            snprintf(layers, sizeof layers, "%d of %d layers, ", shard->layers.count,
                     model->stack.layer_count);
        char states[48] = "";
        if (group->limits.state_slots > 0)
            snprintf(states, sizeof states, ", %s of states", size_text(shard->state_bytes).text);
        log_info("%sshard %d on %s, pid %d: %s (%s), %d thread%s, %s%d of %d heads, %s of weights, %s of KV "
                 "cache%s",
                 owner, member->identity.rank, member->identity.host, member->identity.pid, shard->device,
                 shard->description, shard->threads, shard->threads == 1 ? "" : "s", layers,
                 shard->query_heads, all_heads, size_text(shard->weight_bytes).text,
                 size_text(shard->kv_bytes).text, states);
    }
    announce_experts(owner, group, model);
    if (group->layout.team_shards > 1)
        log_info("%sthe KV cache is divided by position among %d shards (-dcp %d)%s", owner,
                 group->layout.team_shards, group->layout.team_shards,
                 setup->options.layout.team_shards ? "" : "; -dcp 1 would hold fewer tokens, and send less");
    announce_states(owner, group, setup->options.max_sequences);
    const struct replacements *replaced = &group->members->report.replaced;
    for (const struct replacement *each = replaced->items; each < replaced->items + replaced->count; each++)
        log_warning(
            "%sthe start-up check has replaced %s by %s, which is slower: %s; `trireme doctor --report "
            "FILE` writes what a bug report needs",
            owner, each->variant, each->replaced_by, each->reason);
    if (replica->restarts)
        log_info("replica %d is ready again", replica->number);
}

void announce_context(int32_t context, int32_t requested, const struct model_config *model,
                      struct scheduler_counts counts)
{
    int64_t tokens = (int64_t)counts.pages * KV_PAGE_TOKENS;
    const char *more = counts.has_windows ? ", and more in sequences longer than the sliding window" : "";
    if (model->encoder)
        log_info("the context is %d tokens; an encoder needs no KV cache", context);
    else if (requested)
        log_info("the context is %d tokens; the KV cache holds %" PRId64 "%s", context, tokens, more);
    else if (context < model->max_context)
        log_warning("the context is fitted to memory: %d tokens of the model's %d; a larger "
                    "--kv-cache-memory-bytes gives more",
                    context, model->max_context);
    else
        log_info("the model's whole context of %d tokens fits in memory; the KV cache holds %" PRId64 "%s",
                 context, tokens, more);
}

void announce_example(const char *url, const struct served_model *model)
{
    const char *text = model->tokenizer ? "\"A trireme is\"" : "[0]";
    if (model->settings->scores_steps)
        log_info("try: curl %s/pooling --json '{\"input\": [0, %d]}'", url, model->settings->step_token);
    else if (model->settings->reranks && model->tokenizer)
        log_info(
            "try: curl %s/rerank --json '{\"query\": \"What is a trireme?\", \"documents\": [\"A fruit.\", "
            "\"An ancient warship.\"]}'",
            url);
    else if (!ability_has(model, ABILITY_GENERATE))
        log_info("try: curl %s%s --json '{\"input\": %s}'", url,
                 ability_has(model, ABILITY_EMBED)      ? "/v1/embeddings"
                 : ability_has(model, ABILITY_CLASSIFY) ? "/classify"
                                                        : "/pooling",
                 text);
    else if (model->chat_template)
        log_info("try: curl %s/v1/chat/completions --json '{\"messages\": [{\"role\": \"user\", \"content\": "
                 "\"What is a trireme?\"}], \"max_tokens\": 64}'",
                 url);
    else
        log_info("try: curl %s/v1/completions --json '{\"prompt\": %s, \"max_tokens\": 8}'", url, text);
}
