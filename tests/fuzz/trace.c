/* The input is a `traceparent` header, a line feed, and a `tracestate` header. An accepted parent is spelled
 * back as it came, and a state that is kept is short and printable. */
#include <stdio.h>

#include "coordinator/telemetry/traces/context.h"
#include "tests/fuzz/fuzz.h"

void fuzz_one(const char *data, size_t size)
{
    struct buffer text = {0};
    buffer_append(&text, data, size);
    char *state = text.data;
    const char *parent = strsep(&state, "\n");
    struct trace_context context;
    if (trace_context_read(&context, parent, state)) {
        for (size_t i = 0; i < TRACE_ID_BYTES; i++) {
            char digits[3];
            snprintf(digits, sizeof digits, "%02x", context.trace_id[i]);
            CHECK(strncmp(parent + strlen("00-") + 2 * i, digits, 2) == 0);
        }
    } else {
        CHECK(!context.state[0] && !context.is_sampled);
    }
    CHECK(memchr(context.state, '\0', sizeof context.state));
    for (const char *byte = context.state; *byte; byte++)
        CHECK(*byte >= ' ' && *byte <= '~');
    buffer_free(&text);
}
