/* Reports calls to the request log and the metrics, independent of any wire format. Event loop only. */
#pragma once

#include "coordinator/api/inference.h"

/* Call just before the inferences start. They must outlive the exchange. */
void report_start(struct http_exchange *exchange, const struct inference_list *inferences);
/* Call after each of the engine's events for the choice. */
void report_progress(struct api *api, struct http_exchange *exchange, struct choice *choice);
void report_error(struct http_exchange *exchange, const char *message);
/* The `http_site`'s observer of finished exchanges. `api` is a `struct api`. */
void report_end(void *api, const struct http_record *record);
