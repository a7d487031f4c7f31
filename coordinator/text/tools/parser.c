/* The parser reads one byte at a time, so it cannot matter where the pieces were split. */
#include "coordinator/text/tools/parser.h"

#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"

#define SPACE " \n\t\r"

enum stage {
    IN_REASONING, /* or in any other state of the reasoning cursor before the answer */
    IN_TEXT,
    BEFORE_OBJECT,
    IN_OBJECT,
    AFTER_OBJECT,
};

/* Follows the nesting of a call's object. */
struct object_scan {
    size_t start; /* in `held` */
    size_t depth;
    bool in_string;
    bool escaped;
    bool tried;     /* an attempt has been made to announce the call before its end */
    bool announced; /* the call has been announced, so nothing more is held */
    bool streaming; /* its arguments are being passed on as they come */
    bool dropped;   /* it is one call too many */
};

struct reply_parser {
    struct reply_syntax syntax;
    const struct call_marks *marks;
    const cJSON *tools;
    struct reply_parts *parts;

    enum stage stage;
    struct buffer held;
    size_t matched; /* how many bytes at the end of `held` match the start of the awaited mark */
    bool has_reasoning;
    bool has_content;
    bool follows_call; /* only white space has come since a call */
    struct object_scan object;

    struct reasoning_cursor cursor;
    /* A model may write its calls without closing the reasoning. Text that could be such calls is held, and
     * read by this second parser, until other text follows or the reply ends. */
    struct reply_parser *trial;
    struct reply_parts trial_parts;
    size_t trial_start; /* in `held` */
};

static void read_byte(struct reply_parser *parser, char byte);

static bool is_space(char byte)
{
    return byte && strchr(SPACE, byte);
}

static void enter(struct reply_parser *parser, enum stage stage)
{
    parser->stage = stage;
    parser->matched = 0;
    buffer_truncate(&parser->held, 0);
}

/* Outputs the held text, without the white space that opens the reasoning, or content that comes after a
 * call. */
static void release(struct reply_parser *parser)
{
    struct buffer *held = &parser->held;
    if (held->length == 0)
        return;
    bool reasoning = parser->stage == IN_REASONING;
    bool *started = reasoning ? &parser->has_reasoning : &parser->has_content;
    size_t skipped = *started ? 0 : strspn(held->data, reasoning ? "\n" : parser->follows_call ? SPACE : "");
    buffer_append(reasoning ? &parser->parts->reasoning : &parser->parts->content, held->data + skipped,
                  held->length - skipped);
    buffer_truncate(held, 0);
    *started = true;
    parser->follows_call = false;
}

/* Reads what is held again, in another stage. */
static void reread(struct reply_parser *parser, enum stage stage)
{
    struct buffer held = parser->held;
    parser->held = (struct buffer){0};
    enter(parser, stage);
    for (size_t i = 0; i < held.length; i++)
        read_byte(parser, held.data[i]);
    buffer_free(&held);
}

/* Appends the byte to `held`, and releases all held text that can no longer be the mark or the white space
 * before it. Returns true when the mark is complete. The mark's first character must not occur in it
 * again. */
static bool find_mark(struct reply_parser *parser, const char *mark, char byte, bool is_padding)
{
    if (byte != mark[parser->matched] && parser->matched > 0) {
        release(parser);
        parser->matched = 0;
    }
    buffer_append_byte(&parser->held, byte);
    if (byte == mark[parser->matched])
        return !mark[++parser->matched];
    if (!is_padding)
        release(parser);
    return false;
}

/* Appends the byte to `held`. Returns true if `held` is white space followed by a prefix of the mark. */
static bool continues_mark(struct reply_parser *parser, const char *mark, char byte)
{
    buffer_append_byte(&parser->held, byte);
    if (!byte || byte != mark[parser->matched])
        return parser->matched == 0 && is_space(byte);
    parser->matched++;
    return true;
}

static void begin_object(struct reply_parser *parser)
{
    parser->stage = IN_OBJECT;
    parser->matched = 0;
    parser->object = (struct object_scan){.start = parser->held.length, .depth = 1};
    buffer_append_byte(&parser->held, '{');
}

static void read_text(struct reply_parser *parser, char byte)
{
    bool bare = parser->syntax.calls == CALLS_LLAMA3;
    if (parser->syntax.calls == CALLS_NONE || (parser->has_content && (bare || parser->syntax.calls_alone))) {
        buffer_append_byte(&parser->held, byte);
        release(parser);
    } else if (bare && byte == '{' && parser->matched == 0) {
        begin_object(parser);
    } else if (find_mark(parser, parser->marks->opener, byte, is_space(byte))) {
        parser->stage = BEFORE_OBJECT;
        parser->matched = 0;
    }
}

static void give_up_call(struct reply_parser *parser)
{
    release(parser);
    enter(parser, IN_TEXT);
}

static bool is_offered(const struct reply_parser *parser, const char *name)
{
    const cJSON *tool = parser->tools ? parser->tools->child : NULL;
    while (tool && strcmp(json_get_string(tool, "name"), name) != 0)
        tool = tool->next;
    return tool;
}

static bool is_arguments(const cJSON *member)
{
    return strcmp(member->string, "arguments") == 0 || strcmp(member->string, "parameters") == 0;
}

/* Without a mark, only the tool's name tells a call from other JSON. */
static bool announce(struct reply_parser *parser, const cJSON *object)
{
    const char *name = json_get_string(object, "name");
    if (!name || (parser->syntax.calls == CALLS_LLAMA3 && !is_offered(parser, name)))
        return false;
    parser->object.announced = parser->follows_call = true;
    parser->object.dropped = parser->syntax.one_call && parser->parts->calls.count > 0;
    struct buffer bytes = {0};
    json_unpack_text(&bytes, name);
    if (!parser->object.dropped)
        ARRAY_PUSH(&parser->parts->calls, (struct tool_call){.name = buffer_release(&bytes)});
    buffer_free(&bytes);
    buffer_truncate(&parser->held, 0);
    return true;
}

static struct buffer *arguments_of(struct reply_parser *parser)
{
    return &parser->parts->calls.items[parser->parts->calls.count - 1].arguments;
}

static cJSON *parse_held(struct reply_parser *parser, const char *ending)
{
    struct error ignored;
    size_t length = parser->held.length;
    buffer_append_string(&parser->held, ending);
    cJSON *object = json_parse(parser->held.data + parser->object.start,
                               parser->held.length - parser->object.start, &ignored);
    buffer_truncate(&parser->held, length);
    return object;
}

/* An inner object has just opened. If it is the arguments, and the name came first, they can be passed on as
 * they come. */
static void try_to_stream(struct reply_parser *parser)
{
    parser->object.tried = true;
    cJSON *object = parse_held(parser, "}}");
    if (object && is_arguments(object->child->prev) && announce(parser, object))
        parser->object.streaming = !parser->object.dropped;
    cJSON_Delete(object);
}

static bool announce_whole(struct reply_parser *parser)
{
    cJSON *object = parse_held(parser, "");
    const cJSON *arguments = object ? object->child : NULL;
    while (arguments && !is_arguments(arguments))
        arguments = arguments->next;
    bool plausible = arguments || parser->syntax.calls != CALLS_LLAMA3 || cJSON_GetArraySize(object) == 1;
    if (plausible && announce(parser, object) && !parser->object.dropped) {
        if (!arguments || cJSON_IsNull(arguments))
            buffer_append_string(arguments_of(parser), "{}");
        else if (cJSON_IsString(arguments))
            json_unpack_text(arguments_of(parser), arguments->valuestring);
        else
            json_write_value(arguments_of(parser), arguments);
    }
    cJSON_Delete(object);
    return parser->object.announced;
}

static void read_object(struct reply_parser *parser, char byte)
{
    struct object_scan *object = &parser->object;
    if (!object->announced)
        buffer_append_byte(&parser->held, byte);
    if (object->in_string) {
        object->in_string = object->escaped || byte != '"';
        object->escaped = !object->escaped && byte == '\\';
    } else {
        object->in_string = byte == '"';
        object->depth += (size_t)((byte == '{' || byte == '[') - (byte == '}' || byte == ']'));
        if (byte == '{' && object->depth == 2 && !object->tried)
            try_to_stream(parser);
    }
    if (object->streaming)
        buffer_append_byte(arguments_of(parser), byte);
    object->streaming &= object->depth > 1;
    if (object->depth > 0)
        return;
    if (object->announced || announce_whole(parser))
        enter(parser, AFTER_OBJECT);
    else
        give_up_call(parser);
}

static void read_before_object(struct reply_parser *parser, char byte)
{
    if (byte == '{') {
        begin_object(parser);
    } else if (!continues_mark(parser, parser->marks->lead, byte) && !is_space(byte)) {
        buffer_truncate(&parser->held, parser->held.length - 1);
        give_up_call(parser);
        read_byte(parser, byte);
    }
}

static void read_after_object(struct reply_parser *parser, char byte)
{
    const struct call_marks *marks = parser->marks;
    if (parser->matched == 0 && byte == '{')
        begin_object(parser);
    else if (parser->matched == 0 && marks->separator && byte == *marks->separator)
        enter(parser, BEFORE_OBJECT);
    else if (!continues_mark(parser, marks->closer, byte))
        reread(parser, IN_TEXT);
    else if (parser->matched > 0 && !marks->closer[parser->matched])
        enter(parser, IN_TEXT);
}

static void drop_trial(struct reply_parser *parser)
{
    reply_parser_free(parser->trial);
    reply_parts_free(&parser->trial_parts);
    parser->trial = NULL;
    parser->trial_parts = (struct reply_parts){0};
}

/* Outputs the first `length` held bytes as the end of the reasoning, without their last line breaks. */
static void end_reasoning(struct reply_parser *parser, size_t length)
{
    while (length > 0 && parser->held.data[length - 1] == '\n')
        length--;
    buffer_truncate(&parser->held, length);
    release(parser);
    drop_trial(parser);
}

/* `byte` has already been appended to `held`. */
static void watch_for_calls(struct reply_parser *parser, char byte)
{
    if (parser->trial) {
        read_byte(parser->trial, byte);
        if (parser->trial->has_content)
            drop_trial(parser);
    }
    const char *mark = parser->syntax.calls == CALLS_LLAMA3 ? "{\"" : parser->marks->opener;
    parser->matched = byte == mark[parser->matched] ? parser->matched + 1 : byte == mark[0];
    if (mark[parser->matched])
        return;
    parser->matched = 0;
    if (parser->trial)
        return;
    parser->trial = reply_parser_create((struct reply_syntax){.calls = parser->syntax.calls}, parser->tools,
                                        &parser->trial_parts);
    parser->trial_start = parser->held.length - strlen(mark);
    reply_parser_feed(parser->trial, mark, strlen(mark));
}

static void read_reasoning(struct reply_parser *parser, char byte)
{
    struct reasoning_cursor *cursor = &parser->cursor;
    bool was_closed = cursor->state == REASONING_CLOSED;
    buffer_append_byte(&parser->held, byte);
    if (reasoning_advance(cursor, byte)) {
        reread(parser, IN_TEXT);
    } else if (was_closed || (cursor->state == REASONING_OPEN && byte == '>')) {
        enter(parser, cursor->state == REASONING_NONE ? IN_TEXT : IN_REASONING);
    } else if (cursor->state == REASONING_CLOSED) {
        /* The prompt may have had the start of the closer. */
        end_reasoning(parser, parser->held.length - MIN(parser->held.length, strlen(REASONING_CLOSER)));
    } else if (reasoning_is_inside(*cursor)) {
        if (parser->syntax.calls != CALLS_NONE)
            watch_for_calls(parser, byte);
        if (cursor->state == REASONING_UNDER_WAY && cursor->matched == 0 && parser->matched == 0 &&
            !parser->trial && byte != '\n')
            release(parser);
    }
}

static void read_byte(struct reply_parser *parser, char byte)
{
    switch (parser->stage) {
    case IN_REASONING:
        read_reasoning(parser, byte);
        break;
    case IN_TEXT:
        read_text(parser, byte);
        break;
    case BEFORE_OBJECT:
        read_before_object(parser, byte);
        break;
    case IN_OBJECT:
        read_object(parser, byte);
        break;
    case AFTER_OBJECT:
        read_after_object(parser, byte);
        break;
    }
}

struct reply_parser *reply_parser_create(struct reply_syntax syntax, const cJSON *tools,
                                         struct reply_parts *parts)
{
    struct reply_parser *parser = memory_new(1, sizeof *parser);
    *parser = (struct reply_parser){.syntax = syntax,
                                    .marks = call_marks_of(syntax.calls),
                                    .tools = tools,
                                    .parts = parts,
                                    .stage = syntax.reasoning == REASONING_NONE ? IN_TEXT : IN_REASONING,
                                    .has_reasoning = syntax.reasoning == REASONING_UNDER_WAY,
                                    .cursor = reply_syntax_cursor(&syntax)};
    return parser;
}

void reply_parser_feed(struct reply_parser *parser, const char *text, size_t length)
{
    size_t at = 0;
    for (; at < length && (parser->stage != IN_TEXT || parser->syntax.calls != CALLS_NONE); at++)
        read_byte(parser, text[at]);
    if (at < length)
        buffer_append(&parser->parts->content, text + at, length - at);
}

static bool holds_only_space(const struct reply_parser *parser)
{
    return strspn(buffer_text(&parser->held), SPACE) == parser->held.length;
}

static bool ends_with_whole_call(const struct reply_parser *parser)
{
    return parser->stage == AFTER_OBJECT ||
           (parser->stage == IN_TEXT && parser->follows_call && holds_only_space(parser));
}

void reply_parser_finish(struct reply_parser *parser, bool cut_short)
{
    if (parser->trial && !cut_short && ends_with_whole_call(parser->trial)) {
        struct buffer calls = {0};
        buffer_append(&calls, parser->held.data + parser->trial_start,
                      parser->held.length - parser->trial_start);
        end_reasoning(parser, parser->trial_start);
        buffer_free(&parser->held);
        parser->held = calls;
        reread(parser, IN_TEXT);
    }
    if (parser->cursor.state == REASONING_OPTIONAL)
        parser->stage = IN_TEXT;
    if (parser->stage != AFTER_OBJECT && !(parser->follows_call && holds_only_space(parser)))
        release(parser);
    enter(parser, IN_TEXT);
}

void reply_parser_free(struct reply_parser *parser)
{
    if (!parser)
        return;
    drop_trial(parser);
    buffer_free(&parser->held);
    free(parser);
}

void reply_parts_free(struct reply_parts *parts)
{
    for (size_t i = 0; i < parts->calls.count; i++) {
        free(parts->calls.items[i].name);
        buffer_free(&parts->calls.items[i].arguments);
    }
    free(parts->calls.items);
    buffer_free(&parts->reasoning);
    buffer_free(&parts->content);
}
