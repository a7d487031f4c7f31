/* The coordinator process: it finds the model, listens for HTTP, and runs one event loop until a signal or a
 * failure. */
#pragma once

#include <stdbool.h>

#include "comm/link/link.h"
#include "common/name_list.h"

/* Strings are NULL where they were not given. */
struct coordinator_options {
    const char *model;
    const char *revision;
    const char *tokenizer;
    const char *chat_template;
    struct name_list served_names;
    const char *host;
    int32_t port;
    bool prefix_caching;
    struct engine_options engine;
};

/* How shard 0 will be reached: over `socket`, or by connecting to `listener`. The coordinator takes all three
 * descriptors; those that are not used are -1. */
struct shard_source {
    int socket;
    int listener;
    int launcher_exit; /* readable once whatever starts the shards has ended */
};

struct coordinator;

/* Does all that can fail before shards are worth starting. `options` must outlive the coordinator. */
struct coordinator *coordinator_create(const struct coordinator_options *options, struct error *error);
const struct link_setup *coordinator_setup(const struct coordinator *coordinator);

/* True after SIGINT, SIGTERM or SIGHUP. */
bool coordinator_run(struct coordinator *coordinator, struct shard_source source, struct error *error);
/* Closes the link. */
void coordinator_destroy(struct coordinator *coordinator);
