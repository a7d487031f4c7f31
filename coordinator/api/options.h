/* The flags that shape replies. */
#pragma once

#include <stdbool.h>

struct api_options {
    const char *response_role;
    bool tokens_as_ids; /* unless a request says otherwise */
    bool force_usage;
    bool runtime_adapters; /* clients may name paths */
};
