/* An answer as a table for people, and as JSON. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/log.h"
#include "planner/planner.h"

static int32_t device_count(const struct estimate *estimate)
{
    return layout_shards(&estimate->layout) * estimate->replicas;
}

/* Writes the layout as flags of `serve`. */
static void write_flags(struct buffer *out, const struct estimate *estimate)
{
    const struct layout *layout = &estimate->layout;
    buffer_printf(out, "-tp %d", layout->tensor_shards);
    if (layout->stages > 1)
        buffer_printf(out, " -pp %d", layout->stages);
    if (layout->team_shards > 1 || estimate->declines_teams)
        buffer_printf(out, " -dcp %d", layout->team_shards);
    if (estimate->replicas > 1)
        buffer_printf(out, " -dp %d", estimate->replicas);
    for (int32_t i = 0; i < layout->shares.count; i++)
        buffer_printf(out, "%s%g", i ? "," : " --tensor-split ", (double)layout->shares.items[i]);
}

static bool are_alike(const struct device_figures *first, const struct device_figures *second)
{
    return first->kind == second->kind && first->memory.free_bytes / MIB == second->memory.free_bytes / MIB;
}

static void write_hardware(struct buffer *out, const struct hardware *hardware)
{
    for (int32_t first = 0, end = 0; first < hardware->count; first = end) {
        const struct device_figures *device = &hardware->devices[first];
        while (end < hardware->count && are_alike(device, &hardware->devices[end]))
            end++;
        buffer_printf(out, "%d x %s: %s, %.0f GB/s, %.3g TFLOP/s\n", end - first, device->kind,
                      size_text(device->memory.free_bytes).text, device->bytes_per_second * 1e-9,
                      device->operations_per_second * 1e-12);
    }
    if (hardware->per_host > 1)
        buffer_printf(out, "Within a host of %d: %g GB/s\n", hardware->per_host,
                      hardware->link.bytes_per_second * 1e-9);
    if (hardware->count > hardware->per_host)
        buffer_printf(out, "Between hosts: %g GB/s\n", hardware->network.bytes_per_second * 1e-9);
    if (hardware->guessed)
        buffer_append_string(out,
                             "These speeds are guesses; --memory-bandwidth and --teraflops replace them.\n");
}

static void write_row(struct buffer *out, const struct estimate *estimate)
{
    uint64_t weights = 0;
    double sent = 0;
    for (int32_t i = 0; i < device_count(estimate); i++) {
        weights = MAX(weights, estimate->shards[i].footprint.weight_bytes);
        sent = MAX(sent, estimate->shards[i].sent_bytes);
    }
    buffer_printf(out, "%11s %11" PRId64 " %11s", size_text(weights).text, estimate->kv_tokens,
                  size_text((uint64_t)sent).text);
    const struct speed *speed = &estimate->speed;
    if (estimate->fits)
        buffer_printf(out, " %9.1f %9d %9.0f %9.0f  ", speed->token_seconds * 1e3, estimate->sequences,
                      speed->decode_rate, speed->prefill_rate);
    else
        buffer_printf(out, " %39s  ", "does not fit");
    write_flags(out, estimate);
    buffer_append_byte(out, '\n');
}

static bool hold_as_much(const struct shard_estimate *first, const struct shard_estimate *second)
{
    return first->footprint.partition.layers.first == second->footprint.partition.layers.first &&
           first->footprint.weight_bytes == second->footprint.weight_bytes &&
           first->memory_bytes == second->memory_bytes;
}

static void write_shard_table(struct buffer *out, const struct model_config *model,
                              const struct estimate *estimate)
{
    buffer_printf(out, "%7s %6s %6s %11s %11s %11s", "Shards", "Layers", "Heads", "Weights", "Scratch",
                  "KV cache");
    if (estimate->state_slots > 0)
        buffer_printf(out, " %11s", "States");
    buffer_printf(out, " %11s\n", "In all");
    int32_t count = layout_shards(&estimate->layout);
    for (int32_t first = 0, end = 0; first < count; first = end) {
        const struct shard_estimate *shard = &estimate->shards[first];
        const struct footprint *footprint = &shard->footprint;
        while (end < count && hold_as_much(shard, &estimate->shards[end]))
            end++;
        char ranks[24];
        snprintf(ranks, sizeof ranks, "%d-%d", first, end - 1);
        if (end - first == 1)
            *strchr(ranks, '-') = '\0';
        buffer_printf(out, "%7s %6d %6d %11s %11s %11s", ranks, footprint->partition.layers.count,
                      partition_first_heads(model, &footprint->partition).queries.count,
                      size_text(footprint->weight_bytes).text, size_text(footprint->scratch_bytes).text,
                      size_text(shard->kv_bytes).text);
        if (estimate->state_slots > 0)
            buffer_printf(out, " %11s", size_text(shard->state_bytes).text);
        buffer_printf(out, " %11s\n", size_text(shard->memory_bytes).text);
    }
}

void planner_write_table(struct buffer *out, const struct question *question, const struct answer *answer)
{
    static const char *const headings[][8] = {
        {"Weights of", "KV tokens", "Sent per", "ms/token,", "Sequences", "Decode", "Prefill", ""},
        {"a shard", "a replica", "token", "alone", "at once", "tokens/s", "tokens/s", "  Layout"}};
    write_hardware(out, &question->hardware);
    buffer_printf(out, "\nEstimates, for sequences of %d tokens:\n\n", question->sequence_length);
    for (size_t line = 0; line < COUNT_OF(headings); line++) {
        const char *const *words = headings[line];
        buffer_printf(out, "%11s %11s %11s %9s %9s %9s %9s%s\n", words[0], words[1], words[2], words[3],
                      words[4], words[5], words[6], words[7]);
    }
    for (size_t i = 0; i < answer->estimates.count; i++)
        write_row(out, &answer->estimates.items[i]);
    if (!answer->recommended) {
        buffer_append_string(out,
                             "\nNo layout fits. Add devices, or try --quantization or a shorter context.\n");
        return;
    }
    if (answer->quickest != answer->recommended) {
        buffer_append_string(out, "\nQuickest for one stream: ");
        write_flags(out, answer->quickest);
    }
    buffer_append_string(out, "\nRecommended: ");
    write_flags(out, answer->recommended);
    buffer_append_string(out, "\n\n");
    write_shard_table(out, &question->setup.model, answer->recommended);
    int32_t slots = answer->recommended->state_slots;
    if (slots > 0)
        buffer_printf(out, "\nRecurrent states of a replica: %d, for at most %d running sequences\n", slots,
                      link_most_running(question->setup.options.max_sequences, slots));
}

static void write_shard(struct buffer *out, const struct model_config *model, const struct estimate *estimate,
                        int32_t device)
{
    const struct shard_estimate *shard = &estimate->shards[device];
    const struct footprint *footprint = &shard->footprint;
    const struct partition *partition = &footprint->partition;
    struct head_layout heads = partition_first_heads(model, partition);
    int32_t count = layout_shards(&estimate->layout);
    buffer_printf(out, "%s{\"replica\":%d,\"rank\":%d,\"layers\":%d,\"query_heads\":%d,\"kv_heads\":%d",
                  device ? "," : "", device / count, device % count, partition->layers.count,
                  heads.queries.count, heads.kv.count);
    buffer_printf(out,
                  ",\"weight_bytes\":%" PRIu64 ",\"scratch_bytes\":%" PRIu64 ",\"kv_bytes\":%" PRIu64
                  ",\"state_bytes\":%" PRIu64 ",\"memory_bytes\":%" PRIu64 ",\"sent_bytes_per_token\":%.0f}",
                  footprint->weight_bytes, footprint->scratch_bytes, shard->kv_bytes, shard->state_bytes,
                  shard->memory_bytes, shard->sent_bytes);
}

static void write_flags_or_null(struct buffer *out, const char *key, const struct estimate *estimate)
{
    buffer_printf(out, "\"%s\":%s", key, estimate ? "\"" : "null");
    if (!estimate)
        return;
    write_flags(out, estimate);
    buffer_append_byte(out, '"');
}

static void write_estimate(struct buffer *out, const struct model_config *model,
                           const struct estimate *estimate)
{
    write_flags_or_null(out, "flags", estimate);
    buffer_printf(out,
                  ",\"tp\":%d,\"pp\":%d,\"dp\":%d,\"dcp\":%d,\"fits\":%s,\"kv_tokens\":%" PRId64
                  ",\"state_slots\":%d",
                  estimate->layout.tensor_shards, estimate->layout.stages, estimate->replicas,
                  estimate->layout.team_shards, estimate->fits ? "true" : "false", estimate->kv_tokens,
                  estimate->state_slots);
    if (estimate->fits)
        buffer_printf(out,
                      ",\"sequences\":%d,\"seconds_per_token\":%.6g,\"decode_tokens_per_second\":%.6g,"
                      "\"prefill_tokens_per_second\":%.6g",
                      estimate->sequences, estimate->speed.token_seconds, estimate->speed.decode_rate,
                      estimate->speed.prefill_rate);
    buffer_append_string(out, ",\"shards\":[");
    for (int32_t device = 0; device < device_count(estimate); device++)
        write_shard(out, model, estimate, device);
    buffer_append_string(out, "]}");
}

void planner_write_json(struct buffer *out, const struct question *question, const struct answer *answer)
{
    const struct hardware *hardware = &question->hardware;
    buffer_append_string(out, "{\"devices\":[");
    for (int32_t i = 0; i < hardware->count; i++) {
        const struct device_figures *device = &hardware->devices[i];
        buffer_printf(out,
                      "%s{\"kind\":\"%s\",\"host\":%d,\"memory_bytes\":%" PRIu64
                      ",\"bytes_per_second\":%.0f,\"flops\":%.0f}",
                      i ? "," : "", device->kind, i / hardware->per_host, device->memory.free_bytes,
                      device->bytes_per_second, device->operations_per_second);
    }
    buffer_printf(
        out, "],\"link_bytes_per_second\":%.0f,\"network_bytes_per_second\":%.0f,\"sequence_length\":%d,",
        hardware->link.bytes_per_second, hardware->network.bytes_per_second, question->sequence_length);
    write_flags_or_null(out, "recommended", answer->recommended);
    buffer_append_byte(out, ',');
    write_flags_or_null(out, "quickest", answer->quickest);
    buffer_append_string(out, ",\"layouts\":[");
    for (size_t i = 0; i < answer->estimates.count; i++) {
        buffer_append_string(out, i ? ",{" : "{");
        write_estimate(out, &question->setup.model, &answer->estimates.items[i]);
    }
    buffer_append_string(out, "]}\n");
}
