/* The environment variables of huggingface_hub, with its defaults and its older spellings, and two of
 * Trireme's own. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum {
    HUB_MOST_CONNECTIONS = 64
};

/* The caller frees these three. */
char *hub_environment_cache(void);
char *hub_environment_endpoint(void); /* no trailing slash */
char *hub_environment_token(void);    /* NULL if there is none */

bool hub_environment_offline(void);
/* The read timeout, in seconds. */
long hub_environment_timeout(void);
/* How many connections one download has at a time. */
size_t hub_environment_connections(void);
/* For how many seconds a file's transfer is tried again while no new byte comes. */
long hub_environment_retry_seconds(void);
/* NULL if the variable is unset or empty. */
const char *hub_environment_get(const char *name);
