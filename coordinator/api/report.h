/* Tells the telemetry what calls do, in no dialect's form. Loop thread only. */
#pragma once

#include "coordinator/api/inference.h"

/* The tasks are about to start. They must outlive the exchange. */
void report_start(struct http_exchange *exchange, const struct inference_list *inferences);
/* The choice has heard from the engine. */
void report_progress(struct api *api, struct http_exchange *exchange, struct choice *choice);
void report_error(struct http_exchange *exchange, const char *message);
/* The site's observer, which takes a `struct api`. */
void report_end(void *api, const struct http_record *record);
