#include "coordinator/api/routes.h"

#include "coordinator/api/admin.h"
#include "coordinator/api/call.h"
#include "coordinator/api/report.h"
#include "coordinator/telemetry/page.h"

#define GET EVHTTP_REQ_GET
#define POST EVHTTP_REQ_POST
#define DELETE EVHTTP_REQ_DELETE

static const struct http_route routes[] = {
    {POST, "/v1/chat/completions", call_handle, &openai_chat_route},
    {POST, "/v1/completions", call_handle, &openai_completion_route},
    {POST, "/v1/responses", call_handle, &responses_route},
    {GET, "/v1/responses/*", responses_get, NULL},
    {DELETE, "/v1/responses/*", responses_delete, NULL},
    {POST, "/v1/messages", call_handle, &anthropic_route},
    {POST, "/v1/messages/count_tokens", anthropic_count_tokens, &anthropic_count_route},
    {GET, "/v1/models", status_models, NULL},
    {GET, "/v1/models/*", status_model, NULL},
    {POST, "/v1/load_lora_adapter", adapter_routes_load, NULL},
    {POST, "/v1/unload_lora_adapter", adapter_routes_unload, NULL},
    {POST, "/inference/v1/generate", call_handle, &token_generate_route},
    {POST, "/tokenize", tokens_tokenize, NULL},
    {POST, "/detokenize", tokens_detokenize, NULL},
    {GET, "/tokenizer_info", tokens_describe_tokenizer, NULL},
    {GET, "/health", status_health, NULL},
    {GET, "/cluster", status_cluster, NULL},
    {GET, "/metrics", status_metrics, NULL},
    {GET, "/ui", page_send, NULL},
    {GET, "/ui/", page_send, NULL},
    {GET, "/version", status_version, NULL},

    {POST, "/v1/embeddings", call_handle, &embeddings_route},
    {POST, "/pooling", call_handle, &pooling_route},
    {POST, "/classify", call_handle, &classify_route},
    {POST, "/score", call_handle, &score_route},
    {POST, "/v1/score", call_handle, &score_route},
    {POST, "/rerank", call_handle, &rerank_route},
    {POST, "/v1/rerank", call_handle, &rerank_route},
    {POST, "/v2/rerank", call_handle, &rerank_route},

    {POST, "/infer/", call_handle, &swift_infer_route},
    {POST, "/infer", call_handle, &swift_infer_route},
    {GET, "/ping", status_health, NULL},
    {POST, "/ping", status_health, NULL},

    {GET, "/", status_health, NULL},
    {POST, "/", call_handle, &huggingface_root_route},
    {POST, "/predict", call_handle, &huggingface_root_route},
    {POST, "/generate", call_handle, &huggingface_generate_route},
    {POST, "/generate_stream", call_handle, &huggingface_stream_route},
    {GET, "/info", huggingface_info, &huggingface_info_route},

    {GET, "/v2", kserve_server_metadata, &kserve_status_route},
    {GET, "/v2/health/live", kserve_server_live, &kserve_status_route},
    {GET, "/v2/health/ready", kserve_server_ready, &kserve_status_route},
    {POST, "/v2/models/*/infer", call_handle, &kserve_infer_route},
    {POST, "/v2/models/*/generate", call_handle, &kserve_generate_route},
    {POST, "/v2/models/*/generate_stream", call_handle, &kserve_stream_route},
    {GET, "/v2/models/*/ready", kserve_model_ready, &kserve_status_route},
    {GET, "/v2/models/*", kserve_model_metadata, &kserve_status_route},

    /* From here to the end, they exist only with --enable-admin-routes. */
    {POST, "/pause", admin_pause, NULL},
    {POST, "/resume", admin_resume, NULL},
    {GET, "/is_paused", admin_is_paused, NULL},
    {POST, "/sleep", admin_sleep, NULL},
    {POST, "/wake_up", admin_wake_up, NULL},
    {GET, "/is_sleeping", admin_is_sleeping, NULL},
    {POST, "/reset_prefix_cache", admin_reset_prefix_cache, NULL},
    {POST, "/abort_requests", admin_abort_requests, NULL},
    {GET, "/server_info", admin_server_info, NULL},
    {GET, "/get_world_size", admin_world_size, NULL},
    {POST, "/update_weights_from_disk", admin_update_weights, &admin_update_route},
    {POST, "/update_weight_version", admin_update_version, NULL},
    {GET, "/weight_info", admin_weight_info, NULL},
    {POST, "/init_weight_transfer_engine", admin_refuse_transfer, NULL},
    {POST, "/start_weight_update", admin_refuse_transfer, NULL},
    {POST, "/update_weights", admin_refuse_transfer, NULL},
    {POST, "/finish_weight_update", admin_refuse_transfer, NULL},
    {POST, "/init_weights_update_group", admin_refuse_transfer, NULL},
    {POST, "/update_weights_from_distributed", admin_refuse_transfer, NULL},
    {POST, "/init_communicator/", admin_refuse_transfer, NULL},
};

static bool is_open(const struct http_route *route)
{
    return route->handle == status_health || route->handle == kserve_server_live ||
           route->handle == kserve_server_ready || route->handle == page_send;
}

struct http_site api_site(struct api *api, const struct api_options *options)
{
    size_t usual = 0;
    while (routes[usual].handle != admin_pause)
        usual++;
    size_t admin = options->admin_routes ? COUNT_OF(routes) - usual : 0;
    return (struct http_site){.routes = routes,
                              .route_count = usual + admin,
                              .admin_route_count = admin,
                              .is_open = is_open,
                              .keyless = options->public_metrics ? status_metrics : NULL,
                              .refuse = api_reply_error,
                              .context = api,
                              .observer = {report_end, api}};
}
