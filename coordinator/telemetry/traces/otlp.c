#include "coordinator/telemetry/traces/otlp.h"

#include <endian.h>

#include "base/utf8.h"

enum wire_type {
    WIRE_VARINT = 0,
    WIRE_FIXED_64 = 1,
    WIRE_BYTES = 2,
};

/* Field numbers, from the protocol's common.proto, trace.proto and trace_service.proto. */
enum {
    PAIR_KEY = 1,
    PAIR_VALUE = 2,
    VALUE_STRING = 1,
    VALUE_INTEGER = 3,
    VALUE_DOUBLE = 4,
    SPAN_TRACE_ID = 1,
    SPAN_ID = 2,
    SPAN_TRACE_STATE = 3,
    SPAN_PARENT_ID = 4,
    SPAN_NAME = 5,
    SPAN_KIND = 6,
    SPAN_START = 7,
    SPAN_END = 8,
    SPAN_STATUS = 15,
    STATUS_CODE = 3,
    SCOPE_NAME = 1,
    SCOPE_VERSION = 2,
    SCOPE_SPANS_SCOPE = 1,
    SCOPE_SPANS_SPANS = 2,
    RESOURCE_SPANS_RESOURCE = 1,
    RESOURCE_SPANS_SCOPE_SPANS = 2,
    REQUEST_RESOURCE_SPANS = 1,
};

enum {
    KIND_SERVER = 2,
    CODE_ERROR = 2,
};

static void write_varint(struct buffer *out, uint64_t value)
{
    for (; value >= 0x80; value >>= 7)
        buffer_append_byte(out, (char)(value | 0x80));
    buffer_append_byte(out, (char)value);
}

static void write_integer(struct buffer *out, unsigned field, uint64_t value)
{
    write_varint(out, field << 3 | WIRE_VARINT);
    write_varint(out, value);
}

static void write_fixed(struct buffer *out, unsigned field, uint64_t bits)
{
    write_varint(out, field << 3 | WIRE_FIXED_64);
    buffer_append(out, &(uint64_t){htole64(bits)}, sizeof bits);
}

static void write_bytes(struct buffer *out, unsigned field, const void *bytes, size_t length)
{
    write_varint(out, field << 3 | WIRE_BYTES);
    write_varint(out, length);
    buffer_append(out, bytes, length);
}

/* Frees `message`. */
static void write_message(struct buffer *out, unsigned field, struct buffer *message)
{
    write_bytes(out, field, message->data, message->length);
    buffer_free(message);
}

static void write_text(struct buffer *out, unsigned field, const char *text)
{
    struct buffer valid = {0};
    utf8_append_lossy(&valid, text, strlen(text));
    write_message(out, field, &valid);
}

static void add_pair(struct otlp_attributes *attributes, const char *key, struct buffer *value)
{
    struct buffer pair = {0};
    write_text(&pair, PAIR_KEY, key);
    write_message(&pair, PAIR_VALUE, value);
    write_message(&attributes->bytes, attributes->owner, &pair);
}

void otlp_add_text(struct otlp_attributes *attributes, const char *key, const char *text)
{
    struct buffer value = {0};
    write_text(&value, VALUE_STRING, text);
    add_pair(attributes, key, &value);
}

void otlp_add_integer(struct otlp_attributes *attributes, const char *key, int64_t value)
{
    struct buffer any = {0};
    write_integer(&any, VALUE_INTEGER, (uint64_t)value);
    add_pair(attributes, key, &any);
}

void otlp_add_number(struct otlp_attributes *attributes, const char *key, double value)
{
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    struct buffer any = {0};
    write_fixed(&any, VALUE_DOUBLE, bits);
    add_pair(attributes, key, &any);
}

void otlp_write_span(struct buffer *spans, const struct otlp_span *span)
{
    struct buffer message = {0};
    write_bytes(&message, SPAN_TRACE_ID, span->context.trace_id, TRACE_ID_BYTES);
    write_bytes(&message, SPAN_ID, span->id, TRACE_SPAN_ID_BYTES);
    if (span->has_parent) {
        write_text(&message, SPAN_TRACE_STATE, span->context.state);
        write_bytes(&message, SPAN_PARENT_ID, span->context.parent_id, TRACE_SPAN_ID_BYTES);
    }
    write_text(&message, SPAN_NAME, span->name);
    write_integer(&message, SPAN_KIND, KIND_SERVER);
    write_fixed(&message, SPAN_START, span->start_nanoseconds);
    write_fixed(&message, SPAN_END, span->end_nanoseconds);
    buffer_append(&message, span->attributes->bytes.data, span->attributes->bytes.length);
    if (span->has_failed) {
        struct buffer status = {0};
        write_integer(&status, STATUS_CODE, CODE_ERROR);
        write_message(&message, SPAN_STATUS, &status);
    }
    write_message(spans, SCOPE_SPANS_SPANS, &message);
}

void otlp_write_request(struct buffer *out, const struct otlp_attributes *resource,
                        const struct buffer *spans)
{
    struct buffer scope = {0};
    write_text(&scope, SCOPE_NAME, "trireme");
    write_text(&scope, SCOPE_VERSION, TRIREME_VERSION);
    struct buffer scope_spans = {0};
    write_message(&scope_spans, SCOPE_SPANS_SCOPE, &scope);
    buffer_append(&scope_spans, spans->data, spans->length);
    struct buffer resource_spans = {0};
    write_bytes(&resource_spans, RESOURCE_SPANS_RESOURCE, resource->bytes.data, resource->bytes.length);
    write_message(&resource_spans, RESOURCE_SPANS_SCOPE_SPANS, &scope_spans);
    write_message(out, REQUEST_RESOURCE_SPANS, &resource_spans);
}
