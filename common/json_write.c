/* The writing half of json.h. */
#include <math.h>
#include <string.h>

#include "common/json.h"
#include "common/utf8.h"

void json_write_bytes(struct buffer *out, const char *text, size_t length)
{
    buffer_append_byte(out, '"');
    size_t copied = 0;
    for (size_t at = 0; at < length; at++) {
        unsigned char byte = (unsigned char)text[at];
        if (byte >= 0x20 && byte != '"' && byte != '\\')
            continue;
        utf8_append_lossy(out, text + copied, at - copied);
        copied = at + 1;
        if (byte == '\n')
            buffer_append_string(out, "\\n");
        else if (byte < 0x20)
            buffer_printf(out, "\\u%04x", byte);
        else
            buffer_printf(out, "\\%c", byte);
    }
    if (copied < length)
        utf8_append_lossy(out, text + copied, length - copied);
    buffer_append_byte(out, '"');
}

void json_write_string(struct buffer *out, const char *text)
{
    json_write_bytes(out, text, strlen(text));
}

void json_write_float(struct buffer *out, float value)
{
    if (isfinite(value))
        buffer_printf(out, "%.9g", (double)value);
    else
        buffer_append_string(out, "null");
}
