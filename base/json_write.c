/* The writing half of json.h. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/utf8.h"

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

static void write_packed(struct buffer *out, const char *packed)
{
    struct buffer text = {0};
    json_unpack_text(&text, packed);
    json_write_bytes(out, buffer_text(&text), text.length);
    buffer_free(&text);
}

static void write_double(struct buffer *out, double value)
{
    char text[32];
    snprintf(text, sizeof text, "%.15g", value);
    if (strtod(text, NULL) != value)
        snprintf(text, sizeof text, "%.17g", value);
    buffer_append_string(out, isfinite(value) ? text : "null");
}

void json_write_value(struct buffer *out, const cJSON *item)
{
    bool is_object = cJSON_IsObject(item);
    if (is_object || cJSON_IsArray(item)) {
        buffer_append_byte(out, is_object ? '{' : '[');
        for (const cJSON *child = item->child; child; child = child->next) {
            if (is_object) {
                write_packed(out, child->string);
                buffer_append_byte(out, ':');
            }
            json_write_value(out, child);
            buffer_append_string(out, child->next ? "," : "");
        }
        buffer_append_byte(out, is_object ? '}' : ']');
    } else if (cJSON_IsString(item)) {
        write_packed(out, item->valuestring);
    } else if (item->valuestring) {
        buffer_append_string(out, item->valuestring); /* raw text, or a number's spelling */
    } else if (cJSON_IsNumber(item)) {
        write_double(out, item->valuedouble);
    } else {
        buffer_append_string(out, cJSON_IsTrue(item) ? "true" : cJSON_IsFalse(item) ? "false" : "null");
    }
}
