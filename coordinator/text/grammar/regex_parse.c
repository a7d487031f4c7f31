#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "coordinator/text/grammar/regex_syntax.h"

#define MAX_GROUP_DEPTH 64
#define MAX_REPEATS 100000

struct parser {
    struct regex_tree *tree;
    const char *at;
    enum regex_reading reading;
    int depth;
    struct budget *budget;
};

/* The characters that a class or an escape stands for, in ECMAScript and in Python. */
struct class
{
    struct charset ecmascript;
    struct charset python;
};

static bool take(struct parser *parser, const char *text)
{
    bool found = strncmp(parser->at, text, strlen(text)) == 0;
    parser->at += found ? strlen(text) : 0;
    return found;
}

static bool refuse(const struct parser *parser, const char *problem)
{
    return FAIL(parser->budget->error, "%s", problem);
}

static int32_t add_term(struct parser *parser, enum term_kind kind)
{
    ARRAY_PUSH(&parser->tree->terms, (struct term){.kind = kind, .last_child = NO_TERM, .previous = NO_TERM});
    return (int32_t)parser->tree->terms.count - 1;
}

static void adopt(struct parser *parser, int32_t parent, int32_t child)
{
    struct term *terms = parser->tree->terms.items;
    terms[child].previous = terms[parent].last_child;
    terms[parent].last_child = child;
}

static int32_t add_repeat(struct parser *parser, int32_t child, int32_t least, int32_t most)
{
    int32_t repeat = add_term(parser, TERM_REPEAT);
    parser->tree->terms.items[repeat].least = least;
    parser->tree->terms.items[repeat].most = most;
    adopt(parser, repeat, child);
    return repeat;
}

static void class_add(struct class *class, uint32_t first, uint32_t last)
{
    charset_add(&class->ecmascript, first, last);
    charset_add(&class->python, first, last);
}

static void class_invert(struct class *class)
{
    charset_invert(&class->ecmascript);
    charset_invert(&class->python);
}

static void class_free(struct class *class)
{
    free(class->ecmascript.items);
    free(class->python.items);
}

/* `letter` is d, s or w. */
static void class_add_shorthand(struct class *class, char letter)
{
    if (letter == 's') {
        class_add(class, '\t', '\r');
        charset_add_category(&class->ecmascript, "Z", 1);
        charset_add(&class->ecmascript, 0xFEFF, 0xFEFF);
        charset_add_category(&class->python, "Z", 1);
        charset_add(&class->python, 0x1C, 0x1F);
        charset_add(&class->python, 0x85, 0x85);
        return;
    }
    class_add(class, '0', '9');
    charset_add_category(&class->python, "Nd", 2);
    if (letter == 'w') {
        class_add(class, 'a', 'z');
        class_add(class, 'A', 'Z');
        class_add(class, '_', '_');
        charset_add_category(&class->python, "L", 1);
        charset_add_category(&class->python, "N", 1);
    }
}

static bool parse_category(struct parser *parser, struct class *class)
{
    bool braces = take(parser, "{");
    size_t length = braces ? strcspn(parser->at, "}") : strnlen(parser->at, 1);
    if ((braces && !parser->at[length]) || !charset_add_category(&class->ecmascript, parser->at, length))
        return refuse(parser, "\\p takes only a general category, such as \\p{L} or \\p{Nd}");
    charset_add_all(&class->python, &class->ecmascript);
    parser->at += length + braces;
    return true;
}

static bool at_named_class(const struct parser *parser)
{
    return parser->at[0] == '\\' && parser->at[1] && strchr("dDsSwWpP", parser->at[1]);
}

static bool parse_named_class(struct parser *parser, struct class *class)
{
    unsigned char letter = (unsigned char)parser->at[1];
    parser->at += 2;
    struct class named = {0};
    bool ok = true;
    if (tolower(letter) == 'p')
        ok = parse_category(parser, &named);
    else
        class_add_shorthand(&named, (char)tolower(letter));
    if (isupper(letter))
        class_invert(&named);
    charset_add_all(&class->ecmascript, &named.ecmascript);
    charset_add_all(&class->python, &named.python);
    ok = ok && budget_spend(parser->budget, 4000 + 40 * named.python.count);
    class_free(&named);
    return ok;
}

/* `digits` is 0 for any number of them up to a closing brace. */
static bool parse_hex(struct parser *parser, size_t digits, uint32_t *code)
{
    size_t found = strspn(parser->at, "0123456789abcdefABCDEF");
    size_t length = digits ? digits : found;
    char text[9] = {0};
    if (found < length || length == 0 || length >= sizeof text)
        return refuse(parser, "an escape lacks its hex digits");
    *code = (uint32_t)strtoul(memcpy(text, parser->at, length), NULL, 16);
    parser->at += length;
    return ((digits || take(parser, "}")) && *code <= LAST_CODE_POINT) ||
           refuse(parser, "an escape names no character");
}

static bool parse_unicode_escape(struct parser *parser, uint32_t *code)
{
    uint32_t low;
    if (!parse_hex(parser, take(parser, "{") ? 0 : 4, code))
        return false;
    if ((*code & ~0x3FFU) != 0xD800 || !take(parser, "\\u"))
        return true;
    if (!parse_hex(parser, 4, &low) || (low & ~0x3FFU) != 0xDC00)
        return refuse(parser, "a surrogate lacks its other half");
    *code = 0x10000 + ((*code & 0x3FF) << 10 | (low & 0x3FF));
    return true;
}

static bool parse_character(struct parser *parser, uint32_t *code)
{
    static const char letters[] = "tnvfr";
    bool escaped = take(parser, "\\");
    if (!*parser->at)
        return refuse(parser, escaped ? "it ends with a backslash" : "a [ is not closed");
    *code = packed_next(&parser->at);
    if (!escaped || *code > 127 || !isalnum((int)*code))
        return true;
    if (*code == 'u')
        return parse_unicode_escape(parser, code);
    if (*code == 'x' || *code == 'U')
        return parse_hex(parser, take(parser, "{") ? 0 : *code == 'x' ? 2 : 8, code);
    if (strchr(letters, (int)*code)) {
        *code = '\t' + (uint32_t)(strchr(letters, (int)*code) - letters);
        return true;
    }
    if (*code == '0' && !isdigit((unsigned char)*parser->at)) {
        *code = 0;
        return true;
    }
    return FAIL(parser->budget->error, "%s \\%c is not supported",
                isdigit((int)*code) || *code == 'k' ? "the back reference"
                : tolower((int)*code) == 'b'        ? "the word boundary"
                                                    : "the escape",
                (char)*code);
}

static bool parse_range(struct parser *parser, struct class *class)
{
    uint32_t first;
    if (!parse_character(parser, &first))
        return false;
    uint32_t last = first;
    if (parser->at[0] == '-' && parser->at[1] != ']' && take(parser, "-") && !parse_character(parser, &last))
        return false;
    if (last < first)
        return refuse(parser, "a range in [] runs backwards");
    class_add(class, first, last);
    return budget_spend(parser->budget, 40);
}

static bool parse_brackets(struct parser *parser, struct class *class)
{
    bool negated = take(parser, "^");
    if (*parser->at == ']')
        return refuse(parser, "a class is empty, or begins with a ] that needs a backslash");
    while (!take(parser, "]")) {
        if (take(parser, "[:"))
            return refuse(parser, "classes such as [:alpha:] are not supported");
        if (!(at_named_class(parser) ? parse_named_class : parse_range)(parser, class))
            return false;
    }
    if (negated)
        class_invert(class);
    return true;
}

static bool parse_class(struct parser *parser, struct class *class)
{
    uint32_t code;
    if (take(parser, "["))
        return parse_brackets(parser, class);
    if (at_named_class(parser))
        return parse_named_class(parser, class);
    if (take(parser, ".")) {
        class_add(class, '\n', '\n');
        charset_add(&class->ecmascript, '\r', '\r');
        charset_add(&class->ecmascript, 0x2028, 0x2029);
        class_invert(class);
        return true;
    }
    if (!parse_character(parser, &code))
        return false;
    class_add(class, code, code);
    return true;
}

static bool parse_set(struct parser *parser, int32_t *term)
{
    struct class class = {0};
    bool ok = parse_class(parser, &class);
    if (parser->reading == REGEX_NARROW)
        charset_intersect(&class.ecmascript, &class.python);
    else
        charset_add_all(&class.ecmascript, &class.python);
    charset_normalize(&class.ecmascript);
    *term = add_term(parser, TERM_SET);
    parser->tree->terms.items[*term].set = class.ecmascript;
    free(class.python.items);
    return ok;
}

static bool parse_choice(struct parser *parser, int32_t *choice);

static bool parse_group_body(struct parser *parser, int32_t *term)
{
    if (++parser->depth > MAX_GROUP_DEPTH)
        return FAIL(parser->budget->error, "groups are nested more than %d deep", MAX_GROUP_DEPTH);
    bool ok = parse_choice(parser, term) && (take(parser, ")") || refuse(parser, "a ( is not closed"));
    parser->depth--;
    return ok;
}

static bool parse_group(struct parser *parser, int32_t *term)
{
    if (take(parser, "?=") || take(parser, "?!"))
        return refuse(parser, "a lookahead is supported only at the start, after ^");
    if (take(parser, "?<=") || take(parser, "?<!"))
        return refuse(parser, "a lookbehind is not supported");
    if (take(parser, "?P<") || take(parser, "?<")) {
        parser->at += strcspn(parser->at, ">)");
        if (!take(parser, ">"))
            return refuse(parser, "a group's name is not closed");
    } else if (!take(parser, "?:") && *parser->at == '?') {
        return refuse(parser, "flags and special groups, such as (?i), are not supported");
    }
    return parse_group_body(parser, term);
}

/* Python's $ also matches before a last line break. */
static int32_t add_dollar(struct parser *parser)
{
    int32_t sequence = add_term(parser, TERM_SEQUENCE);
    if (parser->reading == REGEX_WIDE) {
        int32_t line_break = add_term(parser, TERM_SET);
        charset_add(&parser->tree->terms.items[line_break].set, '\n', '\n');
        adopt(parser, sequence, add_repeat(parser, line_break, 0, 1));
    }
    adopt(parser, sequence, add_term(parser, TERM_END));
    return sequence;
}

/* A brace that starts no count is an ordinary character. */
static bool take_count(struct parser *parser, long *least, long *most)
{
    static const char digits[] = "0123456789";
    if (*parser->at != '{')
        return false;
    const char *first = parser->at + 1;
    const char *comma = first + strspn(first, digits);
    const char *second = *comma == ',' ? comma + 1 : first;
    const char *brace = second + strspn(second, digits);
    if (*brace != '}' || brace == first)
        return false;
    *least = strtol(first, NULL, 10);
    *most = brace > second ? strtol(second, NULL, 10) : REGEX_UNBOUNDED;
    parser->at = brace + 1;
    return true;
}

static bool take_quantifier(struct parser *parser, long *least, long *most)
{
    *least = *parser->at == '+';
    *most = *parser->at == '?' ? 1 : REGEX_UNBOUNDED;
    return take(parser, "*") || take(parser, "+") || take(parser, "?") || take_count(parser, least, most);
}

static bool parse_piece(struct parser *parser, int32_t *term)
{
    long least;
    long most;
    if (take_quantifier(parser, &least, &most))
        return refuse(parser, "a quantifier has nothing to repeat, or is possessive");
    if (take(parser, "^") || take(parser, "\\A"))
        *term = add_term(parser, TERM_START);
    else if (take(parser, "\\Z") || take(parser, "\\z"))
        *term = add_term(parser, TERM_END);
    else if (take(parser, "$"))
        *term = add_dollar(parser);
    else if (!(take(parser, "(") ? parse_group : parse_set)(parser, term))
        return false;

    if (!take_quantifier(parser, &least, &most))
        return true;
    take(parser, "?"); /* laziness does not change which texts match */
    if (least > MAX_REPEATS || most > MAX_REPEATS)
        return FAIL(parser->budget->error, "a repeat count is over the limit of %d", MAX_REPEATS);
    *term = add_repeat(parser, *term, (int32_t)least, (int32_t)most);
    return most == REGEX_UNBOUNDED || least <= most || refuse(parser, "a repeat count runs backwards");
}

static bool parse_choice(struct parser *parser, int32_t *choice)
{
    *choice = add_term(parser, TERM_CHOICE);
    do {
        int32_t sequence = add_term(parser, TERM_SEQUENCE);
        adopt(parser, *choice, sequence);
        while (*parser->at && *parser->at != '|' && *parser->at != ')') {
            int32_t piece;
            if (!budget_spend(parser->budget, 100) || !parse_piece(parser, &piece))
                return false;
            adopt(parser, sequence, piece);
        }
    } while (take(parser, "|") && budget_spend(parser->budget, 100));
    return budget_spend(parser->budget, 0);
}

static bool at_lookahead(const char *at)
{
    return strncmp(at, "(?=", 3) == 0 || strncmp(at, "(?!", 3) == 0;
}

static bool parse_lookaheads(struct parser *parser)
{
    enum regex_reading reading = parser->reading;
    while (at_lookahead(parser->at)) {
        struct lookahead lookahead = {.negative = parser->at[2] == '!'};
        parser->at += 3;
        parser->reading = lookahead.negative == (reading == REGEX_NARROW) ? REGEX_WIDE : REGEX_NARROW;
        if (!parse_group_body(parser, &lookahead.term))
            return false;
        ARRAY_PUSH(&parser->tree->lookaheads, lookahead);
    }
    parser->reading = reading;
    return true;
}

bool regex_parse(struct regex_tree *tree, const char *pattern, enum regex_extent extent,
                 enum regex_reading reading, struct budget *budget)
{
    *tree = (struct regex_tree){0};
    struct parser parser = {tree, pattern, reading, 0, budget};
    bool looks_ahead = *pattern == '^' ? at_lookahead(pattern + 1) && take(&parser, "^")
                                       : extent == REGEX_WHOLE && at_lookahead(pattern);
    if ((looks_ahead && !parse_lookaheads(&parser)) || !parse_choice(&parser, &tree->root))
        return false;
    if (*parser.at)
        return refuse(&parser, "a ) has no (");
    if (!looks_ahead)
        return true;

    int32_t body = tree->terms.items[tree->root].last_child;
    if (tree->terms.items[body].previous != NO_TERM)
        return refuse(&parser, "after a lookahead, alternatives must be inside a group");
    tree->root = add_term(&parser, TERM_SEQUENCE);
    adopt(&parser, tree->root, add_term(&parser, TERM_START));
    adopt(&parser, tree->root, body);
    return true;
}

void regex_tree_free(struct regex_tree *tree)
{
    for (size_t i = 0; i < tree->terms.count; i++)
        free(tree->terms.items[i].set.items);
    free(tree->terms.items);
    free(tree->lookaheads.items);
}
