/* The parser reads one byte at a time, so it cannot matter where the pieces were split. */
#include "coordinator/text/tools/parser.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "coordinator/text/tools/awaited.h"
#include "coordinator/text/tools/literal.h"
#include "coordinator/text/tools/tagged_value.h"

/* Longer text matches no pattern. This bounds how often a byte is read again after a failed match. */
#define MAX_MATCH_BYTES 1024

/* Follows the nesting of a JSON object. */
struct json_scan {
    size_t depth;
    bool in_string;
    bool escaped;
};

/* A call in the style ARGUMENTS_IN_OBJECT. */
struct call_object {
    size_t start;   /* in `held` */
    bool tried;     /* an attempt has been made to announce the call before its end */
    bool announced; /* the call has been announced, so nothing more is held */
    bool streaming; /* its arguments are being passed on as they come */
};

/* The search for the stage's patterns. */
struct search {
    bool is_under_way;
    size_t start;               /* in `held` */
    const struct awaited *best; /* the longest whole match so far, or NULL */
    size_t best_end;
};

struct reply_parser {
    enum stage stage;
    struct reply_items *items;
    struct awaited_list awaited[STAGE_COUNT];
    struct reply_syntax syntax;
    const cJSON *tools;

    struct buffer held;
    struct search search;
    bool has_reasoning;
    bool has_content;
    bool at_start;     /* only white space has come since the start of a message */
    bool follows_call; /* only white space has come since a call */

    const cJSON *tool;     /* of the present call; NULL if it was not offered */
    bool is_dropped;       /* the present call is one too many */
    struct buffer dropped; /* takes the arguments of such a call */
    size_t argument_count;
    struct json_scan json;
    struct call_object object;
    struct tagged_value tagged;
    struct literal literal;

    struct reasoning_cursor cursor;
    /* A model may write its calls without closing the reasoning. Text that could be such calls is held, and
     * read by this second parser, until other text follows or the reply ends. */
    struct reply_parser *trial;
    struct reply_items trial_items;
    size_t trial_start;            /* in `held` */
    char call_mark[PATTERN_BYTES]; /* what such calls start with; empty if they are not looked for */
    size_t call_mark_matched;
};

static void read_byte(struct reply_parser *parser, char byte);

static void enter(struct reply_parser *parser, enum stage stage)
{
    parser->stage = stage == AFTER_JSON && parser->awaited[AFTER_JSON].count ==
                                               (parser->syntax.calls->style == ARGUMENTS_IN_OBJECT)
                        ? AFTER_CALL /* the format has no tail */
                        : stage;
    parser->search = (struct search){0};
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
    size_t skipped = *started ? 0
                              : strspn(held->data, reasoning              ? "\n"
                                                   : parser->follows_call ? WHITE_SPACE
                                                                          : "");
    if (skipped < held->length)
        buffer_append(reply_items_extend(parser->items, reasoning ? ITEM_REASONING : ITEM_TEXT),
                      held->data + skipped, held->length - skipped);
    buffer_truncate(held, 0);
    *started = true;
    parser->at_start &= reasoning;
    parser->follows_call = false;
}

/* Cuts `held` to `length` bytes, and returns the rest. */
static struct buffer take_rest(struct reply_parser *parser, size_t length)
{
    struct buffer rest = {0};
    if (length < parser->held.length)
        buffer_append(&rest, parser->held.data + length, parser->held.length - length);
    buffer_truncate(&parser->held, length);
    return rest;
}

/* Frees `text`. */
static void read_again(struct reply_parser *parser, struct buffer text)
{
    for (size_t i = 0; i < text.length; i++)
        read_byte(parser, text.data[i]);
    buffer_free(&text);
}

static void read_again_as_text(struct reply_parser *parser)
{
    struct buffer text = take_rest(parser, 0);
    enter(parser, IN_TEXT);
    read_again(parser, text);
}

static struct buffer *arguments_of(struct reply_parser *parser)
{
    if (!parser->is_dropped)
        return &parser->items->items[parser->items->count - 1].text;
    buffer_truncate(&parser->dropped, 0);
    return &parser->dropped;
}

static const cJSON *find_tool(const struct reply_parser *parser, const char *name, size_t length)
{
    const cJSON *tool = parser->tools ? parser->tools->child : NULL;
    for (; tool; tool = tool->next) {
        const char *own = json_get_string(tool, "name");
        if (strlen(own) == length && memcmp(own, name, length) == 0)
            break;
    }
    return tool;
}

/* In a format without tags, only the tool's name tells a call from other text. */
static bool begin_call(struct reply_parser *parser, const char *name, size_t length)
{
    char tag[PATTERN_BYTES];
    parser->tool = find_tool(parser, name, length);
    if (!parser->tool && !call_format_tag(parser->syntax.calls, tag))
        return false;
    parser->is_dropped = parser->syntax.one_call && parser->items->call_count > 0;
    if (!parser->is_dropped)
        reply_items_add_call(parser->items, name, length);
    parser->argument_count = 0;
    parser->follows_call = true;
    return true;
}

static void scan_json(struct json_scan *scan, char byte)
{
    if (scan->in_string) {
        scan->in_string = scan->escaped || byte != '"';
        scan->escaped = !scan->escaped && byte == '\\';
    } else {
        scan->in_string = byte == '"';
        scan->depth += (size_t)((byte == '{' || byte == '[') - (byte == '}' || byte == ']'));
    }
}

static void read_json(struct reply_parser *parser, char byte)
{
    buffer_append_byte(arguments_of(parser), byte);
    scan_json(&parser->json, byte);
    if (parser->json.depth == 0)
        enter(parser, AFTER_JSON);
}

/* Whether `key` is the last quoted text of the format's head before `end`. */
static bool is_key_before(const char *head, const char *end, const char *key)
{
    const char *closing = memrchr(head, '"', (size_t)(end - head));
    size_t length = strlen(key);
    return closing && (size_t)(closing - head) > length && closing[-1 - (ptrdiff_t)length] == '"' &&
           memcmp(closing - length, key, length) == 0;
}

static bool is_arguments(const struct reply_parser *parser, const cJSON *member)
{
    const char *head = parser->syntax.calls->head;
    return strcmp(member->string, "arguments") == 0 || strcmp(member->string, "parameters") == 0 ||
           is_key_before(head, head + strlen(head), member->string);
}

static bool announce(struct reply_parser *parser, const cJSON *object)
{
    const char *head = parser->syntax.calls->head;
    const char *name_quote = strrchr(head, *HOLE_NAME) - 1;
    const cJSON *name = object && cJSON_IsObject(object) ? object->child : NULL;
    while (name && !is_key_before(head, name_quote, name->string))
        name = name->next;
    if (!name || !cJSON_IsString(name) || !begin_call(parser, name->valuestring, strlen(name->valuestring)))
        return false;
    parser->object.announced = true;
    buffer_truncate(&parser->held, 0);
    return true;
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
    parser->object.streaming =
        object && is_arguments(parser, object->child->prev) && announce(parser, object);
    cJSON_Delete(object);
}

static bool announce_whole(struct reply_parser *parser)
{
    char tag[PATTERN_BYTES];
    cJSON *object = parse_held(parser, "");
    const cJSON *arguments = object ? object->child : NULL;
    while (arguments && !is_arguments(parser, arguments))
        arguments = arguments->next;
    bool plausible =
        arguments || call_format_tag(parser->syntax.calls, tag) || cJSON_GetArraySize(object) == 1;
    if (plausible && announce(parser, object)) {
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
    struct call_object *object = &parser->object;
    if (!object->announced)
        buffer_append_byte(&parser->held, byte);
    scan_json(&parser->json, byte);
    if (byte == '{' && !parser->json.in_string && parser->json.depth == 2 && !object->tried)
        try_to_stream(parser);
    if (object->streaming)
        buffer_append_byte(arguments_of(parser), byte);
    object->streaming &= parser->json.depth > 1;
    if (parser->json.depth > 0)
        return;
    bool is_call = object->announced || announce_whole(parser);
    if (!is_call)
        release(parser);
    enter(parser, is_call ? AFTER_JSON : IN_TEXT);
}

static void begin_argument(struct reply_parser *parser, const struct awaited *found)
{
    const struct call_format *format = parser->syntax.calls;
    struct buffer *out = arguments_of(parser);
    char *key = parser->held.data + found->match.key.start;
    key[length_without_white_space(key, found->match.key.length)] = '\0';
    buffer_append_string(out, parser->argument_count++ > 0 ? ", " : "{");
    json_write_string(out, key);
    buffer_append_string(out, ": ");
    if (format->style == ARGUMENTS_LITERALS) {
        parser->literal = (struct literal){.quote = format->quote};
        enter(parser, IN_LITERAL);
        return;
    }
    unsigned types = found->meaning == MEANS_STRING ? TYPE_STRING
                     : *format->string_key          ? TYPE_ANY & ~TYPE_STRING
                                                    : argument_types_of(parser->tool, key);
    tagged_value_begin(&parser->tagged, types, found->pattern, format->value_end);
    enter(parser, IN_TAGGED_VALUE);
}

static void end_arguments(struct reply_parser *parser)
{
    buffer_append_string(arguments_of(parser), parser->argument_count > 0 ? "}" : "{}");
}

/* `held` ends with the text that has matched. Returns false, and changes nothing, if that is no call after
 * all. */
static bool follow_match(struct reply_parser *parser, const struct awaited *found)
{
    struct hole_text name = found->match.name;
    if (name.length > 0 && found->meaning != MEANS_OBJECT &&
        !begin_call(parser, parser->held.data + name.start, name.length))
        return false;
    if (parser->stage == IN_TAGGED_VALUE)
        tagged_value_end(&parser->tagged, arguments_of(parser));
    parser->json = (struct json_scan){.depth = 1};
    switch (found->meaning) {
    case MEANS_NOTHING: /* the white space before the mark stays held */
        buffer_truncate(&parser->held, parser->has_content ? parser->search.start : 0);
        parser->at_start = true;
        break;
    case MEANS_REASONING:
        parser->cursor = (struct reasoning_cursor){REASONING_OPEN, 0, parser->syntax.reasoning.marks};
        enter(parser, IN_REASONING);
        break;
    case MEANS_OBJECT: /* everything stays held until the object turns out to be a call */
        parser->object = (struct call_object){.start = parser->held.length - 1};
        parser->stage = IN_OBJECT;
        break;
    case MEANS_JSON:
        buffer_append_byte(arguments_of(parser), '{');
        enter(parser, IN_JSON);
        break;
    case MEANS_STRING:
    case MEANS_VALUE:
        begin_argument(parser, found);
        break;
    case MEANS_END_OF_CALL:
        if (parser->stage != AFTER_JSON)
            end_arguments(parser);
        enter(parser, AFTER_CALL);
        break;
    case MEANS_END_OF_RUN:
        enter(parser, IN_TEXT);
        break;
    }
    return true;
}

/* No pattern can match more of the held text. In text and in a tagged value, a failed search goes on from the
 * next byte. Anywhere else, the calls have ended, and arguments that are still open stay so: they may be only
 * a part of what the model meant. */
static void end_search(struct reply_parser *parser)
{
    struct search search = parser->search;
    parser->search = (struct search){.start = search.start};
    if (search.best) {
        struct buffer rest = take_rest(parser, search.best_end);
        if (follow_match(parser, search.best)) {
            read_again(parser, rest);
            return;
        }
        buffer_append(&parser->held, rest.data, rest.length);
        buffer_free(&rest);
    }
    if (parser->stage != IN_TEXT && parser->stage != IN_TAGGED_VALUE) {
        read_again_as_text(parser);
        return;
    }
    struct buffer rest = take_rest(parser, search.start + 1);
    if (parser->stage == IN_TEXT)
        release(parser);
    else
        tagged_value_read(&parser->tagged, *parser->held.data, arguments_of(parser));
    buffer_truncate(&parser->held, 0);
    read_again(parser, rest);
}

static void begin_search(struct reply_parser *parser)
{
    struct awaited_list *list = &parser->awaited[parser->stage];
    bool bars_calls = parser->syntax.calls_alone && parser->has_content;
    for (size_t i = 0; i < list->count; i++) {
        struct awaited *each = &list->items[i];
        each->match = (struct pattern_match){.pattern = each->pattern};
        each->is_alive =
            (parser->at_start || !each->only_at_start) && (!bars_calls || each->meaning == MEANS_NOTHING);
    }
    parser->search = (struct search){.is_under_way = true, .start = parser->held.length};
}

static void search_patterns(struct reply_parser *parser, char byte)
{
    struct search *search = &parser->search;
    if (!search->is_under_way && is_white_space(byte)) {
        if (parser->stage == IN_TAGGED_VALUE)
            tagged_value_read(&parser->tagged, byte, arguments_of(parser));
        else
            buffer_append_byte(&parser->held, byte);
        return;
    }
    if (!search->is_under_way)
        begin_search(parser);
    size_t offset = parser->held.length;
    buffer_append_byte(&parser->held, byte);
    struct awaited_list *list = &parser->awaited[parser->stage];
    bool goes_on = false;
    for (size_t i = 0; i < list->count; i++) {
        struct awaited *each = &list->items[i];
        enum match_result result =
            each->is_alive ? pattern_advance(&each->match, byte, offset) : MATCH_FAILED;
        goes_on |= each->is_alive = result == MATCH_PARTIAL;
        if (result == MATCH_WHOLE && search->best_end < parser->held.length) {
            search->best = each;
            search->best_end = parser->held.length;
        }
    }
    if (!goes_on || offset - search->start >= MAX_MATCH_BYTES)
        end_search(parser);
}

static void end_literal(struct reply_parser *parser)
{
    bool is_missing = parser->literal.place == LITERAL_BETWEEN && parser->literal.depth == 0 &&
                      !parser->literal.is_complete;
    buffer_append_string(arguments_of(parser), is_missing ? "null" : "");
    literal_finish(&parser->literal, arguments_of(parser));
    enter(parser, AFTER_LITERAL);
}

static void drop_trial(struct reply_parser *parser)
{
    reply_parser_free(parser->trial);
    reply_items_free(&parser->trial_items);
    parser->trial = NULL;
}

/* Outputs the first `length` held bytes as the end of the reasoning, without their last line breaks. */
static void end_reasoning(struct reply_parser *parser, size_t length)
{
    while (length > 0 && parser->held.data[length - 1] == '\n')
        length--;
    buffer_truncate(&parser->held, length);
    release(parser);
    drop_trial(parser);
    parser->call_mark_matched = 0;
}

/* `byte` has already been appended to `held`. */
static void watch_for_calls(struct reply_parser *parser, char byte)
{
    if (parser->trial) {
        read_byte(parser->trial, byte);
        if (parser->trial->has_content)
            drop_trial(parser);
    }
    const char *mark = parser->call_mark;
    parser->call_mark_matched = mark_advance(mark, parser->call_mark_matched, byte);
    if (mark[parser->call_mark_matched])
        return;
    parser->call_mark_matched = 0;
    if (parser->trial)
        return;
    parser->trial = reply_parser_create((struct reply_syntax){.calls = parser->syntax.calls}, parser->tools,
                                        &parser->trial_items);
    parser->trial_start = parser->held.length - strlen(mark);
    reply_parser_feed(parser->trial, mark, strlen(mark));
}

static void read_reasoning(struct reply_parser *parser, char byte)
{
    struct reasoning_cursor *cursor = &parser->cursor;
    struct reasoning_cursor before = *cursor;
    const struct reasoning_marks *marks = reasoning_marks_of(before);
    buffer_append_byte(&parser->held, byte);
    if (reasoning_advance(cursor, byte)) {
        read_again_as_text(parser);
    } else if (before.state == REASONING_CLOSED ||
               (cursor->state == REASONING_OPEN && cursor->matched == 0 && !is_white_space(byte))) {
        enter(parser, cursor->state == REASONING_NONE ? IN_TEXT : IN_REASONING);
        parser->call_mark_matched = 0;
    } else if (cursor->state == REASONING_CLOSED) {
        /* The prompt may have had the start of the closer. */
        end_reasoning(parser, parser->held.length - MIN(parser->held.length, strlen(marks->closer)));
    } else if (reasoning_is_inside(*cursor)) {
        if (*parser->call_mark)
            watch_for_calls(parser, byte);
        if (cursor->state == REASONING_UNDER_WAY && cursor->matched == 0 && parser->call_mark_matched == 0 &&
            !parser->trial && byte != '\n')
            release(parser);
    }
}

static void read_byte(struct reply_parser *parser, char byte)
{
    if (parser->stage == IN_LITERAL && !literal_read(&parser->literal, byte, arguments_of(parser)))
        end_literal(parser);
    if (parser->stage == IN_REASONING)
        read_reasoning(parser, byte);
    else if (parser->stage == IN_OBJECT)
        read_object(parser, byte);
    else if (parser->stage == IN_JSON)
        read_json(parser, byte);
    else if (parser->stage != IN_LITERAL)
        search_patterns(parser, byte);
}

struct reply_parser *reply_parser_create(struct reply_syntax syntax, const cJSON *tools,
                                         struct reply_items *items)
{
    struct reply_parser *parser = memory_new(1, sizeof *parser);
    *parser =
        (struct reply_parser){.syntax = syntax,
                              .tools = tools,
                              .items = items,
                              .stage = syntax.reasoning.state == REASONING_NONE ? IN_TEXT : IN_REASONING,
                              .has_reasoning = syntax.reasoning.state == REASONING_UNDER_WAY,
                              .at_start = true,
                              .cursor = syntax.reasoning};
    awaited_build(parser->awaited, &syntax);
    if (syntax.calls && !call_format_tag(syntax.calls, parser->call_mark) &&
        syntax.calls->style == ARGUMENTS_IN_OBJECT)
        memcpy(parser->call_mark, "{\"", sizeof "{\"");
    return parser;
}

void reply_parser_feed(struct reply_parser *parser, const char *text, size_t length)
{
    size_t at = 0;
    for (; at < length && (parser->stage != IN_TEXT || parser->awaited[IN_TEXT].count > 0); at++)
        read_byte(parser, text[at]);
    if (at == length)
        return;
    release(parser); /* white space, from before it was clear that there is no reasoning */
    buffer_append(reply_items_extend(parser->items, ITEM_TEXT), text + at, length - at);
}

static bool holds_only_space(const struct reply_parser *parser)
{
    return strspn(buffer_text(&parser->held), WHITE_SPACE) == parser->held.length;
}

static bool ends_with_whole_call(const struct reply_parser *parser)
{
    return parser->stage == AFTER_JSON || parser->stage == AFTER_CALL ||
           (parser->stage == IN_TEXT && parser->follows_call && holds_only_space(parser));
}

/* Whether the held text begins with the whole mark that ends a tagged value. */
static bool holds_value_end(const struct reply_parser *parser)
{
    const char *mark = skip_white_space(parser->syntax.calls->value_end);
    return strncmp(buffer_text(&parser->held), mark, length_without_white_space(mark, strlen(mark))) == 0;
}

/* After the text's end no pattern can grow. The start of a mark that would have ended a call is dropped. */
static void finish_searches(struct reply_parser *parser)
{
    while (parser->search.is_under_way && (parser->search.best || parser->stage == IN_TEXT ||
                                           (parser->stage == IN_TAGGED_VALUE && !holds_value_end(parser))))
        end_search(parser);
}

void reply_parser_finish(struct reply_parser *parser, bool cut_short)
{
    if (parser->trial && !cut_short && ends_with_whole_call(parser->trial)) {
        struct buffer calls = take_rest(parser, parser->trial_start);
        end_reasoning(parser, parser->trial_start);
        enter(parser, IN_TEXT);
        read_again(parser, calls);
    }
    if (parser->cursor.state == REASONING_OPTIONAL)
        read_again_as_text(parser);
    finish_searches(parser);

    /* A model may end its reply without the last tags, but a value that has not ended may be only a part of
     * what it meant, so the JSON stays open then. */
    if (parser->stage == IN_LITERAL && !cut_short && parser->literal.is_complete)
        end_literal(parser);
    bool ends_value = parser->stage == IN_TAGGED_VALUE && parser->search.is_under_way;
    if (ends_value)
        tagged_value_end(&parser->tagged, arguments_of(parser));
    if ((ends_value || parser->stage == AFTER_LITERAL) && !cut_short)
        end_arguments(parser);
    if ((parser->stage == IN_TEXT || parser->stage == IN_REASONING || parser->stage == IN_OBJECT) &&
        !(parser->follows_call && holds_only_space(parser)))
        release(parser);
    enter(parser, IN_TEXT);
}

void reply_parser_free(struct reply_parser *parser)
{
    if (!parser)
        return;
    drop_trial(parser);
    awaited_free(parser->awaited);
    tagged_value_free(&parser->tagged);
    buffer_free(&parser->literal.word);
    buffer_free(&parser->dropped);
    buffer_free(&parser->held);
    free(parser);
}
