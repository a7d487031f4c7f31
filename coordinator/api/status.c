/* The routes that describe the server. */
#include <inttypes.h>

#include "coordinator/api/api.h"

void status_health(void *api, struct http_exchange *exchange)
{
    if (!api_require_ready(api, exchange))
        return;
    struct buffer body = {0};
    buffer_append_string(&body, "{\"status\":\"ok\"}");
    api_reply(exchange, &body);
}

void status_version(void *api, struct http_exchange *exchange)
{
    (void)api;
    struct buffer body = {0};
    buffer_append_string(&body, "{\"version\":\"" TRIREME_VERSION "\"}");
    api_reply(exchange, &body);
}

void status_models(void *api, struct http_exchange *exchange)
{
    if (!api_require_ready(api, exchange))
        return;
    const struct served_model *model = &((struct api *)api)->model;
    struct buffer body = {0};
    buffer_append_string(&body, "{\"object\":\"list\",\"data\":[");
    for (int32_t i = 0; i < model->name_count; i++) {
        buffer_printf(&body, "%s{\"id\":", i ? "," : "");
        json_write_string(&body, model->names[i]);
        buffer_printf(&body,
                      ",\"object\":\"model\",\"created\":%" PRId64 ",\"owned_by\":\"trireme\",\"root\":",
                      model->created);
        json_write_string(&body, model->root);
        buffer_printf(&body, ",\"parent\":null,\"max_model_len\":%d}", model->max_context);
    }
    buffer_append_string(&body, "]}");
    api_reply(exchange, &body);
}

static void write_shard(struct buffer *out, int32_t rank, const struct link_shard *shard,
                        const struct link_times *times)
{
    buffer_printf(out, "%s{\"rank\":%d,\"host\":", rank ? "," : "", rank);
    json_write_string(out, shard->host);
    buffer_printf(out, ",\"pid\":%d,\"device\":", shard->pid);
    json_write_string(out, shard->device);
    buffer_append_string(out, ",\"description\":");
    json_write_string(out, shard->description);
    buffer_printf(out,
                  ",\"threads\":%d,\"query_heads\":%d,\"kv_heads\":%d,\"weight_bytes\":%" PRIu64
                  ",\"kv_bytes\":%" PRIu64,
                  shard->threads, shard->query_heads, shard->kv_heads, shard->weight_bytes, shard->kv_bytes);
    buffer_printf(out, ",\"seconds\":{\"compute\":%.6f,\"collectives\":%.6f,\"waiting\":%.6f}}",
                  times->compute, times->collectives, times->waiting);
}

void status_cluster(void *api, struct http_exchange *exchange)
{
    const struct api *self = api;
    const struct replica_report *report = engine_report(self->engine);
    struct scheduler_counts counts = engine_counts(self->engine);
    struct buffer body = {0};
    buffer_printf(&body, "{\"replicas\":[{\"state\":\"%s\",\"restarts\":0,\"shards\":[",
                  report                    ? "ready"
                  : self->model.max_context ? "stopped"
                                            : "loading");
    for (int32_t rank = 0; report && rank < report->shard_count; rank++)
        write_shard(&body, rank, &report->shards[rank], &report->times[rank]);
    buffer_printf(&body,
                  "]}],\"scheduler\":{\"running\":%d,\"waiting\":%d,\"kv_pages\":%d,\"kv_pages_used\":%d,"
                  "\"preemptions\":%" PRIu64 ",\"steps\":%" PRIu64 "}}",
                  counts.running, counts.waiting, counts.pages, counts.pages_used, counts.preemptions,
                  counts.steps);
    api_reply(exchange, &body);
}
