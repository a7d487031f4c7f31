#include "coordinator/telemetry/metrics.h"

#include <event2/http.h>
#include <math.h>
#include <stddef.h>

#include "base/types/kv_page.h"
#include "coordinator/telemetry/exposition.h"

#define OF(member) offsetof(struct statistics, member)

static const struct {
    const char *name;
    size_t member;
    bool counts_tokens; /* its buckets end at the context's length */
    const char *help;
} histograms[] = {
    {"vllm:time_to_first_token_seconds", OF(first_token_seconds), false, "From arrival to the first token."},
    {"vllm:inter_token_latency_seconds", OF(token_gap_seconds), false, "From one token to the next."},
    {"vllm:request_time_per_output_token_seconds", OF(seconds_per_token), false,
     "A request's mean time from one token to the next."},
    {"vllm:e2e_request_latency_seconds", OF(whole_seconds), false, "From arrival to the last token."},
    {"vllm:request_queue_time_seconds", OF(queue_seconds), false, "The wait for a request's first step."},
    {"vllm:request_prefill_time_seconds", OF(prefill_seconds), false, "From first step to first token."},
    {"vllm:request_decode_time_seconds", OF(decode_seconds), false, "From first token to last."},
    {"vllm:request_inference_time_seconds", OF(inference_seconds), false, "From first step to last token."},
    {"vllm:request_prompt_tokens", OF(prompt_lengths), true, "Tokens in a prompt."},
    {"vllm:request_prefill_kv_computed_tokens", OF(computed_lengths), true,
     "Tokens in a prompt that the prefix cache did not hold."},
    {"vllm:request_generation_tokens", OF(output_lengths), true, "Tokens generated for a request."},
    {"vllm:request_max_num_generation_tokens", OF(longest_outputs), true,
     "Tokens in the longest of a prompt's choices."},
    {"vllm:request_params_max_tokens", OF(allowed_lengths), true, "Tokens that a request may generate."},
    {"vllm:request_params_n", OF(choice_counts), false, "Choices generated for a prompt."},
};

static void write_gauge(struct exposition *to, const char *name, double value, const char *help)
{
    exposition_declare(to, name, "gauge", help);
    exposition_write(to, value);
}

static void write_counter(struct exposition *to, const char *name, uint64_t value, const char *help)
{
    exposition_declare(to, name, "counter", help);
    exposition_write(to, (double)value);
}

static void write_scheduler(struct exposition *to, const struct engine_counts *engine, bool prefix_caching)
{
    const struct scheduler_counts *counts = &engine->schedulers;
    write_gauge(to, "vllm:num_requests_running", counts->running,
                "Sequences that have a place in the batch.");
    write_gauge(to, "vllm:num_requests_waiting", counts->waiting, "Sequences that wait for one.");
    write_gauge(to, "vllm:kv_cache_usage_perc", (double)counts->pages_used / MAX(counts->pages, 1),
                "The share of KV pages that running sequences hold, from 0 to 1.");
    write_counter(to, "vllm:num_preemptions_total", counts->preemptions,
                  "Times that a sequence gave up its KV pages.");
    write_counter(to, "vllm:external_prefix_cache_queries_total", counts->offload.asked_tokens,
                  "Tokens looked for in host memory and on disk.");
    write_counter(to, "vllm:external_prefix_cache_hits_total", counts->offload.restored_tokens,
                  "Tokens restored from there.");
    exposition_declare(to, "vllm:iteration_tokens_total", "histogram", "Tokens computed in a step.");
    exposition_write_histogram(to, engine->step_rows, INFINITY);
    if (counts->pages == 0)
        return;
    exposition_declare(to, "vllm:cache_config_info", "gauge", "The KV cache's shape, in the labels.");
    exposition_add_number_label(to, "block_size", KV_PAGE_TOKENS);
    exposition_add_number_label(to, "num_gpu_blocks", counts->pages);
    exposition_add_number_label(to, "kv_cache_size_tokens", (int64_t)counts->pages * KV_PAGE_TOKENS);
    exposition_add_label(to, "enable_prefix_caching", prefix_caching ? "True" : "False");
    exposition_write(to, 1);
}

static void write_proposals(struct exposition *to, const struct proposal_counts *counts, int32_t depth)
{
    write_counter(to, "vllm:spec_decode_num_drafts_total", counts->runs,
                  "Times that a step verified drafted tokens of a sequence.");
    write_counter(to, "vllm:spec_decode_num_draft_tokens_total", counts->tokens, "Drafted tokens verified.");
    write_counter(to, "vllm:spec_decode_num_verified_tokens_total", counts->tokens,
                  "The same: a drafted token counts only once it is verified.");
    write_counter(to, "vllm:spec_decode_num_accepted_tokens_total", proposal_counts_accepted(counts),
                  "Drafted tokens that were right.");
    if (depth > 0)
        exposition_declare(to, "vllm:spec_decode_num_accepted_tokens_per_pos_total", "counter",
                           "Those, by their place in the draft.");
    for (int32_t position = 0; position < depth; position++) {
        exposition_add_number_label(to, "position", position);
        exposition_write(to, (double)counts->accepted[position]);
    }
}

static void write_requests(struct exposition *to, const struct telemetry *telemetry, int32_t max_context)
{
    const struct statistics *statistics = &telemetry->statistics;
    write_counter(to, "vllm:prompt_tokens_total", statistics->prompt_tokens,
                  "Tokens in prompts, cached or not.");
    write_counter(to, "vllm:prompt_tokens_cached_total", statistics->cached_tokens,
                  "Tokens in prompts that were not computed again.");
    write_counter(to, "vllm:generation_tokens_total", statistics->generated_tokens, "Tokens generated.");
    write_counter(to, "vllm:prefix_cache_queries_total",
                  telemetry->config.prefix_caching ? statistics->prompt_tokens : 0,
                  "Tokens looked for in the prefix cache.");
    write_counter(to, "vllm:prefix_cache_hits_total", statistics->cached_tokens,
                  "Tokens found in the prefix cache.");
    exposition_declare(to, "vllm:request_success_total", "counter", "Sequences that have ended.");
    for (int outcome = 0; outcome < OUTCOME_COUNT; outcome++) {
        exposition_add_label(to, "finished_reason", outcome_names[outcome]);
        exposition_write(to, (double)statistics->outcomes[outcome]);
    }
    for (size_t i = 0; i < COUNT_OF(histograms); i++) {
        exposition_declare(to, histograms[i].name, "histogram", histograms[i].help);
        exposition_write_histogram(to, (const void *)((const char *)statistics + histograms[i].member),
                                   histograms[i].counts_tokens ? (double)max_context : INFINITY);
    }
}

static void label_route(struct exposition *to, const struct route_statistics *route)
{
    exposition_add_label(to, "handler", route->path);
    exposition_add_label(to, "method", route->method);
}

static void write_routes(struct exposition *to, const struct statistics *statistics)
{
    static const char *const classes[STATUS_CLASSES] = {"0xx", "1xx", "2xx", "3xx", "4xx", "5xx"};
    exposition_declare(to, "http_requests_total", "counter", "Requests, but for probes and scrapes.");
    for (size_t i = 0; i < statistics->routes.count; i++) {
        const struct route_statistics *route = &statistics->routes.items[i];
        for (int digit = 0; digit < STATUS_CLASSES; digit++) {
            if (route->by_status[digit] == 0)
                continue;
            label_route(to, route);
            exposition_add_label(to, "status", classes[digit]);
            exposition_write(to, (double)route->by_status[digit]);
        }
    }
    exposition_declare(to, "http_request_duration_seconds", "histogram",
                       "From a request to its reply's end.");
    for (size_t i = 0; i < statistics->routes.count; i++) {
        label_route(to, &statistics->routes.items[i]);
        exposition_write_histogram(to, &statistics->routes.items[i].seconds, INFINITY);
    }
}

static void label_adapters(struct exposition *to, const char *name, const struct engine *engine, bool running)
{
    adapter_list adapters = {0};
    struct buffer names = {0};
    engine_list_adapters(engine, running, &adapters);
    for (size_t i = 0; i < adapters.count; i++)
        buffer_printf(&names, "%s%s", i ? "," : "", adapters.items[i]->name);
    exposition_add_label(to, name, buffer_text(&names));
    buffer_free(&names);
    adapter_list_free(&adapters);
}

/* Gateways read the series with the latest timestamp, so only that one is written. */
static void write_adapters(struct exposition *to, const struct telemetry_config *config)
{
    exposition_declare(to, "vllm:lora_requests_info", "gauge",
                       "The adapters in use, in the labels; the time.");
    exposition_add_number_label(to, "max_lora", config->max_loras);
    label_adapters(to, "running_lora_adapters", config->engine, true);
    label_adapters(to, "waiting_lora_adapters", config->engine, false);
    exposition_write(to, telemetry_unix_seconds());
}

static void write_shard_seconds(struct exposition *to, const struct engine *engine, const char *name,
                                size_t member, const char *help)
{
    exposition_declare(to, name, "counter", help);
    const struct replica *replica;
    TAILQ_FOREACH (replica, engine_replicas(engine), all) {
        for (size_t rank = 0; rank < replica->past_times.count; rank++) {
            struct link_times times = replica_shard_times(replica, rank);
            exposition_add_number_label(to, "replica", replica->number);
            exposition_add_number_label(to, "rank", (int64_t)rank);
            exposition_write(to, *(const double *)((const char *)&times + member));
        }
    }
}

static void write_states(struct exposition *to, const struct scheduler_counts *counts)
{
    write_gauge(to, "trireme_state_slots", counts->state_slots, "Recurrent states that the memory holds.");
    write_gauge(to, "trireme_state_snapshots", counts->state_snapshots,
                "State slots that the prefix cache fills. Each running sequence has one more.");
}

static void write_cluster(struct exposition *to, const struct engine *engine,
                          const struct engine_counts *counts)
{
    int32_t ready = 0;
    uint64_t restarts = 0;
    const struct replica *replica;
    TAILQ_FOREACH (replica, engine_replicas(engine), all) {
        ready += replica->is_serving;
        restarts += (uint64_t)replica->restarts;
    }
    write_gauge(to, "trireme_replicas_ready", ready, "Replicas that can serve.");
    write_gauge(to, "trireme_max_running_requests", counts->schedulers.most_running,
                "Sequences that those replicas can run at once.");
    if (counts->schedulers.state_slots > 0)
        write_states(to, &counts->schedulers);
    write_counter(to, "trireme_replica_losses_total", counts->losses, "Times that a ready replica was lost.");
    write_counter(to, "trireme_restarts_total", restarts,
                  "Times that a replica's shards were started again.");
    write_counter(to, "trireme_replayed_requests_total", counts->replayed,
                  "Sequences that were on a replica when it was lost.");
    write_counter(to, "trireme_image_tiles_encoded_total", counts->schedulers.tiles_encoded,
                  "Tiles of images that have passed the vision tower.");
    write_shard_seconds(to, engine, "trireme_shard_compute_seconds_total",
                        offsetof(struct link_times, compute),
                        "A shard's time in steps, less that in collectives.");
    write_shard_seconds(to, engine, "trireme_shard_collective_seconds_total",
                        offsetof(struct link_times, collectives),
                        "A shard's time in collectives, with the wait for slower shards.");
    write_shard_seconds(to, engine, "trireme_shard_waiting_seconds_total",
                        offsetof(struct link_times, waiting), "A shard's time between steps.");
    exposition_declare(to, "trireme_build_info", "gauge", "The version, in a label.");
    exposition_add_label(to, "version", TRIREME_VERSION);
    exposition_write(to, 1);
}

void metrics_send(const struct telemetry *telemetry, int32_t max_context, struct http_exchange *exchange)
{
    const struct telemetry_config *config = &telemetry->config;
    struct engine_counts counts = engine_counts(config->engine);
    struct buffer body = {0};
    struct exposition to = {.out = &body};
    write_gauge(&to, "process_start_time_seconds", telemetry->started_at,
                "When the coordinator started, and its counters with it, in Unix time.");
    write_routes(&to, &telemetry->statistics);
    if (config->max_loras > 0)
        write_adapters(&to, config);

    exposition_add_label(&to, "model_name", config->model_name);
    exposition_keep_labels(&to);
    write_cluster(&to, config->engine, &counts);

    exposition_add_label(&to, "engine", "0");
    exposition_keep_labels(&to);
    write_scheduler(&to, &counts, config->prefix_caching);
    write_proposals(&to, &counts.schedulers.proposals, config->draft_depth);
    write_requests(&to, telemetry, max_context);

    http_add_header(exchange, "Content-Type", EXPOSITION_CONTENT_TYPE);
    http_reply(exchange, HTTP_OK, &body);
    buffer_free(&body);
    buffer_free(&to.labels);
}
