#include "base/base64.h"

#include <stdint.h>
#include <string.h>

#define WHITE_SPACE " \t\r\n"

/* -1 for a character that is not a base64 digit. */
static int digit_value(char digit)
{
    return digit >= 'A' && digit <= 'Z'   ? digit - 'A'
           : digit >= 'a' && digit <= 'z' ? digit - 'a' + 26
           : digit >= '0' && digit <= '9' ? digit - '0' + 52
           : digit == '+' || digit == '-' ? 62
           : digit == '/' || digit == '_' ? 63
                                          : -1;
}

bool base64_decode(const char *text, struct buffer *out)
{
    char *next = buffer_extend(out, strlen(text) / 4 * 3 + 2);
    uint32_t bits = 0;
    int bit_count = 0;
    for (; *text; text++) {
        int value = digit_value(*text);
        if (value < 0 && strchr(WHITE_SPACE, *text))
            continue;
        if (value < 0)
            break;
        bits = bits << 6 | (uint32_t)value;
        bit_count += 6;
        if (bit_count >= 8) {
            bit_count -= 8;
            *next++ = (char)(bits >> bit_count);
        }
    }
    buffer_truncate(out, (size_t)(next - out->data));
    return text[strspn(text, "=" WHITE_SPACE)] == '\0';
}
