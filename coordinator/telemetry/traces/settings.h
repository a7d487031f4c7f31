/* Where spans go and which are kept, from --otlp-traces-endpoint and OpenTelemetry's OTEL_ variables. */
#pragma once

#include <curl/curl.h>

#include "coordinator/telemetry/traces/otlp.h"

struct trace_settings {
    char *url;       /* NULL if tracing is off */
    char *shown_url; /* for the log: without a password or a query */
    bool is_loopback;
    struct curl_slist *headers;
    /* Paths of PEM files, or NULL. */
    const char *trusted_certificates;
    const char *client_certificate;
    const char *client_key;
    double timeout_seconds;

    double delay_seconds; /* the longest that a span waits for its batch to fill */
    size_t queue_spans;
    size_t batch_spans;

    bool follows_parent;  /* a caller's traceparent decides whether its request is sampled */
    double sampled_share; /* of the other traces */
    struct otlp_attributes resource;
};

/* `endpoint` is the flag's value, or NULL. An error never quotes a header or a URL, which may hold a secret.
 * Call `trace_settings_free` whatever this returns. */
bool trace_settings_read(struct trace_settings *settings, const char *endpoint, struct error *error);
void trace_settings_free(struct trace_settings *settings);
