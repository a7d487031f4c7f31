#include "coordinator/telemetry/traces/context.h"

#include <string.h>

#define INVALID_VERSION 0xFF
#define SAMPLED_FLAG 1

/* Reads `count` bytes of lower-case hex, and advances `*text`. */
static bool read_hex(const char **text, uint8_t *bytes, size_t count)
{
    static const char digits[] = "0123456789abcdef";
    for (size_t i = 0; i < 2 * count; i++, ++*text) {
        const char *digit = **text ? strchr(digits, **text) : NULL;
        if (!digit)
            return false;
        bytes[i / 2] = (uint8_t)(bytes[i / 2] << 4 | (digit - digits));
    }
    return true;
}

static bool read_id(const char **text, uint8_t *bytes, size_t count)
{
    static const uint8_t zeros[TRACE_ID_BYTES];
    return *(*text)++ == '-' && read_hex(text, bytes, count) && memcmp(bytes, zeros, count) != 0;
}

static bool read_parent(struct trace_context *context, const char *text)
{
    uint8_t version = 0;
    uint8_t flags = 0;
    if (!read_hex(&text, &version, 1) || version == INVALID_VERSION ||
        !read_id(&text, context->trace_id, TRACE_ID_BYTES) ||
        !read_id(&text, context->parent_id, TRACE_SPAN_ID_BYTES) || *text++ != '-' ||
        !read_hex(&text, &flags, 1))
        return false;
    context->is_sampled = flags & SAMPLED_FLAG;
    return !*text || (version > 0 && *text == '-'); /* a later version may add parts */
}

static void read_state(struct trace_context *context, const char *text)
{
    size_t kept = 0;
    for (size_t at = 0, length; text[at]; at += text[at] == ',') {
        at += strspn(text + at, " \t");
        const char *entry = text + at;
        at += length = strcspn(entry, ",");
        while (length > 0 && (entry[length - 1] == ' ' || entry[length - 1] == '\t'))
            length--;
        if (length == 0)
            continue;
        if (kept + (kept > 0) + length > TRACE_MAX_STATE_BYTES)
            return;
        bool is_valid = entry[0] != '=' && memchr(entry, '=', length);
        for (size_t i = 0; i < length; i++)
            is_valid &= entry[i] >= ' ' && entry[i] <= '~';
        if (!is_valid) {
            context->state[0] = '\0';
            return;
        }
        if (kept > 0)
            context->state[kept++] = ',';
        memcpy(context->state + kept, entry, length);
        kept += length;
    }
}

bool trace_context_read(struct trace_context *context, const char *parent, const char *state)
{
    *context = (struct trace_context){0};
    if (!parent || !read_parent(context, parent)) {
        *context = (struct trace_context){0};
        return false;
    }
    if (state)
        read_state(context, state);
    return true;
}
