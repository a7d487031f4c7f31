/* The flags that bound requests and shape replies. */
#pragma once

#include "common/json.h"

enum {
    API_HIGHEST_CHOICES = 1 << 16 /* that a flag can allow */
};

struct api_limits {
    struct json_limits json;
    int32_t choices;
    int32_t inputs;
    int32_t stop_strings;
    int32_t stop_bytes;
    int32_t schema_bytes;
    int32_t queue_length;
};

struct api_options {
    struct api_limits limits;
    const char *response_role;
    bool tokens_as_ids; /* unless a request says otherwise */
    bool force_usage;
    bool runtime_adapters; /* clients may name paths */
};
