/* The flags that bound requests and shape replies. */
#pragma once

#include "base/json.h"
#include "base/types/sampling.h"

enum {
    API_HIGHEST_CHOICES = 1 << 16 /* the highest value of --max-choices */
};

struct api_limits {
    struct json_limits json;
    int32_t choices;
    int32_t inputs;
    int32_t stop_strings;
    int32_t stop_bytes;
    int32_t schema_bytes;
    int32_t logprobs; /* as given; see `api_most_logprobs` */
    int32_t queue_length;
    int32_t image_pixels;
    int64_t tile_bytes; /* of all requests together */
    const char *images; /* NULL, or the JSON of --limit-mm-per-prompt */
};

struct api_options {
    struct api_limits limits;
    const char *image_settings; /* NULL, or the JSON of --mm-processor-kwargs */
    bool text_only;             /* --language-model-only */
    const char *response_role;
    bool tokens_as_ids;   /* the default of a request's return_tokens_as_token_ids */
    int32_t logprob_mode; /* as in `struct sampling` */
    bool admin_routes;
    bool force_usage;
    bool public_metrics; /* /metrics needs no key */
    double keep_alive_seconds;
    int64_t stored_response_bytes;
    bool runtime_adapters; /* clients may name adapters by path or hub id */
};

static inline int32_t api_most_logprobs(const struct api_limits *limits)
{
    return limits->logprobs < 0 ? SAMPLING_MAX_LOGPROBS : MIN(limits->logprobs, SAMPLING_MAX_LOGPROBS);
}
