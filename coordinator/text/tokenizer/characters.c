/* Character data comes from utf8proc. */
#include "coordinator/text/tokenizer/characters.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/memory.h"

void slice_replace(struct slice text, struct slice from, struct slice to, struct buffer *out)
{
    for (const char *found; (found = memmem(text.data, text.length, from.data, from.length));) {
        size_t before = (size_t)(found - text.data);
        buffer_append(out, text.data, before);
        slice_append(out, to);
        text = slice_part(text, before + from.length, text.length);
    }
    slice_append(out, text);
}

size_t slice_skip_spaces(struct slice text, size_t at)
{
    for (size_t next = at; next < text.length && character_is_space(slice_next(text, &next));)
        at = next;
    return at;
}

size_t slice_skip_spaces_back(struct slice text, size_t at, size_t lowest)
{
    for (size_t next = at; next > lowest && character_is_space(slice_previous(text, &next));)
        at = next;
    return at;
}

static bool in_categories(int32_t code, utf8proc_category_t first, utf8proc_category_t last)
{
    utf8proc_category_t category = utf8proc_category(code);
    return category >= first && category <= last;
}

bool character_is_space(int32_t code)
{
    if (code < 0x80)
        return code == ' ' || (code >= '\t' && code <= '\r');
    return code == 0x85 || in_categories(code, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool character_is_number(int32_t code)
{
    if (code < 0x80)
        return code >= '0' && code <= '9';
    return in_categories(code, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

bool character_is_mark(int32_t code)
{
    return in_categories(code, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_ME);
}

bool character_is_punctuation(int32_t code)
{
    return in_categories(code, UTF8PROC_CATEGORY_PC,
                         code < 0x80 ? UTF8PROC_CATEGORY_SO : UTF8PROC_CATEGORY_PO);
}

bool character_is_word(int32_t code)
{
    bool enclosed_letter = (code >= 0x24B6 && code <= 0x24E9) || (code >= 0x1F130 && code <= 0x1F149) ||
                           (code >= 0x1F150 && code <= 0x1F169) || (code >= 0x1F170 && code <= 0x1F189);
    bool joiner = code == 0x200C || code == 0x200D;
    return enclosed_letter || joiner || in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) ||
           utf8proc_category(code) == UTF8PROC_CATEGORY_PC;
}

static int combining_class(int32_t code)
{
    return utf8proc_get_property(code)->combining_class;
}

static int compare_keys(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left;
    uint64_t b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

/* A stable sort by combining class. utf8proc's own is quadratic in the length of a run of marks. */
static void sort_marks(int32_t *marks, size_t count)
{
    uint64_t *keys = memory_new(count, sizeof *keys);
    for (size_t i = 0; i < count; i++)
        keys[i] = (uint64_t)combining_class(marks[i]) << 56 | (uint64_t)i << 24 | (uint64_t)marks[i];
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; i < count; i++)
        marks[i] = (int32_t)(keys[i] & 0xFFFFFF);
    free(keys);
}

static void append_decomposed(int32_t *codes, size_t count, bool compose, struct buffer *out)
{
    for (size_t start = 0, end = 0; start < count; start = ++end) {
        while (end < count && combining_class(codes[end]) != 0)
            end++;
        if (end - start > 1)
            sort_marks(codes + start, end - start);
    }
    if (compose)
        count = (size_t)utf8proc_normalize_utf32(codes, (utf8proc_ssize_t)count,
                                                 UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    for (size_t i = 0; i < count; i++)
        utf8_append(out, codes[i]);
}

/* Nothing combines with an earlier character across one of these. utf8proc 2.8 would swallow U+11A7 after a
 * Hangul syllable. */
static bool starts_cluster(int32_t code)
{
    return code < 0x80 || code == 0x11A7;
}

void characters_normalize(struct slice text, bool compose, bool compatible, struct buffer *out)
{
    enum {
        LONGEST_DECOMPOSITION = 32
    };
    utf8proc_option_t options = UTF8PROC_DECOMPOSE | (compatible ? UTF8PROC_COMPAT : 0);
    ARRAY(int32_t) codes = {0};
    for (size_t at = 0; at < text.length;) {
        size_t start = at;
        while (at + 1 < text.length && !((text.data[at] | text.data[at + 1]) & 0x80))
            at++;
        slice_append(out, slice_part(text, start, at));

        codes.count = 0;
        for (size_t next = at; at < text.length; at = next) {
            int32_t code = slice_next(text, &next);
            if (codes.count > 0 && starts_cluster(code))
                break;
            ARRAY_RESERVE(&codes, codes.count + LONGEST_DECOMPOSITION);
            utf8proc_ssize_t count = utf8proc_decompose_char(code, codes.items + codes.count,
                                                             LONGEST_DECOMPOSITION, options, NULL);
            CHECK(count >= 0 && count <= LONGEST_DECOMPOSITION);
            codes.count += (size_t)count;
        }
        append_decomposed(codes.items, codes.count, compose, out);
    }
    free(codes.items);
}

/* A printable Latin-1 byte is its own character. The others, 00-20, 7F-A0 and AD, count up from U+0100. */
static int32_t character_for_byte(int32_t byte)
{
    if (byte <= 0x20)
        return 0x100 + byte;
    if (byte >= 0x7F && byte <= 0xA0)
        return 0x121 + byte - 0x7F;
    return byte == 0xAD ? 0x143 : byte;
}

static int32_t byte_for_character(int32_t code)
{
    if (code < 0x100)
        return code >= 0 && character_for_byte(code) == code ? code : -1;
    if (code <= 0x120)
        return code - 0x100;
    if (code <= 0x142)
        return code - 0x121 + 0x7F;
    return code == 0x143 ? 0xAD : -1;
}

void characters_spell_bytes(struct slice bytes, struct buffer *out)
{
    char *next = buffer_extend(out, 2 * bytes.length);
    for (size_t i = 0; i < bytes.length; i++) {
        int32_t code = character_for_byte((unsigned char)bytes.data[i]);
        if (code < 0x80) {
            *next++ = (char)code;
        } else {
            *next++ = (char)(0xC0 | code >> 6);
            *next++ = (char)(0x80 | (code & 0x3F));
        }
    }
    buffer_truncate(out, (size_t)(next - out->data));
}

void characters_read_bytes(struct slice text, struct buffer *out)
{
    size_t start = out->length;
    for (size_t at = 0; at < text.length;) {
        int32_t byte = byte_for_character(slice_next(text, &at));
        if (byte < 0) {
            buffer_truncate(out, start);
            slice_append(out, text);
            return;
        }
        buffer_append_byte(out, (char)byte);
    }
}
