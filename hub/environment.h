/* The environment variables of huggingface_hub, with its defaults and its older spellings. */
#pragma once

#include <stdbool.h>

/* The caller frees these three. */
char *hub_environment_cache(void);
char *hub_environment_endpoint(void); /* no trailing slash */
char *hub_environment_token(void);    /* NULL if there is none */

bool hub_environment_offline(void);
/* The read timeout, in seconds. */
long hub_environment_timeout(void);
/* NULL if the variable is unset or empty. */
const char *hub_environment_get(const char *name);
