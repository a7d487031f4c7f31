/* Writes the messages of the OpenTelemetry protocol (OTLP) in protobuf's encoding. */
#pragma once

#include "base/buffer.h"
#include "coordinator/telemetry/traces/context.h"

/* The messages that have attributes, each with the number of that field in its definition. */
enum otlp_owner {
    OTLP_RESOURCE = 1,
    OTLP_SPAN = 9,
};

struct otlp_attributes {
    enum otlp_owner owner;
    struct buffer bytes;
};

/* Invalid UTF-8, for which a collector would refuse the whole batch, becomes U+FFFD. */
void otlp_add_text(struct otlp_attributes *attributes, const char *key, const char *text);
void otlp_add_integer(struct otlp_attributes *attributes, const char *key, int64_t value);
void otlp_add_number(struct otlp_attributes *attributes, const char *key, double value);

/* A span of kind SERVER. */
struct otlp_span {
    const char *name;
    struct trace_context context;
    bool has_parent;
    uint8_t id[TRACE_SPAN_ID_BYTES];
    uint64_t start_nanoseconds; /* both in Unix time */
    uint64_t end_nanoseconds;
    bool has_failed;
    const struct otlp_attributes *attributes;
};

/* Appends one span to a list of them. */
void otlp_write_span(struct buffer *spans, const struct otlp_span *span);
/* Appends an ExportTraceServiceRequest. */
void otlp_write_request(struct buffer *out, const struct otlp_attributes *resource,
                        const struct buffer *spans);
