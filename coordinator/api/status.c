/* The routes that describe the server. */
#include <inttypes.h>

#include "coordinator/api/ability.h"
#include "coordinator/engine/adapter_loads.h"
#include "coordinator/telemetry/metrics.h"

void status_health(void *api, struct http_exchange *exchange)
{
    if (!api_require_ready(api, exchange))
        return;
    const struct engine *engine = ((const struct api *)api)->engine;
    if (!api_can_serve(api)) {
        api_reply_error(exchange, HTTP_SERVUNAVAIL,
                        engine_state(engine) == ENGINE_WITHOUT_WEIGHTS
                            ? control_status(engine).refusal
                            : "no replica is ready; requests wait until one is");
        return;
    }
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

struct model_card {
    const char *id;
    const char *root;
    const char *parent; /* of an adapter */
    int64_t created;
    int32_t max_context;
    const struct adapter *adapter; /* may be NULL */
};

static void write_weights(struct buffer *out, uint64_t hash)
{
    buffer_printf(out, ",\"weights\":\"%016" PRIx64 "\"", hash);
}

/* With `wanted`, only the card of that id is written, and not as an item of a list. */
static void write_card(struct buffer *out, const char *wanted, struct model_card card)
{
    if (wanted && (out->length > 0 || strcmp(wanted, card.id) != 0))
        return;
    buffer_append_string(wanted ? out : api_next_item(out), "{\"id\":");
    json_write_string(out, card.id);
    buffer_printf(out, ",\"object\":\"model\",\"created\":%" PRId64 ",\"owned_by\":\"trireme\",\"root\":",
                  card.created);
    json_write_string(out, card.root);
    buffer_append_string(out, ",\"parent\":");
    if (card.parent)
        json_write_string(out, card.parent);
    else
        buffer_append_string(out, "null");
    if (card.adapter)
        write_weights(out, card.adapter->fingerprint);
    buffer_printf(out, ",\"max_model_len\":%d}", card.max_context);
}

static void write_cards(struct buffer *out, const char *wanted, const struct served_model *model)
{
    const char *base = model->base_name;
    adapter_list adapters = {0};
    if (model->adapters)
        adapter_registry_list(model->adapters, &adapters);
    /* If MODEL is an adapter, it is the first in the registry. */
    int32_t context =
        model->max_context - adapter_virtual_tokens(base && adapters.count ? adapters.items[0] : NULL);
    for (int32_t i = 0; i < model->name_count; i++)
        write_card(out, wanted,
                   (struct model_card){model->names[i], model->root, base, model->created, context, NULL});
    if (base && adapter_registry_serves_base(model->adapters))
        write_card(out, wanted,
                   (struct model_card){base, base, NULL, model->created, model->max_context, NULL});
    for (size_t i = base ? 1 : 0; i < adapters.count; i++) {
        const struct adapter *adapter = adapters.items[i];
        write_card(out, wanted,
                   (struct model_card){adapter->name, adapter->source, base ? base : model->names[0],
                                       adapter->created, model->max_context - adapter->virtual_tokens,
                                       adapter});
    }
    adapter_list_free(&adapters);
}

void status_models(void *api, struct http_exchange *exchange)
{
    if (!api_require_ready(api, exchange))
        return;
    struct buffer body = {0};
    buffer_append_string(&body, "{\"object\":\"list\",\"data\":[");
    write_cards(&body, NULL, &((struct api *)api)->model);
    buffer_append_string(&body, "]}");
    api_reply(exchange, &body);
}

void status_model(void *api, struct http_exchange *exchange)
{
    if (!api_require_ready(api, exchange))
        return;
    struct buffer body = {0};
    write_cards(&body, http_path_argument(exchange), &((struct api *)api)->model);
    if (body.length > 0) {
        api_reply(exchange, &body);
        return;
    }
    struct error error;
    error_format(&error, "the model `%.200s` does not exist; /v1/models lists those that do",
                 http_path_argument(exchange));
    api_reply_error(exchange, HTTP_NOTFOUND, error.message);
}

void status_metrics(void *api, struct http_exchange *exchange)
{
    const struct api *self = api;
    metrics_send(self->telemetry, self->model.max_context, exchange);
}

static void write_shard(struct buffer *out, const struct group_member *member)
{
    const struct link_shard *shard = &member->report;
    const struct link_times *times = &member->status.times;
    buffer_printf(api_next_item(out), "{\"rank\":%d,\"host\":", member->identity.rank);
    json_write_string(out, member->identity.host);
    buffer_printf(out, ",\"pid\":%d,\"phase\":", member->identity.pid);
    json_write_string(out, member->ready ? "serving" : member->status.phase_name);
    buffer_append_string(out, ",\"device\":");
    json_write_string(out, shard->device);
    buffer_append_string(out, ",\"description\":");
    json_write_string(out, shard->description);
    buffer_printf(out,
                  ",\"threads\":%d,\"first_layer\":%d,\"layers\":%d,\"query_heads\":%d,\"kv_heads\":%d,"
                  "\"weight_bytes\":%" PRIu64 ",\"kv_bytes\":%" PRIu64 ",\"state_bytes\":%" PRIu64,
                  shard->threads, shard->layers.first, shard->layers.count, shard->query_heads,
                  shard->kv_heads, shard->weight_bytes, shard->kv_bytes, shard->state_bytes);
    buffer_printf(out, ",\"seconds\":{\"compute\":%.6f,\"collectives\":%.6f,\"waiting\":%.6f}}",
                  times->compute, times->collectives, times->waiting);
}

static void write_counts(struct buffer *out, struct scheduler_counts counts)
{
    buffer_printf(out,
                  ",\"scheduler\":{\"running\":%d,\"waiting\":%d,\"max_running\":%d,"
                  "\"kv_pages\":%d,\"kv_pages_used\":%d,\"state_slots\":%d,\"state_snapshots\":%d,"
                  "\"preemptions\":%" PRIu64 ",\"steps\":%" PRIu64 ",\"image_tiles_encoded\":%" PRIu64 "}",
                  counts.running, counts.waiting, counts.most_running, counts.pages, counts.pages_used,
                  counts.state_slots, counts.state_snapshots, counts.preemptions, counts.steps,
                  counts.tiles_encoded);
}

static void write_adapters(struct buffer *out, const struct adapter_loads *loads)
{
    buffer_printf(out, ",\"adapters\":{\"slots\":%d,\"loads\":%" PRIu64 ",\"resident\":[", loads->slot_count,
                  loads->begun);
    for (int32_t i = 0; i < loads->slot_count; i++)
        if (loads->slots[i].adapter && loads->slots[i].unanswered == 0)
            json_write_string(api_next_item(out), loads->slots[i].adapter->name);
    buffer_append_string(out, "]}");
}

static void write_replacements(struct buffer *out, const struct replacements *replaced)
{
    buffer_append_string(out, ",\"replaced_variants\":[");
    for (const struct replacement *each = replaced->items; each < replaced->items + replaced->count; each++) {
        buffer_append_string(api_next_item(out), "{\"variant\":");
        json_write_string(out, each->variant);
        buffer_append_string(out, ",\"replaced_by\":");
        json_write_string(out, each->replaced_by);
        buffer_append_string(out, ",\"reason\":");
        json_write_string(out, each->reason);
        buffer_append_byte(out, '}');
    }
    buffer_append_byte(out, ']');
}

static const char *replica_state_name(const struct replica *replica)
{
    const struct shard_group *group = replica->group;
    if (replica->is_serving)
        return "ready";
    if (group && group->state == GROUP_IDLE)
        return "idle";
    if (group && group->was_ready)
        return "loading";
    return replica->was_ready ? "restarting" : "loading";
}

static void write_replica(struct buffer *out, const struct replica *replica, bool stopped)
{
    const struct shard_group *group = replica->group;
    buffer_printf(api_next_item(out),
                  "{\"id\":%d,\"state\":\"%s\",\"restarts\":%d,\"last_failure\":", replica->number,
                  stopped ? "stopped" : replica_state_name(replica), replica->restarts);
    if (replica->last_failure.message[0])
        json_write_string(out, replica->last_failure.message);
    else
        buffer_append_string(out, "null");
    if (replica->scheduler) {
        buffer_printf(
            out,
            ",\"tensor_parallel_size\":%d,\"pipeline_parallel_size\":%d,\"decode_context_parallel_size\":%d",
            group->layout.tensor_shards, group->layout.stages, group->layout.team_shards);
        write_counts(out, scheduler_counts(replica->scheduler));
        write_replacements(out, &group->members->report.replaced);
        if (replica->adapters->slot_count > 0)
            write_adapters(out, replica->adapters);
    }
    buffer_append_string(out, ",\"shards\":[");
    for (int32_t rank = 0; group && rank < group->count; rank++)
        if (group->members[rank].link)
            write_shard(out, &group->members[rank]);
    buffer_append_string(out, "]}");
}

/* All serving replicas have the same weights. If MODEL is an adapter (the first in the registry), its weights
 * count too. */
static void write_model_weights(struct buffer *out, const struct served_model *model,
                                const struct engine *engine)
{
    const struct replica *replica = TAILQ_FIRST(engine_replicas(engine));
    while (replica && !replica->is_serving)
        replica = TAILQ_NEXT(replica, all);
    if (!replica) {
        buffer_append_string(out, ",\"weights\":null");
        return;
    }
    adapter_list adapters = {0};
    if (model->base_name)
        adapter_registry_list(model->adapters, &adapters);
    write_weights(out, replica->group->members->report.weights_hash +
                           (adapters.count ? adapters.items[0]->fingerprint : 0));
    adapter_list_free(&adapters);
}

/* What a client needs to choose a route. */
static void write_model(struct buffer *out, const struct served_model *model, const struct engine *engine)
{
    buffer_append_string(out, ",\"model\":{\"name\":");
    json_write_string(out, model->names[0]);
    write_model_weights(out, model, engine);
    buffer_printf(out, ",\"task\":\"%s\"", ability_pipeline_tag(model));
    buffer_printf(out, ",\"max_model_len\":%d,\"tokenizer\":%s,\"chat_template\":%s}", model->max_context,
                  model->tokenizer ? "true" : "false", model->chat_template ? "true" : "false");
}

static const char *name_state(const struct engine *engine)
{
    static const char *const states[] = {[ENGINE_STARTING] = "starting",
                                         [ENGINE_RECOVERING] = "recovering",
                                         [ENGINE_DRAINING] = "draining",
                                         [ENGINE_WITHOUT_WEIGHTS] = "without_weights",
                                         [ENGINE_STOPPED] = "stopped"};
    if (engine_state(engine) != ENGINE_SERVING)
        return states[engine_state(engine)];
    struct control_status status = control_status(engine);
    return status.is_updating   ? "updating"
           : status.is_sleeping ? "sleeping"
           : status.is_paused   ? "paused"
                                : "serving";
}

void status_cluster(void *api, struct http_exchange *exchange)
{
    const struct engine *engine = ((const struct api *)api)->engine;
    struct engine_counts counts = engine_counts(engine);
    struct buffer body = {0};
    buffer_printf(&body, "{\"state\":\"%s\",\"replicas\":[", name_state(engine));
    const struct replica *replica;
    TAILQ_FOREACH (replica, engine_replicas(engine), all)
        write_replica(&body, replica, engine_state(engine) == ENGINE_STOPPED);
    buffer_append_byte(&body, ']');
    write_model(&body, &((const struct api *)api)->model, engine);
    buffer_printf(&body, ",\"server\":%s", ((const struct api *)api)->telemetry->config.options.description);
    write_counts(&body, counts.schedulers);
    buffer_printf(&body, ",\"replayed_sequences\":%" PRIu64 "}", counts.replayed);
    api_reply(exchange, &body);
}
