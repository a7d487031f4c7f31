#include "hub/session.h"

void hub_session_begin(struct hub_session *session, const struct hub_cache *cache,
                       const struct hub_client *client, const char *commit, const char *name, uint64_t total)
{
    *session = (struct hub_session){.cache = cache,
                                    .commit = commit,
                                    .connection_count = hub_environment_connections(),
                                    .mutex = PTHREAD_MUTEX_INITIALIZER,
                                    .client_returned = PTHREAD_COND_INITIALIZER,
                                    .progress = hub_progress_begin(name, total)};
    while (session->idle_count < session->connection_count)
        session->idle[session->idle_count++] = hub_client_clone(client);
}

bool hub_session_end(struct hub_session *session, struct error *error)
{
    hub_progress_end(&session->progress);
    while (session->idle_count > 0)
        hub_client_free(session->idle[--session->idle_count]);
    if (session->failed)
        *error = session->error;
    return !session->failed;
}

struct hub_client *hub_session_borrow(struct hub_session *session)
{
    pthread_mutex_lock(&session->mutex);
    while (session->idle_count == 0)
        pthread_cond_wait(&session->client_returned, &session->mutex);
    struct hub_client *client = session->idle[--session->idle_count];
    pthread_mutex_unlock(&session->mutex);
    return client;
}

void hub_session_give_back(struct hub_session *session, struct hub_client *client)
{
    pthread_mutex_lock(&session->mutex);
    session->idle[session->idle_count++] = client;
    pthread_cond_signal(&session->client_returned);
    pthread_mutex_unlock(&session->mutex);
}

void hub_session_fail(struct hub_session *session, const struct error *error)
{
    pthread_mutex_lock(&session->mutex);
    if (!session->failed)
        session->error = *error;
    session->failed = true;
    pthread_mutex_unlock(&session->mutex);
}

void hub_session_count(struct hub_session *session, uint64_t received, int64_t found)
{
    pthread_mutex_lock(&session->mutex);
    hub_progress_add(&session->progress, received, found);
    pthread_mutex_unlock(&session->mutex);
}
