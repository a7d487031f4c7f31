/* The coordinator process: it finds the model, listens for HTTP, and runs one event loop until a signal or a
 * failure. */
#pragma once

#include <stdbool.h>

#include "base/name_list.h"
#include "comm/link/link.h"
#include "coordinator/adapters.h"
#include "coordinator/api/options.h"
#include "coordinator/cluster/cluster.h"
#include "coordinator/http/options.h"
#include "coordinator/telemetry/options.h"
#include "model/tasks/settings.h"

/* Strings are NULL where they were not given. */
struct coordinator_options {
    const char *model;
    const char *revision;
    const char *tokenizer;
    const char *chat_template;
    const char *template_variables;
    int32_t call_parser; /* with the next, as in struct format_source */
    int32_t reasoning_parser;
    const char *generation_source;
    const char *generation_override;
    const char *speculative_config;
    struct name_list served_names;
    const char *host;
    int32_t port;
    bool prefix_caching;
    const char *offload_folder;
    struct offload_options offload; /* without its folder */
    bool shards_fetch_weights;      /* shards may be on other hosts, so this host need not have the weights */
    double shutdown_timeout;
    struct task_options task;
    struct http_options http;
    struct adapter_options adapters;
    struct api_options api;
    struct telemetry_options telemetry;
    struct cluster_limits limits;
    struct engine_options engine;
};

struct coordinator;

/* Does everything that can fail before shards are started. `options` must outlive the coordinator. */
struct coordinator *coordinator_create(const struct coordinator_options *options, struct error *error);
/* The caller may fill in the layout before `coordinator_run`. */
struct link_setup *coordinator_setup(struct coordinator *coordinator);

/* Returns true if SIGINT, SIGTERM or SIGHUP ended the run. `link_address` is where `source.listener`
 * listens. */
bool coordinator_run(struct coordinator *coordinator, struct shard_source source, const char *link_address,
                     struct error *error);
/* Also stops the shards. */
void coordinator_destroy(struct coordinator *coordinator);
