/* W3C Trace Context: the `traceparent` and `tracestate` headers, which place a request in its caller's trace.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum {
    TRACE_ID_BYTES = 16,
    TRACE_SPAN_ID_BYTES = 8,
    TRACE_MAX_STATE_BYTES = 512, /* what the standard asks a service to carry */
};

struct trace_context {
    uint8_t trace_id[TRACE_ID_BYTES];
    uint8_t parent_id[TRACE_SPAN_ID_BYTES];
    bool is_sampled;
    char state[TRACE_MAX_STATE_BYTES + 1]; /* printable ASCII; a longer one loses its last entries */
};

/* Either header may be NULL. Returns false, with `context` all zeros, unless `parent` is valid. A state that
 * is not valid is left out. */
bool trace_context_read(struct trace_context *context, const char *parent, const char *state);
