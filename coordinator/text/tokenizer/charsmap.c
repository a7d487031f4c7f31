/* Follows the `tokenizers` library, not SentencePiece: a short grapheme is replaced whole by the rule for its
 * shortest prefix, and anything else character by character. Every offset from the file is checked. */
#include "coordinator/text/tokenizer/charsmap.h"

#include <utf8proc.h>

#include "base/base64.h"

#define UNIT_SIZE 4
#define LONGEST_GRAPHEME 5

static uint32_t little_endian(const char *at)
{
    const unsigned char *bytes = (const unsigned char *)at;
    return bytes[0] | (uint32_t)bytes[1] << 8 | (uint32_t)bytes[2] << 16 | (uint32_t)bytes[3] << 24;
}

static struct slice replacements(const struct charsmap *map)
{
    return slice_part(slice_of(&map->bytes), UNIT_SIZE * (1 + map->unit_count), map->bytes.length);
}

bool charsmap_read(struct charsmap *map, const char *base64, struct error *error)
{
    if (!base64_decode(base64, &map->bytes))
        return FAIL(error, "precompiled_charsmap must be base64");
    size_t length = map->bytes.length;
    if (length < UNIT_SIZE || little_endian(map->bytes.data) > length - UNIT_SIZE)
        return FAIL(error, "precompiled_charsmap is cut short at %zu bytes; download the file again", length);
    map->unit_count = little_endian(map->bytes.data) / UNIT_SIZE;
    struct slice text = replacements(map);
    return utf8_valid_prefix(text.data, text.length) == text.length ||
           FAIL(error, "the replacements in precompiled_charsmap are not UTF-8; download the file again");
}

/* Past the end, a unit whose label matches no byte and whose value points nowhere. */
static uint32_t unit_at(const struct charsmap *map, size_t index)
{
    return index < map->unit_count ? little_endian(map->bytes.data + UNIT_SIZE * (1 + index)) : UINT32_MAX;
}

static uint32_t unit_offset(uint32_t unit)
{
    return unit >> 10 << (unit & 0x200 ? 8 : 0);
}

/* Appends the replacement for the shortest prefix of `key` that has one. */
static bool replace(const struct charsmap *map, struct slice key, struct buffer *out)
{
    size_t node = unit_offset(unit_at(map, 0));
    for (size_t i = 0; i < key.length && key.data[i]; i++) {
        node ^= (unsigned char)key.data[i];
        uint32_t unit = unit_at(map, node);
        if ((unit & 0x800000FFU) != (unsigned char)key.data[i])
            return false;
        node ^= unit_offset(unit);
        if (unit & 0x100) {
            struct slice texts = replacements(map);
            size_t start = unit_at(map, node) & 0x7FFFFFFFU;
            if (start >= texts.length || (texts.data[start] & 0xC0) == 0x80)
                return false;
            buffer_append_string(out, texts.data + start);
            return true;
        }
    }
    return false;
}

static size_t grapheme_end(struct slice text, size_t at)
{
    int32_t state = 0;
    int32_t previous = slice_next(text, &at);
    for (size_t next = at; at < text.length; at = next) {
        int32_t code = slice_next(text, &next);
        if (utf8proc_grapheme_break_stateful(previous, code, &state))
            break;
        previous = code;
    }
    return at;
}

void charsmap_apply(const struct charsmap *map, struct slice text, struct buffer *out)
{
    for (size_t at = 0, end; at < text.length; at = end) {
        end = grapheme_end(text, at);
        if (end - at <= LONGEST_GRAPHEME && replace(map, slice_part(text, at, end), out))
            continue;
        for (size_t next = at; at < end; at = next) {
            slice_next(text, &next);
            if (!replace(map, slice_part(text, at, next), out))
                slice_append(out, slice_part(text, at, next));
        }
    }
}
