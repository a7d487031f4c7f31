#include "coordinator/text/tokenizer/rank_file.h"

#include <stdlib.h>

#include "base/base64.h"
#include "base/file.h"
#include "base/numbers.h"
#include "coordinator/text/tokenizer/component.h"

#define DIGITS "0123456789"
#define BASE64_DIGITS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz" DIGITS "+/"
#define BLANKS " \t"
#define LFS_POINTER "version https://git-lfs"

struct reader {
    struct token_table *vocabulary;
    size_t rank_limit; /* bounds the table that is indexed by rank */
    struct buffer bytes;
    struct buffer spelling;
};

/* base64_decode alone would let a token that lost a digit pass as another token. */
static bool is_padded_base64(const char *text)
{
    size_t digits = strspn(text, BASE64_DIGITS);
    size_t padding = strspn(text + digits, "=");
    return text[digits + padding] == '\0' && padding <= 2 && (digits + padding) % 4 == 0;
}

/* Cuts `line` into its fields. A blank line adds nothing. */
static bool read_line(struct reader *reader, char *line, struct error *error)
{
    char *rest;
    const char *token = strtok_r(line, BLANKS, &rest);
    if (!token)
        return true;
    const char *number = strtok_r(NULL, BLANKS, &rest);
    if (!number || strtok_r(NULL, BLANKS, &rest))
        return FAIL(error, "it must be a token in base64, a space and a rank");
    buffer_truncate(&reader->bytes, 0);
    if (!is_padded_base64(token) || !base64_decode(token, &reader->bytes))
        return FAIL(error, "the token \"%.40s\" is not base64", token);
    unsigned long rank = strtoul(number, NULL, 10);
    if (number[strspn(number, DIGITS)] != '\0' || rank >= reader->rank_limit)
        return FAIL(error, "the rank is \"%.40s\"; it must be a whole number below the number of tokens",
                    number);

    struct slice taken;
    if (token_table_spelling(reader->vocabulary, (int32_t)rank, &taken))
        return FAIL(error, "an earlier token has the rank %lu too", rank);
    buffer_truncate(&reader->spelling, 0);
    characters_spell_bytes(slice_of(&reader->bytes), &reader->spelling);
    int32_t earlier = token_table_find(reader->vocabulary, slice_of(&reader->spelling));
    if (earlier >= 0)
        return FAIL(error, "the token \"%.40s\" already has the rank %d", token, earlier);
    token_table_add(reader->vocabulary, slice_of(&reader->spelling), (int32_t)rank);
    return true;
}

/* A line ends with LF, CR LF or CR. */
static bool read_lines(struct reader *reader, char *text, struct error *error)
{
    for (size_t number = 1; text && *text; number++) {
        char *line = text;
        char *end = line + strcspn(line, "\r\n");
        text = end + (end[0] == '\r' && end[1] == '\n') + (end[0] != '\0');
        *end = '\0';
        if (!read_line(reader, line, error)) {
            error_prefix(error, "line %zu", number);
            return false;
        }
    }
    return true;
}

static bool check_complete(struct reader *reader, struct error *error)
{
    struct slice spelling;
    for (int32_t rank = 0; (size_t)rank < reader->vocabulary->by_id.count; rank++)
        if (!token_table_spelling(reader->vocabulary, rank, &spelling))
            return FAIL(error, "no token has the rank %d; ranks must count from 0 with no gap", rank);
    for (unsigned byte = 0; byte <= UINT8_MAX; byte++) {
        buffer_truncate(&reader->spelling, 0);
        characters_spell_bytes((struct slice){&(char){(char)byte}, 1}, &reader->spelling);
        if (token_table_find(reader->vocabulary, slice_of(&reader->spelling)) < 0)
            return FAIL(error, "no token is the byte 0x%02X; every single byte must be a token", byte);
    }
    return true;
}

static bool check_is_text(const struct buffer *file, struct error *error)
{
    const char *text = buffer_text(file);
    if (strlen(text) < file->length)
        return FAIL(error, "byte %zu is NUL; the file must be ASCII text", strlen(text));
    return strncmp(text, LFS_POINTER, strlen(LFS_POINTER)) != 0 ||
           FAIL(error, "it is only a Git LFS pointer; run `git lfs pull` in its folder");
}

bool rank_file_read(const char *path, struct token_table *vocabulary, struct error *error)
{
    struct buffer file = {0};
    struct reader reader = {.vocabulary = vocabulary};
    bool ok = file_read_text(path, &file, error);
    reader.rank_limit = MIN(file.length, (size_t)COMPONENT_MAX_ID);
    if (ok && !(ok = check_is_text(&file, error) && read_lines(&reader, file.data, error) &&
                     check_complete(&reader, error)))
        error_prefix(error, "%s", path);
    buffer_free(&file);
    buffer_free(&reader.bytes);
    buffer_free(&reader.spelling);
    return ok;
}
