/* Every flag of the `trireme` command. */
#pragma once

#include "benchmarks/load/bench.h"
#include "coordinator/coordinator.h"
#include "launcher/option_parser.h"

enum command {
    COMMAND_SERVE = 1,
    COMMAND_PULL = 2,
    COMMAND_SHARD = 4,
    COMMAND_BENCH = 8, /* has a table of its own */
};

struct options {
    struct coordinator_options coordinator;
    int32_t shards; /* 0 for auto */
    bool trust_remote_code;
    const char *link_address;
    struct bench_options bench;
};

struct option_table options_for(enum command command);
