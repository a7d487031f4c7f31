/* What the threads of one download share: the connections, the progress, and the first failure. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "hub/cache.h"
#include "hub/client.h"
#include "hub/environment.h"
#include "hub/progress.h"

struct hub_session {
    const struct hub_cache *cache;
    const char *commit;
    size_t connection_count;
    atomic_bool failed; /* all threads then stop */

    pthread_mutex_t mutex; /* for the rest */
    pthread_cond_t client_returned;
    struct hub_client *idle[HUB_MOST_CONNECTIONS];
    size_t idle_count;
    struct hub_progress progress;
    struct error error;
};

/* The connections go where those of `client` go. `name` and `total` are for the progress display. */
void hub_session_begin(struct hub_session *session, const struct hub_cache *cache,
                       const struct hub_client *client, const char *commit, const char *name, uint64_t total);
/* Call it once the threads have ended. Returns false, with the first error, if any failed. */
bool hub_session_end(struct hub_session *session, struct error *error);

/* Waits until a connection is free. */
struct hub_client *hub_session_borrow(struct hub_session *session);
void hub_session_give_back(struct hub_session *session, struct hub_client *client);

void hub_session_fail(struct hub_session *session, const struct error *error);
/* Counts bytes as hub_progress_add does. */
void hub_session_count(struct hub_session *session, uint64_t received, int64_t found);
