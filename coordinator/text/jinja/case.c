/* Python's character classes and case mappings, from utf8proc's tables. utf8proc has only the one-to-one
 * mappings; those that expand (ß to SS) are derived from case folding. */
#include <utf8proc.h>

#include "base/memory.h"
#include "coordinator/text/jinja/text.h"

enum {
    CAPITAL_I_WITH_DOT = 0x130,
    COMBINING_IOTA = 0x345,
    CAPITAL_SIGMA = 0x3A3,
    SMALL_IOTA = 0x3B9,
    FINAL_SIGMA = 0x3C2,
};

static bool in_categories(int32_t code, utf8proc_category_t first, utf8proc_category_t last)
{
    utf8proc_category_t category = utf8proc_category(code);
    return category >= first && category <= last;
}

bool jinja_is_letter(int32_t code)
{
    return in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
}

bool jinja_is_decimal(int32_t code)
{
    return utf8proc_category(code) == UTF8PROC_CATEGORY_ND;
}

/* Also the raised, lowered and circled forms of one digit. */
bool jinja_is_digit(int32_t code)
{
    int32_t plain[1];
    return jinja_is_decimal(code) ||
           (utf8proc_category(code) == UTF8PROC_CATEGORY_NO &&
            utf8proc_decompose_char(code, plain, 1, UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT, NULL) == 1 &&
            jinja_is_decimal(plain[0]));
}

bool jinja_is_alphanumeric(int32_t code)
{
    return jinja_is_letter(code) || in_categories(code, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

bool jinja_is_printable(int32_t code)
{
    return code == ' ' || in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

static bool is_title(int32_t code)
{
    return utf8proc_category(code) == UTF8PROC_CATEGORY_LT;
}

static bool is_lower(int32_t code)
{
    return utf8proc_category(code) == UTF8PROC_CATEGORY_LL || utf8proc_islower(code);
}

static bool is_upper(int32_t code)
{
    return utf8proc_category(code) == UTF8PROC_CATEGORY_LU || utf8proc_isupper(code);
}

static bool is_cased(int32_t code)
{
    return is_lower(code) || is_upper(code) || is_title(code);
}

static bool is_case_ignorable(int32_t code)
{
    utf8proc_category_t category = utf8proc_category(code);
    return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_ME ||
           category == UTF8PROC_CATEGORY_CF || category == UTF8PROC_CATEGORY_LM ||
           category == UTF8PROC_CATEGORY_SK || code == '\'' || code == '.' || code == ':' || code == 0xB7 ||
           code == 0x2018 || code == 0x2019;
}

/* Whether the character between these offsets follows a cased letter and precedes none. */
static bool ends_word(struct text text, size_t start, size_t end)
{
    int32_t before = '.';
    int32_t after = '.';
    while (start > 0 && is_case_ignorable(before))
        before = jinja_previous_code(text, &start);
    while (end < text.length && is_case_ignorable(after))
        after = jinja_next_code(text, &end);
    return is_cased(before) && !is_cased(after);
}

struct folded {
    int32_t codes[4];
    utf8proc_ssize_t count;
};

static struct folded fold(int32_t code)
{
    struct folded folded;
    folded.count =
        utf8proc_decompose_char(code, folded.codes, COUNT_OF(folded.codes), UTF8PROC_CASEFOLD, NULL);
    return folded;
}

static void append_upper(struct context *context, struct text *out, int32_t code)
{
    struct folded folded = fold(code);
    if (folded.count == 1 || is_upper(code))
        folded = (struct folded){{code}, 1};
    for (int i = 0; i < folded.count; i++)
        jinja_append_code(context, out, utf8proc_toupper(folded.codes[i]));
}

static void append_title(struct context *context, struct text *out, int32_t code)
{
    struct folded folded = fold(code);
    if (folded.count == 1 || !is_lower(code) || is_title(utf8proc_totitle(code))) {
        jinja_append_code(context, out, utf8proc_totitle(code));
        return;
    }
    bool started = false;
    for (int i = 0; i < folded.count; i++) {
        int32_t part = folded.codes[i];
        jinja_append_code(context, out,
                          !started             ? utf8proc_totitle(part)
                          : part == SMALL_IOTA ? COMBINING_IOTA
                                               : part);
        started |= utf8proc_category(part) == UTF8PROC_CATEGORY_LL;
    }
}

/* Which of lower, upper, title and fold `target` asks for at this character. */
static enum letter_case case_at(enum letter_case target, int32_t code, bool first, bool after_cased)
{
    switch (target) {
    case CASE_CAPITALIZE:
        return first ? CASE_TITLE : CASE_LOWER;
    case CASE_TITLE:
        return after_cased ? CASE_LOWER : CASE_TITLE;
    case CASE_SWAP:
        return is_upper(code) ? CASE_LOWER : is_title(code) ? CASE_TITLE : CASE_UPPER;
    default:
        return target;
    }
}

struct text jinja_change_case(struct context *context, struct text text, enum letter_case target)
{
    jinja_spend(context, text.length);
    struct text out = TEXT("");
    bool after_cased = false;
    for (size_t at = 0; at < text.length;) {
        size_t start = at;
        int32_t code = jinja_next_code(text, &at);
        enum letter_case wanted = case_at(target, code, start == 0, after_cased);
        after_cased = target == CASE_TITLE && is_cased(code);
        if (wanted == CASE_UPPER) {
            append_upper(context, &out, code);
        } else if (wanted == CASE_TITLE) {
            append_title(context, &out, code);
        } else if (wanted == CASE_FOLD || code == CAPITAL_I_WITH_DOT) {
            struct folded folded = fold(code);
            for (int i = 0; i < folded.count; i++)
                jinja_append_code(context, &out, folded.codes[i]);
        } else {
            bool final = code == CAPITAL_SIGMA && ends_word(text, start, at);
            jinja_append_code(context, &out, final ? FINAL_SIGMA : utf8proc_tolower(code));
        }
    }
    return out;
}

bool jinja_has_case(struct context *context, struct text text, enum letter_case wanted)
{
    jinja_spend(context, text.length);
    bool any = false;
    for (size_t at = 0; at < text.length;) {
        int32_t code = jinja_next_code(text, &at);
        if (wanted == CASE_LOWER ? is_lower(code) : is_upper(code))
            any = true;
        else if (is_cased(code))
            return false;
    }
    return any;
}
