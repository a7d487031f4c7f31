/* The routes of --enable-admin-routes, with vLLM's and SGLang's names. A handler's `api` is a `struct api`.
 */
#pragma once

#include "coordinator/api/api.h"

/* admin_control.c */
void admin_pause(void *api, struct http_exchange *exchange);
void admin_resume(void *api, struct http_exchange *exchange);
void admin_is_paused(void *api, struct http_exchange *exchange);
void admin_sleep(void *api, struct http_exchange *exchange);
void admin_wake_up(void *api, struct http_exchange *exchange);
void admin_is_sleeping(void *api, struct http_exchange *exchange);
void admin_reset_prefix_cache(void *api, struct http_exchange *exchange);
void admin_abort_requests(void *api, struct http_exchange *exchange);

/* admin_weights.c */
extern const struct api_route admin_update_route;
void admin_update_weights(void *api, struct http_exchange *exchange);
void admin_update_version(void *api, struct http_exchange *exchange);
void admin_weight_info(void *api, struct http_exchange *exchange);
void admin_refuse_transfer(void *api, struct http_exchange *exchange);

/* admin_info.c */
void admin_server_info(void *api, struct http_exchange *exchange);
void admin_world_size(void *api, struct http_exchange *exchange);

/* admin_query.c */

/* Reads one of the query's arguments, which must be among `words`, a list that ends with NULL. Sets `*chosen`
 * to the bit of each word that is given, and leaves it alone if none is. Sends 400 and returns false for any
 * other value. Letter case does not matter. */
bool admin_read_words(struct http_exchange *exchange, const char *name, const char *const *words,
                      unsigned *chosen);
/* The same for an argument that is given once at most; `*index` is its place among the words. */
bool admin_read_word(struct http_exchange *exchange, const char *name, const char *const *words, int *index);
bool admin_read_switch(struct http_exchange *exchange, const char *name, bool *value);
/* Sends 200 with this JSON. */
void admin_reply(struct http_exchange *exchange, const char *format, ...) PRINTF_LIKE(2);
