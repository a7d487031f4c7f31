/* GET requests to the hub: the token, certificates, redirects, retries, and what a refusal means. */
#pragma once

#include <cJSON.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/buffer.h"
#include "base/error.h"

/* Where a reply's body goes. A transfer starts, and after a fault goes on, at byte `length`. */
struct hub_sink {
    uint64_t length; /* the client keeps this up to date */
    bool (*write)(struct hub_sink *self, const char *bytes, size_t count, struct error *error);
    /* The server sends the body from its first byte again. */
    bool (*rewind)(struct hub_sink *self, struct error *error);
};

struct hub_client;

/* The two strings are for URLs and messages, and must outlive the client. No connection is made yet. */
struct hub_client *hub_client_new(const char *repository, const char *revision);
void hub_client_free(struct hub_client *client);

/* Whether the last failure was that of the network or the hub, and not a refusal. */
bool hub_client_unreachable(const struct hub_client *client);

/* The commit that the revision names; the caller frees it. */
char *hub_client_get_commit(struct hub_client *client, struct error *error);
/* An array of the commit's files and folders, as the hub describes them, with all pages joined. */
cJSON *hub_client_get_tree(struct hub_client *client, const char *commit, struct error *error);
bool hub_client_get_file(struct hub_client *client, const char *commit, const char *name,
                         struct hub_sink *sink, struct error *error);
