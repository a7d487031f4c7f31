/* GET requests to the Hugging Face hub, with its token, certificates, redirects, retries and error
 * messages. */
#pragma once

#include <cJSON.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/buffer.h"
#include "base/error.h"

/* Receives a reply's body. A transfer starts at byte `length`, and resumes there after a fault. */
struct hub_sink {
    uint64_t length; /* the client keeps this up to date */
    bool (*write)(struct hub_sink *self, const char *bytes, size_t count, struct error *error);
    /* Called when the server sends the body from its first byte again. */
    bool (*rewind)(struct hub_sink *self, struct error *error);
};

struct hub_client;

/* The two strings are for URLs and messages, and must outlive the client. No connection is made yet. */
struct hub_client *hub_client_new(const char *repository, const char *revision);
void hub_client_free(struct hub_client *client);

/* Whether the last failure was a network or server fault, as opposed to a refusal. */
bool hub_client_unreachable(const struct hub_client *client);

/* The commit that the revision names; the caller frees it. */
char *hub_client_get_commit(struct hub_client *client, struct error *error);
/* An array of the commit's files and folders, as the hub describes them, with all pages joined. */
cJSON *hub_client_get_tree(struct hub_client *client, const char *commit, struct error *error);
bool hub_client_get_file(struct hub_client *client, const char *commit, const char *name,
                         struct hub_sink *sink, struct error *error);
