/* The admin routes that tell a trainer how the server is set up, in the terms of vLLM's own config. */
#include <stdio.h>

#include "coordinator/api/admin.h"

/* Of the replicas that have been ready, whether or not they are now. */
struct world {
    const struct shard_group *first; /* NULL while none has its shards */
    int32_t replicas;
    int32_t shards;
};

static struct world world_of(const struct engine *engine)
{
    struct world world = {0};
    const struct replica *replica;
    TAILQ_FOREACH (replica, engine_replicas(engine), all) {
        world.replicas += replica->was_ready;
        world.shards += (int32_t)replica->past_times.count;
        if (!world.first && replica->group && replica->group->was_ready)
            world.first = replica->group;
    }
    return world;
}

static bool require_world(const struct api *api, struct http_exchange *exchange, struct world *world)
{
    if (!api_require_ready(api, exchange))
        return false;
    *world = world_of(api->engine);
    if (!world->first)
        api_reply_error(exchange, HTTP_SERVUNAVAIL, "no replica is ready; try again when one is");
    return world->first;
}

void admin_world_size(void *api, struct http_exchange *exchange)
{
    struct world world;
    bool includes_replicas = true;
    if (admin_read_switch(exchange, "include_dp", &includes_replicas) && require_world(api, exchange, &world))
        admin_reply(exchange, "{\"world_size\":%d}", includes_replicas ? world.shards : world.first->count);
}

static void describe_model(cJSON *out, const struct api *api, const struct shard_group *group)
{
    static const char *const modes[] = {"raw_logprobs", "processed_logprobs", "raw_logits",
                                        "processed_logits"};
    const struct served_model *model = &api->model;
    const struct link_weights *weights = control_status(api->engine).weights;
    char dtype[32];
    snprintf(dtype, sizeof dtype, "torch.%s", dtype_name((enum dtype)group->members->report.dtype));
    cJSON_AddStringToObject(out, "model",
                            weights->number == 0   ? model->root
                            : *weights->repository ? weights->repository
                                                   : weights->folder);
    cJSON_AddStringToObject(out, "served_model_name", model->names[0]);
    cJSON_AddStringToObject(out, "dtype", dtype);
    cJSON_AddNumberToObject(out, "max_model_len", model->max_context);
    cJSON_AddStringToObject(out, "logprobs_mode", modes[model->options.logprob_mode]);
    cJSON_AddNumberToObject(out, "max_logprobs", api_most_logprobs(&model->options.limits));
    cJSON_AddBoolToObject(out, "enable_sleep_mode", true);
    cJSON_AddBoolToObject(out, "return_sampling_mask", false);
}

static cJSON *describe_config(const struct api *api, struct world world)
{
    const struct engine_options *options = &api->model.setup->options;
    cJSON *config = cJSON_CreateObject();
    describe_model(cJSON_AddObjectToObject(config, "model_config"), api, world.first);

    cJSON *parallel = cJSON_AddObjectToObject(config, "parallel_config");
    cJSON_AddNumberToObject(parallel, "tensor_parallel_size", world.first->layout.tensor_shards);
    cJSON_AddNumberToObject(parallel, "pipeline_parallel_size", world.first->layout.stages);
    cJSON_AddNumberToObject(parallel, "data_parallel_size", world.replicas);
    cJSON_AddNumberToObject(parallel, "world_size", world.first->count);

    cJSON *scheduler = cJSON_AddObjectToObject(config, "scheduler_config");
    cJSON_AddNumberToObject(scheduler, "max_num_seqs", options->max_sequences);
    cJSON_AddNumberToObject(scheduler, "max_num_batched_tokens", world.first->limits.max_rows);

    cJSON *lora =
        (options->max_loras > 0 ? cJSON_AddObjectToObject : cJSON_AddNullToObject)(config, "lora_config");
    if (options->max_loras > 0) {
        cJSON_AddNumberToObject(lora, "max_lora_rank", options->max_lora_rank);
        cJSON_AddNumberToObject(lora, "max_loras", options->max_loras);
    }
    cJSON_AddNullToObject(config, "weight_transfer_config");
    return config;
}

/* No variable of the environment is shown, since any might be a secret. */
void admin_server_info(void *api, struct http_exchange *exchange)
{
    static const char *const formats[] = {"text", "json", NULL};
    const struct api *self = api;
    struct world world;
    int is_json = 0;
    if (!admin_read_word(exchange, "config_format", formats, &is_json) ||
        !require_world(self, exchange, &world))
        return;
    cJSON *config = describe_config(self, world);
    struct buffer text = {0};
    json_write_value(&text, config);
    cJSON_Delete(config);
    struct buffer body = {0};
    buffer_append_string(&body, "{\"vllm_config\":");
    (is_json ? buffer_append_string : json_write_string)(&body, text.data);
    buffer_free(&text);
    buffer_printf(&body, ",\"vllm_env\":{},\"system_env\":%s}", self->telemetry->config.options.description);
    api_reply(exchange, &body);
}
