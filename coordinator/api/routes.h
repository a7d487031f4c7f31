/* The handlers and route data that the route table refers to. A handler's `api` is a `struct api`. */
#pragma once

#include "coordinator/api/api.h"

extern const struct api_route openai_chat_route;
extern const struct api_route openai_completion_route;
extern const struct api_route swift_infer_route;
extern const struct api_route token_generate_route;
api_error_writer openai_write_error;

extern const struct api_route responses_route;
void responses_get(void *api, struct http_exchange *exchange);
void responses_delete(void *api, struct http_exchange *exchange);

extern const struct api_route anthropic_route;
extern const struct api_route anthropic_count_route;
void anthropic_count_tokens(void *api, struct http_exchange *exchange);

extern const struct api_route huggingface_root_route;
extern const struct api_route huggingface_generate_route;
extern const struct api_route huggingface_stream_route;
extern const struct api_route huggingface_info_route;
void huggingface_info(void *api, struct http_exchange *exchange);
api_error_writer huggingface_write_error;
/* NULL unless the body is OpenPipe's. */
const struct api_route *openpipe_route_for(const cJSON *body);

void adapter_routes_load(void *api, struct http_exchange *exchange);
void adapter_routes_unload(void *api, struct http_exchange *exchange);

extern const struct api_route kserve_infer_route;
extern const struct api_route kserve_generate_route;
extern const struct api_route kserve_stream_route;
extern const struct api_route kserve_status_route;
void kserve_server_metadata(void *api, struct http_exchange *exchange);
void kserve_server_live(void *api, struct http_exchange *exchange);
void kserve_server_ready(void *api, struct http_exchange *exchange);
void kserve_model_metadata(void *api, struct http_exchange *exchange);
void kserve_model_ready(void *api, struct http_exchange *exchange);

void tokens_tokenize(void *api, struct http_exchange *exchange);
void tokens_detokenize(void *api, struct http_exchange *exchange);
void tokens_describe_tokenizer(void *api, struct http_exchange *exchange);

extern const struct api_route embeddings_route;
extern const struct api_route pooling_route;
extern const struct api_route classify_route;
extern const struct api_route score_route;
extern const struct api_route rerank_route;
extern const struct api_route swift_pooled_chat_route;
extern const struct api_route swift_pooled_infer_route;
extern const struct api_route huggingface_pooled_route;
