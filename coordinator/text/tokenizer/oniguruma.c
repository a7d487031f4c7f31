/* A recursive descent that writes as it reads. Only syntax that it knows gets through, and every literal is
 * written as a code point, so nothing can take on a meaning by accident. */
#include "coordinator/text/tokenizer/oniguruma.h"

#include <ctype.h>
#include <strings.h>

#include "base/memory.h"

#define MAX_DEPTH 64
#define ANY_CHARACTER "(?s:.)"
#define ENCLOSED_LETTERS "\\x{24B6}-\\x{24E9}\\x{1F130}-\\x{1F149}\\x{1F150}-\\x{1F169}\\x{1F170}-\\x{1F189}"
#define SPACE "\\t-\\r\\x{85}\\p{Z}" /* PCRE2 would add U+180E */
#define WORD "\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}" ENCLOSED_LETTERS
/* Outside brackets, Oniguruma also counts Latin-1's superscripts and fractions as word characters. */
#define BARE_WORD WORD "\\x{B2}\\x{B3}\\x{B9}\\x{BC}-\\x{BE}"
#define IS_WORD "[" BARE_WORD "]"

/* Sets that go by a name, in \p{name} and [[:name:]], and some by a letter after a backslash. */
static const struct named_set {
    const char *name;
    char letter;
    const char *members;
} named_sets[] = {
    {"space", 's', SPACE},           {"word", 'w', WORD},
    {"digit", 'd', "\\p{Nd}"},       {"xdigit", 'h', "0-9A-Fa-f"},
    {"alpha", 0, "\\p{Alphabetic}"}, {"alnum", 0, "\\p{Alphabetic}\\p{Nd}"},
    {"upper", 0, "\\p{Uppercase}"},  {"lower", 0, "\\p{Lowercase}"},
    {"blank", 0, "\\t\\p{Zs}"},      {"cntrl", 0, "\\p{Cc}"},
    {"ascii", 0, "\\x{0}-\\x{7F}"},  {"letter", 0, "\\p{L}"},
    {"mark", 0, "\\p{M}"},           {"number", 0, "\\p{N}"},
    {"punctuation", 0, "\\p{P}"},    {"symbol", 0, "\\p{S}"},
};

/* When case is ignored, Oniguruma lets one character match the two letters that it folds to. */
static const struct {
    const char *letters;
    const char *pattern;
} ligatures[] = {
    {"ss", "(?:ss|\\x{DF})"},   {"st", "(?:st|[\\x{FB05}\\x{FB06}])"},
    {"ff", "(?:ff|\\x{FB00})"}, {"fi", "(?:fi|\\x{FB01})"},
    {"fl", "(?:fl|\\x{FB02})"},
};

struct parser {
    struct slice source;
    size_t at;
    int depth;
    struct error *error;
};

/* A set of characters: those in `members`, and those that one of the `others` matches. */
struct set {
    struct buffer members; /* what goes between brackets */
    struct buffer others;  /* patterns, each followed by | */
};

static bool at_end(const struct parser *parser)
{
    return parser->at == parser->source.length;
}

/* A byte further on, or 0 past the end. */
static int peek(const struct parser *parser, size_t ahead)
{
    size_t at = parser->at + ahead;
    return at < parser->source.length ? (unsigned char)parser->source.data[at] : 0;
}

static bool is_one_of(int byte, const char *bytes)
{
    return byte != 0 && strchr(bytes, byte);
}

static bool take(struct parser *parser, const char *text)
{
    struct slice rest = slice_part(parser->source, parser->at, parser->source.length);
    if (!slice_starts_with(rest, (struct slice){text, strlen(text)}))
        return false;
    parser->at += strlen(text);
    return true;
}

static bool refuse(const struct parser *parser, const char *what)
{
    return FAIL(parser->error, "%s near byte %zu is not supported", what, parser->at);
}

static void write_set(const struct set *set, bool negated, struct buffer *out)
{
    if (set->others.length == 0) {
        buffer_printf(out, "[%s%s]", negated ? "^" : "", buffer_text(&set->members));
        return;
    }
    buffer_append_string(out, negated ? "(?:(?!" : "(?>");
    buffer_append(out, set->others.data, set->others.length - (set->members.length == 0));
    if (set->members.length > 0)
        buffer_printf(out, "[%s]", set->members.data);
    buffer_append_string(out, negated ? ")" ANY_CHARACTER ")" : ")");
}

static void free_set(struct set *set)
{
    buffer_free(&set->members);
    buffer_free(&set->others);
}

static void add_members(struct set *set, const char *members, bool negated)
{
    if (negated)
        buffer_printf(&set->others, "[^%s]|", members);
    else
        buffer_append_string(&set->members, members);
}

/* Reads a name up to `closer`, and adds the set that it stands for. */
static bool parse_named_set(struct parser *parser, const char *closer, bool negated, struct set *set)
{
    negated ^= take(parser, "^");
    const char *name = parser->source.data + parser->at;
    int length = 0;
    for (; isalpha(peek(parser, 0)) || peek(parser, 0) == '_'; parser->at++)
        length++;
    if (length == 0 || !take(parser, closer))
        return refuse(parser, "the name of a class");
    for (size_t i = 0; i < COUNT_OF(named_sets); i++) {
        if (strncasecmp(named_sets[i].name, name, (size_t)length) == 0 && !named_sets[i].name[length]) {
            add_members(set, named_sets[i].members, negated);
            return true;
        }
    }
    if (*closer == ':')
        return refuse(parser, "the POSIX class");
    /* A bare script name would give PCRE2's wider "script extensions". */
    bool category = length <= 2 && is_one_of(toupper((unsigned char)*name), "CLMNPSZ");
    buffer_printf(&set->members, "\\%c{%s%.*s}", negated ? 'P' : 'p', category ? "" : "sc:", length, name);
    return true;
}

static bool at_set_escape(const struct parser *parser)
{
    return peek(parser, 0) == '\\' && is_one_of(peek(parser, 1), "sSwWdDhHpP");
}

static bool parse_set_escape(struct parser *parser, struct set *set)
{
    int letter = peek(parser, 1);
    bool negated = isupper(letter);
    parser->at += 2;
    for (size_t i = 0; i < COUNT_OF(named_sets); i++) {
        if (named_sets[i].letter == tolower(letter)) {
            add_members(set, named_sets[i].members, negated);
            return true;
        }
    }
    return take(parser, "{") ? parse_named_set(parser, "}", negated, set) : refuse(parser, "\\p without {");
}

static bool parse_hexadecimal(struct parser *parser, int fewest, int most, int32_t *code)
{
    int digits = 0;
    for (*code = 0; digits < most && isxdigit(peek(parser, 0)); digits++, parser->at++) {
        int digit = tolower(peek(parser, 0));
        *code = *code * 16 + (isdigit(digit) ? digit - '0' : digit - 'a' + 10);
    }
    return digits >= fewest;
}

/* Reads one character, plain or escaped. */
static bool parse_character(struct parser *parser, int32_t *code)
{
    static const char letters[] = "tnvfrae";
    static const char controls[] = "\t\n\v\f\r\a\x1B";
    bool escaped = take(parser, "\\");
    if (at_end(parser))
        return FAIL(parser->error, "it ends too early");
    *code = slice_next(parser->source, &parser->at);
    if (!escaped || *code >= 0x80 || !isalnum(*code))
        return true;
    if (is_one_of(*code, letters)) {
        *code = (unsigned char)controls[strchr(letters, *code) - letters];
        return true;
    }
    bool ok = false;
    if (*code == 'u')
        ok = parse_hexadecimal(parser, 4, 4, code);
    else if (*code == 'x' && take(parser, "{"))
        ok = parse_hexadecimal(parser, 1, 7, code) && take(parser, "}");
    else if (*code == 'x') /* from 80 up, this is one byte of a character */
        ok = parse_hexadecimal(parser, 1, 2, code) && *code < 0x80;
    return ok || refuse(parser, "the escape");
}

static bool parse_range(struct parser *parser, struct set *set)
{
    int32_t code;
    if (!parse_character(parser, &code))
        return false;
    buffer_printf(&set->members, "\\x{%X}", (unsigned)code);
    if (peek(parser, 0) != '-' || peek(parser, 1) == ']')
        return true;
    parser->at++;
    if (peek(parser, 0) == '[' || (peek(parser, 0) == '&' && peek(parser, 1) == '&'))
        return refuse(parser, "a range that ends in a class");
    if (!parse_character(parser, &code))
        return false;
    buffer_printf(&set->members, "-\\x{%X}", (unsigned)code);
    return true;
}

static bool parse_brackets(struct parser *parser, struct buffer *out);

/* Reads up to the closing bracket or the next &&. A bracket that comes `first` is a member. */
static bool parse_members(struct parser *parser, bool first, struct set *set)
{
    for (; first || (peek(parser, 0) != ']' && (peek(parser, 0) != '&' || peek(parser, 1) != '&'));
         first = false) {
        bool ok;
        if (take(parser, "[:")) {
            ok = parse_named_set(parser, ":]", false, set);
        } else if (take(parser, "[")) {
            ok = parse_brackets(parser, &set->others);
            buffer_append_byte(&set->others, '|');
        } else {
            ok = at_set_escape(parser) ? parse_set_escape(parser, set) : parse_range(parser, set);
        }
        if (!ok)
            return false;
    }
    return set->members.length + set->others.length > 0 || refuse(parser, "an empty class");
}

/* Reads what follows an opening bracket. An intersection becomes look-aheads before its last operand. */
static bool parse_brackets(struct parser *parser, struct buffer *out)
{
    if (++parser->depth > MAX_DEPTH)
        return refuse(parser, "such deep nesting");
    bool negated = take(parser, "^");
    struct set set = {0};
    struct set intersection = {0};
    bool ok = parse_members(parser, true, &set);
    while (ok && take(parser, "&&")) {
        buffer_append_string(&intersection.others, "(?=");
        write_set(&set, false, &intersection.others);
        buffer_append_byte(&intersection.others, ')');
        free_set(&set);
        ok = parse_members(parser, false, &set);
    }
    if (intersection.others.length > 0) {
        write_set(&set, false, &intersection.others);
        buffer_append_byte(&intersection.others, '|');
    }
    write_set(intersection.others.length > 0 ? &intersection : &set, negated, out);
    free_set(&set);
    free_set(&intersection);
    parser->depth--;
    return ok && take(parser, "]");
}

/* The length of the {n}, {n,}, {n,m} or {,m} that starts `ahead` bytes on, or 0: other braces are literal. */
static size_t interval_length(const struct parser *parser, size_t ahead)
{
    size_t length = 1;
    int commas = 0;
    if (peek(parser, ahead) != '{')
        return 0;
    for (; is_one_of(peek(parser, ahead + length), "0123456789,"); length++)
        commas += peek(parser, ahead + length) == ',';
    return peek(parser, ahead + length) == '}' && commas <= 1 && length > 1U + commas ? length + 1 : 0;
}

static bool at_quantifier(const struct parser *parser, size_t ahead)
{
    return is_one_of(peek(parser, ahead), "?*+") || interval_length(parser, ahead) > 0;
}

/* A + after braces is another quantifier, and so is a ? after {n}. */
static void parse_quantifier(struct parser *parser, struct buffer *out)
{
    const char *text = parser->source.data + parser->at;
    size_t length = interval_length(parser, 0);
    const char *modifiers = length == 0 ? "?+" : memchr(text, ',', length) ? "?" : "";
    buffer_append_byte(out, *text);
    if (length > 0)
        buffer_printf(out, "%s%.*s", text[1] == ',' ? "0" : "", (int)length - 1, text + 1);
    parser->at += length > 0 ? length : 1;
    if (is_one_of(peek(parser, 0), modifiers))
        buffer_append_byte(out, parser->source.data[parser->at++]);
}

static bool parse_alternatives(struct parser *parser, bool ignore_case, struct buffer *out);

/* Reads what follows an opening parenthesis. */
static bool parse_group(struct parser *parser, bool ignore_case, struct buffer *out)
{
    static const char *const kinds[] = {"?=", "?!", "?<=", "?<!", "?>"};
    buffer_append_byte(out, '(');
    size_t kind = 0;
    while (kind < COUNT_OF(kinds) && !take(parser, kinds[kind]))
        kind++;
    if (kind < COUNT_OF(kinds)) {
        buffer_append_string(out, kinds[kind]);
    } else if (take(parser, "?")) {
        buffer_append_byte(out, '?');
        for (bool on = true; is_one_of(peek(parser, 0), "im-"); parser->at++) {
            int option = peek(parser, 0);
            on &= option != '-';
            ignore_case = option == 'i' ? on : ignore_case;
            buffer_append_byte(out, option == 'm' ? 's' : (char)option);
        }
        buffer_append_byte(out, ':');
        if (take(parser, ")")) { /* the options cover the rest of the enclosing group, as one unit */
            bool ok = parse_alternatives(parser, ignore_case, out);
            buffer_append_byte(out, ')');
            return ok;
        }
        if (!take(parser, ":"))
            return refuse(parser, "the kind of group");
    }
    if (!parse_alternatives(parser, ignore_case, out))
        return false;
    buffer_append_byte(out, ')');
    return take(parser, ")") || FAIL(parser->error, "a parenthesis is not closed");
}

static bool parse_ligature(struct parser *parser, struct buffer *out)
{
    for (size_t i = 0; i < COUNT_OF(ligatures); i++) {
        if (tolower(peek(parser, 0)) == ligatures[i].letters[0] &&
            tolower(peek(parser, 1)) == ligatures[i].letters[1] && !at_quantifier(parser, 2)) {
            buffer_append_string(out, ligatures[i].pattern);
            parser->at += 2;
            return true;
        }
    }
    return false;
}

static bool parse_atom(struct parser *parser, bool ignore_case, struct buffer *out)
{
    static const char *const fixed[][2] = {
        {".", "."},
        {"^", "^"},
        {"$", "$"},
        {"\\A", "\\A"},
        {"\\z", "\\z"},
        {"\\Z", "\\Z"},
        {"\\G", "\\G"},
        {"\\R", "\\R"},
        {"\\w", IS_WORD},
        {"\\W", "[^" BARE_WORD "]"},
        {"\\b", "(?(?<=" IS_WORD ")(?!" IS_WORD ")|(?=" IS_WORD "))"},
        {"\\B", "(?(?<=" IS_WORD ")(?=" IS_WORD ")|(?!" IS_WORD "))"},
        {"\\p{Word}", IS_WORD},
        {"\\P{Word}", "[^" BARE_WORD "]"},
        {"\\s", "[" SPACE "]"},
        {"\\S", "[^" SPACE "]"},
    };
    for (size_t i = 0; i < COUNT_OF(fixed); i++) {
        if (take(parser, fixed[i][0])) {
            buffer_append_string(out, fixed[i][1]);
            return true;
        }
    }
    if (take(parser, "("))
        return parse_group(parser, ignore_case, out);
    if (take(parser, "["))
        return parse_brackets(parser, out);
    if (at_quantifier(parser, 0))
        return refuse(parser, "a quantifier with nothing to repeat");
    if (ignore_case && parse_ligature(parser, out))
        return true;
    if (peek(parser, 0) == '\\' && is_one_of(peek(parser, 1), "123456789") && !isdigit(peek(parser, 2))) {
        buffer_printf(out, "\\g{%c}", peek(parser, 1));
        parser->at += 2;
        return true;
    }
    if (at_set_escape(parser)) {
        struct set set = {0};
        bool ok = parse_set_escape(parser, &set);
        write_set(&set, false, out);
        free_set(&set);
        return ok;
    }
    int32_t code;
    if (!parse_character(parser, &code))
        return false;
    buffer_printf(out, "\\x{%X}", (unsigned)code);
    return true;
}

/* An atom and its quantifiers, each of which repeats all that comes before it. */
static bool parse_repeat(struct parser *parser, bool ignore_case, struct buffer *out)
{
    size_t start = out->length;
    if (!parse_atom(parser, ignore_case, out))
        return false;
    for (int count = 0; at_quantifier(parser, 0); count++) {
        if (count == MAX_DEPTH)
            return refuse(parser, "such deep nesting");
        if (count > 0) {
            size_t length = out->length - start;
            buffer_extend(out, 3);
            memmove(out->data + start + 3, out->data + start, length);
            for (size_t i = 0; i < 3; i++)
                out->data[start + i] = "(?:"[i];
            buffer_append_byte(out, ')');
        }
        parse_quantifier(parser, out);
    }
    return true;
}

/* Reads up to a closing parenthesis or the end. */
static bool parse_alternatives(struct parser *parser, bool ignore_case, struct buffer *out)
{
    if (++parser->depth > MAX_DEPTH)
        return refuse(parser, "such deep nesting");
    while (!at_end(parser) && peek(parser, 0) != ')') {
        if (take(parser, "|"))
            buffer_append_byte(out, '|');
        else if (!parse_repeat(parser, ignore_case, out))
            return false;
    }
    parser->depth--;
    return true;
}

bool oniguruma_translate(struct slice source, struct buffer *out, struct error *error)
{
    struct parser parser = {.source = source, .error = error};
    return parse_alternatives(&parser, false, out) &&
           (at_end(&parser) || FAIL(error, "the parenthesis at byte %zu closes nothing", parser.at));
}
