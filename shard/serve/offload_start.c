#include "shard/serve/offload_start.h"

#include <gnu/libc-version.h>
#include <openssl/sha.h>
#include <stdlib.h>

#include "base/log.h"
#include "kernels/cpu/cpu.h"

/* With only a folder, items pass through host memory, and a hit is no longer than that holds. */
#define MOST_PASSING_BYTES (2 * GIB)

#define APPEND(text, value) buffer_append(text, &(value), sizeof(value))

static struct offload_key hash_and_free(struct buffer *text)
{
    struct offload_key key;
    SHA256((const uint8_t *)text->data, text->length, key.bytes);
    buffer_free(text);
    return key;
}

/* All that changes a bit of this shard's results, besides a request and the other shards. */
static struct offload_key own_identity(const struct started *started, const struct link_setup *setup,
                                       const struct collectives *stage)
{
    const struct engine_options *options = &setup->options;
    const struct link_shard *report = &started->report;
    const struct backend *backend = started->backend;
    const int64_t numbers[] = {(int64_t)report->weights_hash,
                               options->compute.dtype,
                               backend->activation_dtype,
                               backend->kv_dtype,
                               options->compute.deterministic,
                               options->quantization,
                               options->max_loras > 0,
                               options->mpi_collectives,
                               stage->on_one_host,
                               cpu_features(),
                               (int64_t)started->drafter.cache.feature_page_bytes,
                               (int64_t)setup->drafter.config_hash};
    struct buffer text = {0};
    APPEND(&text, numbers);
    APPEND(&text, started->config);
    APPEND(&text, options->layout);
    APPEND(&text, started->cache.groups);
    buffer_printf(&text, "%s\n%s\n%s\n", link_build_id, gnu_get_libc_version(), report->description);
    for (int32_t i = 0; i < report->replaced.count; i++)
        buffer_printf(&text, "%s\n", report->replaced.items[i].variant);
    return hash_and_free(&text);
}

/* Each shard's sums go into every other's KV. */
static struct offload_key identity_of(const struct started *started, const struct link_setup *setup,
                                      struct collectives *stage)
{
    struct collectives *job = collectives_job(stage);
    struct offload_key own = own_identity(started, setup, stage);
    struct buffer text = {0};
    job->all_gather(job, &own, buffer_extend(&text, (size_t)job->count * sizeof own), sizeof own);
    APPEND(&text, job->rank);
    return hash_and_free(&text);
}

bool offload_start_up(struct started *started, const struct link_setup *setup, struct collectives *stage,
                      struct error *error)
{
    const struct offload_options *options = &setup->offload;
    if (!offload_is_on(options) || started->config.encoder)
        return true;
    struct offload_config config = {options,
                                    (uint64_t)(options->host_gib * GIB / collectives_job(stage)->count),
                                    identity_of(started, setup, stage), &started->drafter.cache};
    const struct link_shard *report = &started->report;
    uint64_t pools = report->kv_bytes + report->state_bytes;
    uint64_t left = started->backend->host_memory ? started->backend->ops->memory_available(started->backend)
                    : stage->host_memory          ? stage->host_memory
                                                  : UINT64_MAX;
    if (config.host_bytes > left)
        return FAIL(error, "--kv-offloading-size gives a shard %s, and its host has %s left for it; lower it",
                    size_text(config.host_bytes).text, size_text(left).text);
    if (options->host_gib == 0)
        config.host_bytes = MIN(MIN(MAX(4 * pools, 16 * MIB), MOST_PASSING_BYTES), left / 2);
    started->offload = offload_create(started->backend, &started->cache, &config, error);
    return started->offload;
}

void offload_start_over(struct started *started, const struct link_setup *setup, struct collectives *stage)
{
    if (started->offload)
        offload_renew(started->offload, identity_of(started, setup, stage));
}
