/* Every flag of the `trireme` command. */
#pragma once

#include "benchmarks/load/bench.h"
#include "coordinator/coordinator.h"
#include "launcher/nodes/node_options.h"
#include "launcher/option_parser.h"
#include "planner/planner.h"

enum command {
    COMMAND_SERVE = 1,
    COMMAND_PULL = 2,
    COMMAND_SHARD = 4,
    COMMAND_COORDINATOR = 16, /* takes the flags of serve */
    COMMAND_DOCTOR = 32,
    COMMAND_BENCH = 8,    /* has a table of its own */
    COMMAND_PLAN = 1024,  /* has a table of its own */
    COMMAND_BATCH = 2048, /* has a table of its own */
};

struct options {
    struct coordinator_options coordinator;
    int32_t replicas;
    const char *hostfile;
    struct node_options nodes;
    const char *link_listen;
    double connect_timeout;
    const char *config;
    int32_t log_format; /* an enum log_format */
    const char *download_folder;
    struct option_notes ignored;
    const char *link_address;
    const char *report_file; /* of doctor */
    struct bench_options bench;
    struct batch_options {
        const char *input;
        const char *output;
        bool overwrite;
    } batch;
    struct plan_options {
        struct hardware_options hardware;
        const char *device_memory;
        struct layout_wishes wishes;
        int32_t sequence_length;
        bool json;
    } plan;
};

struct option_table options_for(enum command command);
