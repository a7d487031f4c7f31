/* The HTTP server's flags for access and limits. Strings are NULL where they were not given. */
#pragma once

#include <stdint.h>

#include "base/name_list.h"

struct http_limits {
    int32_t header_bytes;
    int32_t body_bytes;
    int32_t unsent_bytes;   /* of one stream */
    int64_t buffered_bytes; /* of all requests together (see budget.h); 0 for the default */
    int32_t connections;    /* with a request under way; 0 for as many as descriptors allow */
    double receive_timeout;
    double send_timeout;
    double idle_timeout;
};

struct http_options {
    struct name_list keys;
    const char *admin_key;
    struct name_list origins;
    struct name_list hosts;
    const char *root_path;
    const char *certificate_file;
    const char *private_key_file;
    struct http_limits limits;
};
