/* Every flag of the `trireme` command. */
#pragma once

#include "coordinator/coordinator.h"
#include "launcher/option_parser.h"

enum command {
    COMMAND_SERVE = 1,
    COMMAND_PULL = 2,
    COMMAND_SHARD = 4,
};

struct options {
    struct coordinator_options coordinator;
    int32_t shards; /* 0 for auto */
    bool trust_remote_code;
    const char *link_address;
};

struct option_table options_for(enum command command);
