/* Cuts a template into tokens, and applies white space control with trim_blocks and lstrip_blocks on. */
#include <errno.h>
#include <stdlib.h>

#include "base/utf8.h"
#include "coordinator/text/jinja/syntax.h"

struct lexer {
    struct context *context;
    struct text source; /* has a terminator, so looking one byte ahead is safe */
    size_t at;
    struct token *tokens;
    size_t count;
    struct room *room;
};

static struct text rest_of(const struct lexer *lexer)
{
    return text_from(lexer->source, lexer->at);
}

static void move_to(struct lexer *lexer, size_t end)
{
    for (; lexer->at < end; lexer->at++)
        lexer->context->line += lexer->source.bytes[lexer->at] == '\n';
}

static struct token *add_token(struct lexer *lexer, enum token_kind kind, size_t length)
{
    size_t size = sizeof *lexer->tokens;
    lexer->tokens = jinja_extend(lexer->context, lexer->tokens, lexer->count * size, size, &lexer->room);
    struct token *token = &lexer->tokens[lexer->count++];
    *token = (struct token){
        .kind = kind, .line = lexer->context->line, .text = text_part(rest_of(lexer), 0, length)};
    move_to(lexer, lexer->at + length);
    return token;
}

static size_t after_space(const struct lexer *lexer, size_t at)
{
    struct text rest = jinja_strip(lexer->context, text_from(lexer->source, at), NULL, SIDE_LEFT);
    return lexer->source.length - rest.length;
}

static bool is_at(const struct lexer *lexer, size_t at, const char *word)
{
    return text_starts_with(text_from(lexer->source, at), text_of(word));
}

static bool is_control(char byte)
{
    return byte == '-' || byte == '+';
}

/* If `closer` is at `at`, with or without a - or + before it, returns the offset after it and after the white
 * space that it trims. Otherwise returns 0. */
static size_t after_closer(const struct lexer *lexer, size_t at, const char *closer)
{
    bool output = closer[0] == '}';
    if (is_at(lexer, at, "-") && is_at(lexer, at + 1, closer))
        return after_space(lexer, at + 3);
    if (is_at(lexer, at, "+") && is_at(lexer, at + 1, closer) && !output)
        return at + 3;
    if (is_at(lexer, at, closer))
        return at + 2 + (!output && is_at(lexer, at + 2, "\n"));
    return 0;
}

/* Adds the text up to the tag at `tag`, less the white space that the tag strips, and moves to the tag. */
static void add_text_before(struct lexer *lexer, size_t tag)
{
    struct text text = text_part(lexer->source, lexer->at, tag);
    char sign = lexer->source.bytes[tag + 2];
    if (sign == '-') {
        text = jinja_strip(lexer->context, text, NULL, SIDE_RIGHT);
    } else if (sign != '+' && !is_at(lexer, tag, "{{")) {
        const char *line_break = memrchr(text.bytes, '\n', text.length);
        size_t line = line_break ? (size_t)(line_break - text.bytes) + 1 : 0;
        bool starts_line = line_break || lexer->at == 0 || text.bytes[-1] == '\n';
        if (starts_line && jinja_strip(lexer->context, text_from(text, line), NULL, SIDE_RIGHT).length == 0)
            text.length = line;
    }
    if (text.length)
        add_token(lexer, TOKEN_TEXT, text.length);
    move_to(lexer, tag);
}

static size_t after_opener(const struct lexer *lexer, size_t tag)
{
    return tag + 2 + is_control(lexer->source.bytes[tag + 2]);
}

/* If the tag at offset `tag` holds nothing but `word`, returns the offset of its closer. Otherwise returns
 * 0. */
static size_t closer_of_tag(const struct lexer *lexer, size_t tag, const char *word)
{
    if (!is_at(lexer, tag, "{%"))
        return 0;
    size_t at = after_space(lexer, after_opener(lexer, tag));
    if (!is_at(lexer, at, word))
        return 0;
    at = after_space(lexer, at + strlen(word));
    return after_closer(lexer, at, "%}") ? at : 0;
}

static void read_raw(struct lexer *lexer, size_t closer)
{
    /* Jinja does not trim the newline after {% raw %}. */
    move_to(lexer, is_at(lexer, closer, "%}") ? closer + 2 : after_closer(lexer, closer, "%}"));
    for (size_t tag = lexer->at; tag < lexer->source.length; tag++) {
        if ((closer = closer_of_tag(lexer, tag, "endraw"))) {
            add_text_before(lexer, tag);
            move_to(lexer, after_closer(lexer, closer, "%}"));
            return;
        }
    }
    jinja_fail(lexer->context, "{%% raw %%} has no {%% endraw %%}");
}

static void skip_comment(struct lexer *lexer)
{
    for (size_t at = after_opener(lexer, lexer->at); at < lexer->source.length; at++) {
        size_t end = after_closer(lexer, at, "#}");
        if (end) {
            move_to(lexer, end);
            return;
        }
    }
    jinja_fail(lexer->context, "a comment has no closing #}");
}

static int digit_value(char byte)
{
    if (byte >= '0' && byte <= '9')
        return byte - '0';
    return (byte | 0x20) >= 'a' && (byte | 0x20) <= 'f' ? (byte | 0x20) - 'a' + 10 : 16;
}

/* Decodes the escape whose backslash is just before `*at`. */
static void read_escape(struct context *context, struct text text, size_t *at, struct text *out)
{
    static const char letters[] = "\\'\"abfnrtv";
    static const char meanings[] = "\\'\"\a\b\f\n\r\t\v";
    int32_t code = jinja_next_code(text, at);
    const char *simple = code > 0 && code < 0x80 ? strchr(letters, code) : NULL;
    if (simple) {
        jinja_append_code(context, out, meanings[simple - letters]);
    } else if (code >= '0' && code <= '7') {
        code -= '0';
        for (int i = 1; i < 3 && digit_value(text.bytes[*at]) < 8; i++)
            code = code * 8 + digit_value(text.bytes[(*at)++]);
        jinja_append_code(context, out, code);
    } else if (code == 'x' || code == 'u' || code == 'U') {
        int digits = code == 'x' ? 2 : code == 'u' ? 4 : 8;
        uint32_t number = 0;
        for (int i = 0; i < digits; i++) {
            if (digit_value(text.bytes[*at]) == 16)
                jinja_fail(context, "\\%c needs %d hex digits", code, digits);
            number = number * 16 + (uint32_t)digit_value(text.bytes[(*at)++]);
        }
        jinja_append_code(context, out, (int32_t)number);
    } else if (code == 'N') {
        jinja_fail(context, "\\N{name} is not supported; write the character, or \\u and its number");
    } else if (code >= 0x80) {
        /* Jinja escapes all that is not ASCII before it decodes, and this backslash cancels that one. */
        jinja_append_escape(context, out, code);
    } else if (code != '\n') {
        jinja_append(context, out, text_part(text, *at - 2, *at));
    }
}

static void read_string(struct lexer *lexer)
{
    struct text rest = rest_of(lexer);
    struct text string = TEXT("");
    size_t at = 1;
    while (at < rest.length && rest.bytes[at] != rest.bytes[0]) {
        if (rest.bytes[at++] == '\\' && at < rest.length)
            read_escape(lexer->context, rest, &at, &string);
        else
            jinja_append(lexer->context, &string, text_part(rest, at - 1, at));
    }
    if (at == rest.length)
        jinja_fail(lexer->context, "a string has no closing %c", rest.bytes[0]);
    add_token(lexer, TOKEN_LITERAL, at + 1)->literal = string_value(string);
}

/* Single underscores may stand between digits. */
static const char *after_digits(const char *at, int base)
{
    while (digit_value(at[*at == '_']) < base)
        at += 1 + (*at == '_');
    return at;
}

static void read_number(struct lexer *lexer)
{
    const char *start = rest_of(lexer).bytes;
    int prefix = start[0] == '0' ? start[1] | 0x20 : 0;
    int base = prefix == 'x' ? 16 : prefix == 'o' ? 8 : prefix == 'b' ? 2 : 10;
    if (base != 10 && after_digits(start + 2, base) == start + 2)
        base = 10;
    const char *digits = base == 10 ? start : start + 2;
    const char *whole_end = after_digits(digits, base);
    const char *end = whole_end;
    /* `list.0.1` is two indexes. */
    if (base == 10 && start[-1] != '.') {
        if (*end == '.' && digit_value(end[1]) < 10)
            end = after_digits(end + 1, 10);
        if ((*end | 0x20) == 'e' && digit_value(end[1 + is_control(end[1])]) < 10)
            end = after_digits(end + 1 + is_control(end[1]), 10);
    }
    struct text written = {digits, (size_t)(end - digits), NULL};
    const char *plain =
        jinja_c_string(lexer->context, jinja_replace(lexer->context, written, TEXT("_"), TEXT(""), -1));
    errno = 0;
    struct value number =
        end == whole_end ? integer_value(strtoll(plain, NULL, base)) : float_value(strtod(plain, NULL));
    if (number.kind == VALUE_INTEGER && errno)
        jinja_fail(lexer->context, "the integer %.*s does not fit in 64 bits", SHOW(written));
    if (number.kind == VALUE_INTEGER && base == 10 && *start == '0' && number.integer != 0)
        jinja_fail(lexer->context, "the integer %.*s starts with a zero; remove it", SHOW(written));
    add_token(lexer, TOKEN_LITERAL, (size_t)(end - start))->literal = number;
}

static size_t name_length(struct text rest)
{
    size_t length = 0;
    for (size_t at = 0; at < rest.length; length = at) {
        int32_t code = jinja_next_code(rest, &at);
        if (code != '_' && !jinja_is_letter(code) && !jinja_is_decimal(code))
            break;
    }
    return length;
}

static size_t symbol_length(const struct lexer *lexer)
{
    static const char *const pairs[] = {"//", "**", "==", "!=", "<=", ">="};
    for (size_t i = 0; i < sizeof pairs / sizeof *pairs; i++)
        if (is_at(lexer, lexer->at, pairs[i]))
            return 2;
    struct text rest = rest_of(lexer);
    if (!rest.bytes[0] || !strchr("+-*/%~[](){}<>=.:|,", rest.bytes[0]))
        jinja_fail(lexer->context, "the character '%.*s' has no meaning inside a tag",
                   (int)jinja_character_offset(lexer->context, rest, 1), rest.bytes);
    return 1;
}

static void read_tag(struct lexer *lexer)
{
    bool output = is_at(lexer, lexer->at, "{{");
    const char *closer = output ? "}}" : "%}";
    int32_t line = lexer->context->line;
    add_token(lexer, output ? TOKEN_OUTPUT_BEGIN : TOKEN_BLOCK_BEGIN,
              after_opener(lexer, lexer->at) - lexer->at);
    for (int64_t open_braces = 0;;) {
        move_to(lexer, after_space(lexer, lexer->at));
        struct text rest = rest_of(lexer);
        size_t end = open_braces > 0 ? 0 : after_closer(lexer, lexer->at, closer);
        if (end) {
            add_token(lexer, output ? TOKEN_OUTPUT_END : TOKEN_BLOCK_END, 0)->text = text_of(closer);
            move_to(lexer, end);
            return;
        }
        if (rest.length == 0) {
            lexer->context->line = line;
            jinja_fail(lexer->context, "a tag has no closing %s", closer);
        }
        char first = rest.bytes[0];
        open_braces += (first == '{') - (first == '}');
        if (first == '"' || first == '\'')
            read_string(lexer);
        else if (digit_value(first) < 10)
            read_number(lexer);
        else if (name_length(rest))
            add_token(lexer, TOKEN_NAME, name_length(rest));
        else
            add_token(lexer, TOKEN_SYMBOL, symbol_length(lexer));
    }
}

/* Jinja makes every line end \n, and drops one from the end of the template. */
static struct text normalize(struct context *context, struct text source)
{
    size_t valid = utf8_valid_prefix(source.bytes, source.length);
    if (valid < source.length)
        jinja_fail(context, "byte %zu of the template is not UTF-8; save it in that encoding", valid + 1);
    source = jinja_replace(context, source, TEXT("\r\n"), TEXT("\n"), -1);
    source = jinja_replace(context, source, TEXT("\r"), TEXT("\n"), -1);
    source.length -= text_ends_with(source, TEXT("\n"));
    return (struct text){jinja_c_string(context, source), source.length, NULL};
}

const struct token *jinja_tokenize(struct context *context, struct text source)
{
    struct lexer lexer = {.context = context, .source = normalize(context, source)};
    context->line = 1;
    for (size_t tag = 0; tag < lexer.source.length;) {
        const char *bytes = lexer.source.bytes + tag;
        if (bytes[0] != '{' || (bytes[1] != '{' && bytes[1] != '%' && bytes[1] != '#')) {
            tag++;
            continue;
        }
        add_text_before(&lexer, tag);
        size_t raw_closer = closer_of_tag(&lexer, tag, "raw");
        if (raw_closer)
            read_raw(&lexer, raw_closer);
        else if (bytes[1] == '#')
            skip_comment(&lexer);
        else
            read_tag(&lexer);
        tag = lexer.at;
    }
    if (rest_of(&lexer).length)
        add_token(&lexer, TOKEN_TEXT, rest_of(&lexer).length);
    add_token(&lexer, TOKEN_END, 0);
    return lexer.tokens;
}
