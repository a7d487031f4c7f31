#include "base/utf8.h"

size_t utf8_next(const char *text, size_t length, int32_t *code)
{
    const unsigned char *bytes = (const unsigned char *)text;
    unsigned lead = bytes[0];
    if (lead < 0x80) {
        *code = (int32_t)lead;
        return 1;
    }
    *code = UTF8_INVALID;
    if (lead < 0xC2 || lead > 0xF4)
        return 1;

    size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    unsigned value = lead & (0x7FU >> size);
    unsigned lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    unsigned highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    for (size_t i = 1; i < size; i++) {
        if (i == length) {
            *code = UTF8_INCOMPLETE;
            return i;
        }
        if (bytes[i] < lowest || bytes[i] > highest)
            return i;
        value = value << 6 | (bytes[i] & 0x3FU);
        lowest = 0x80;
        highest = 0xBF;
    }
    *code = (int32_t)value;
    return size;
}

size_t utf8_valid_prefix(const char *text, size_t length)
{
    size_t at = 0;
    while (at < length) {
        int32_t code = 0;
        size_t size = (unsigned char)text[at] < 0x80 ? 1 : utf8_next(text + at, length - at, &code);
        if (code < 0)
            break;
        at += size;
    }
    return at;
}

void utf8_append(struct buffer *out, int32_t code)
{
    static const unsigned char leads[] = {0, 0, 0xC0, 0xE0, 0xF0};
    size_t size = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    char *bytes = buffer_extend(out, size);
    for (size_t i = size - 1; i > 0; i--, code >>= 6)
        bytes[i] = (char)(0x80 | (code & 0x3F));
    bytes[0] = (char)(leads[size] | code);
}

void utf8_append_lossy(struct buffer *out, const char *text, size_t length)
{
    size_t at = 0;
    while (at < length) {
        size_t valid = utf8_valid_prefix(text + at, length - at);
        buffer_append(out, text + at, valid);
        at += valid;
        if (at < length) {
            int32_t code;
            at += utf8_next(text + at, length - at, &code);
            utf8_append(out, UTF8_REPLACEMENT);
        }
    }
}
