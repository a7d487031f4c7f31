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
    uint64_t end;    /* where the wanted range ends, or 0 for all the rest */
    bool (*write)(struct hub_sink *self, const char *bytes, size_t count, struct error *error);
    /* Called when the server ignores the range. If it returns true, the range becomes the whole body. */
    bool (*rewind)(struct hub_sink *self, struct error *error);
    /* May be NULL. Once it is true, the transfer fails within a second, and need not set its error. */
    bool (*is_unwanted)(const struct hub_sink *self);
};

struct hub_client;

/* The two strings are for URLs and messages, and must outlive the client. No connection is made yet. */
struct hub_client *hub_client_new(const char *repository, const char *revision);
/* A client for another thread, with a connection of its own. */
struct hub_client *hub_client_clone(const struct hub_client *client);
void hub_client_free(struct hub_client *client);

/* Whether the last failure was a network or server fault, as opposed to a refusal. */
bool hub_client_unreachable(const struct hub_client *client);

/* The commit that the revision names; the caller frees it. */
char *hub_client_get_commit(struct hub_client *client, struct error *error);
/* An array of the commit's files and folders, as the hub describes them, with all pages joined. */
cJSON *hub_client_get_tree(struct hub_client *client, const char *commit, struct error *error);
/* Outlasts an outage. The two above give up within seconds, so that a start without a network fails, or
 * falls back on the cache, at once. */
bool hub_client_get_file(struct hub_client *client, const char *commit, const char *name,
                         struct hub_sink *sink, struct error *error);
