#include "coordinator/text/grammar/ebnf_terminals.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/buffer.h"
#include "coordinator/text/grammar/regex.h"

#define EXPONENT "[eE][+-]?[0-9]+"
#define DECIMAL "([0-9]+\\.[0-9]*|\\.[0-9]+)"
#define FLOAT "([0-9]+" EXPONENT "|" DECIMAL "(" EXPONENT ")?)"

static const char *const common_terminals[][2] = {
    {"DIGIT", "[0-9]"},
    {"HEXDIGIT", "[0-9a-fA-F]"},
    {"INT", "[0-9]+"},
    {"SIGNED_INT", "[+-]?[0-9]+"},
    {"DECIMAL", DECIMAL},
    {"FLOAT", FLOAT},
    {"SIGNED_FLOAT", "[+-]?" FLOAT},
    {"NUMBER", FLOAT "|[0-9]+"},
    {"SIGNED_NUMBER", "[+-]?(" FLOAT "|[0-9]+)"},
    {"ESCAPED_STRING", "\"([^\"\\\\\\n]|\\\\[^\\n])*\""},
    {"LCASE_LETTER", "[a-z]"},
    {"UCASE_LETTER", "[A-Z]"},
    {"LETTER", "[a-zA-Z]"},
    {"WORD", "[a-zA-Z]+"},
    {"CNAME", "[a-zA-Z_][a-zA-Z0-9_]*"},
    {"WS_INLINE", "[ \\t]+"},
    {"WS", "[ \\t\\f\\r\\n]+"},
    {"CR", "\\r"},
    {"LF", "\\n"},
    {"NEWLINE", "(\\r?\\n)+"},
};

static struct error *error_of(const struct terminal_path *path)
{
    return path->builder->budget->error;
}

/* Lark keeps the backslash of an escape that it does not know; in EBNF such an escape is its character. */
static bool read_character(const char **text, bool is_lark, uint32_t *code, struct error *error)
{
    static const char letters[] = "nrtf";
    const char *at = *text;
    if (!*at || *at == '\n' || (*at == '\\' && !at[1]))
        return FAIL(error, "a string or a [ is not closed");
    size_t digits = *at != '\\' ? 0 : at[1] == 'x' ? 2 : at[1] == 'u' ? 4 : at[1] == 'U' ? 8 : 0;
    if (digits > 0) {
        char hex[9] = {0};
        if (strspn(at + 2, "0123456789abcdefABCDEF") < digits)
            return FAIL(error, "\\%c needs %zu hex digits", at[1], digits);
        *code = (uint32_t)strtoul(memcpy(hex, at + 2, digits), NULL, 16);
        *text += 2 + digits;
        return *code <= LAST_CODE_POINT || FAIL(error, "\\U%s is no character", hex);
    }
    const char *letter = *at == '\\' ? strchr(letters, at[1]) : NULL;
    *text += *at == '\\' && (letter || !is_lark || at[1] == '"' || at[1] == '\\');
    *code = packed_next(text);
    *code = letter ? (uint32_t) "\n\r\t\f"[letter - letters] : *code;
    return true;
}

/* Frees the set. */
static bool add_set(const struct terminal_path *path, uint32_t source, struct charset *set, uint32_t target)
{
    charset_normalize(set);
    bool ok = spell_character(path->builder, path->rule, source, set, SPELL_PLAIN, false, target);
    free(set->items);
    return ok;
}

static bool read_string(const char **text, bool is_lark, struct id_list *codes, struct error *error)
{
    char quote = *(*text)++;
    for (uint32_t code; **text != quote; ARRAY_PUSH(codes, code))
        if (!read_character(text, is_lark, &code, error))
            return false;
    (*text)++;
    return true;
}

static bool add_range(const struct terminal_path *path, const char **text, struct id_list *codes)
{
    *text += strlen("..");
    bool ok = codes->count == 1 && **text == '"' && read_string(text, true, codes, error_of(path));
    if (!ok || codes->count != 2 || codes->items[0] > codes->items[1])
        return FAIL(error_of(path), "a range needs one character at each end, the lower one first");
    struct charset set = {0};
    charset_add(&set, codes->items[0], codes->items[1]);
    return add_set(path, path->source, &set, path->target);
}

static bool add_characters(const struct terminal_path *path, const struct id_list *codes, bool any_case)
{
    uint32_t node = path->source;
    bool ok = true;
    for (size_t i = 0; ok && i < codes->count; i++) {
        int32_t code = (int32_t)codes->items[i];
        int32_t cases[] = {code, any_case ? utf8proc_tolower(code) : code,
                           any_case ? utf8proc_toupper(code) : code};
        struct charset set = {0};
        for (size_t j = 0; j < COUNT_OF(cases); j++)
            charset_add(&set, (uint32_t)cases[j], (uint32_t)cases[j]);
        uint32_t next = rule_add_node(path->rule);
        ok = add_set(path, node, &set, next);
        node = next;
    }
    rule_add_empty(path->rule, node, path->target);
    return ok;
}

bool ebnf_add_string(const struct terminal_path *path, const char **text, bool is_lark)
{
    struct id_list codes = {0};
    bool ok = read_string(text, is_lark, &codes, error_of(path));
    bool any_case = ok && is_lark && **text == 'i';
    *text += any_case;
    if (ok && is_lark && strncmp(*text, "..", 2) == 0)
        ok = add_range(path, text, &codes);
    else
        ok = ok && add_characters(path, &codes, any_case);
    free(codes.items);
    return ok;
}

bool ebnf_add_class(const struct terminal_path *path, const char **text)
{
    struct charset set = {0};
    bool is_dot = *(*text)++ == '.';
    bool inverted = is_dot || **text == '^';
    *text += inverted && !is_dot;
    bool ok = true;
    while (ok && !is_dot && **text != ']') {
        uint32_t first = 0;
        ok = read_character(text, false, &first, error_of(path));
        uint32_t last = first;
        if (ok && **text == '-' && (*text)[1] != ']') {
            (*text)++;
            ok = read_character(text, false, &last, error_of(path)) &&
                 (first <= last || FAIL(error_of(path), "a range in [ ] runs backwards"));
        }
        if (ok)
            charset_add(&set, first, last);
    }
    *text += ok && !is_dot;
    if (inverted)
        charset_invert(&set);
    return add_set(path, path->source, &set, path->target) && ok;
}

static bool add_pattern(const struct terminal_path *path, const char *pattern)
{
    struct dfa dfa = {0};
    bool ok = regex_compile(&dfa, pattern, REGEX_WHOLE, REGEX_NARROW, path->builder->budget) &&
              spell_texts(path->builder, path->rule, path->source, &dfa, SPELL_PLAIN, false, path->target);
    dfa_free(&dfa);
    return ok;
}

bool ebnf_add_regex(const struct terminal_path *path, const char **text)
{
    const char *start = *text + 1;
    const char *end = start;
    while (*end && *end != '/' && *end != '\n')
        end += *end == '\\' && end[1] ? 2 : 1;
    if (*end != '/')
        return FAIL(error_of(path), "a regular expression is not closed");
    if (isalpha((unsigned char)end[1]))
        return FAIL(error_of(path), "the flag %c of a regular expression is not supported", end[1]);
    *text = end + 1;
    struct buffer pattern = {0};
    buffer_append(&pattern, start, (size_t)(end - start));
    bool ok = add_pattern(path, pattern.data);
    buffer_free(&pattern);
    return ok;
}

bool ebnf_add_common(const struct terminal_path *path, const char *name, size_t length)
{
    for (size_t i = 0; i < COUNT_OF(common_terminals); i++)
        if (strlen(common_terminals[i][0]) == length && memcmp(common_terminals[i][0], name, length) == 0)
            return add_pattern(path, common_terminals[i][1]);
    return FAIL(error_of(path), "common.%.*s cannot be imported; define it in the grammar", (int)length,
                name);
}
