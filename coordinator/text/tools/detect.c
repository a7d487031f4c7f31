#include "coordinator/text/tools/detect.h"

#include "coordinator/text/tools/derive.h"
#include "coordinator/text/tools/parser.h"

#define SAMPLE_TOOLS "[{\"name\": \"" SAMPLE_NAME "\"}, {\"name\": \"" SAMPLE_SECOND_NAME "\"}]"

struct detection {
    const struct format_source *source;
    struct sampler sampler;
    struct reply_format *format;
    struct sample_turn calls; /* of as many calls as the template renders, and nothing else */
};

static cJSON *parse(const char *text, size_t length)
{
    struct error ignored;
    return json_parse(text, length, &ignored);
}

static bool has_arguments(const struct reply_item *call, const char *arguments)
{
    cJSON *expected = parse(arguments, strlen(arguments));
    cJSON *found = parse(buffer_text(&call->text), call->text.length);
    bool same = cJSON_Compare(expected, found, true);
    cJSON_Delete(expected);
    cJSON_Delete(found);
    return same;
}

static bool is_only(const struct buffer *text, const char *word)
{
    const char *start = skip_white_space(buffer_text(text));
    return strncmp(start, word, strlen(word)) == 0 && !*skip_white_space(start + strlen(word));
}

static bool are_parts(const struct reply_items *items, struct sample_parts expected, const char *arguments)
{
    struct sample_parts found = {0};
    bool ok = true;
    for (size_t i = 0; i < items->count; i++) {
        const struct reply_item *item = &items->items[i];
        if (item->kind == ITEM_CALL)
            ok &= strcmp(item->name, found.calls++ ? SAMPLE_SECOND_NAME : SAMPLE_NAME) == 0 &&
                  has_arguments(item, arguments);
        else if (item->kind == ITEM_REASONING)
            ok &= found.reasoning = is_only(&item->text, SAMPLE_REASONING);
        else if (!is_only(&item->text, ""))
            ok &= found.text = is_only(&item->text, SAMPLE_TEXT);
    }
    return ok && found.reasoning == expected.reasoning && found.text == expected.text &&
           found.calls == expected.calls;
}

/* A turn without an end token ends with whatever the template puts after any message. */
static void drop_end_of_message(const struct detection *detection, struct sample_turn *turn)
{
    if (turn->has_end_mark)
        return;
    struct sample_turn plain = sample_turn_render(&detection->sampler, (struct sample_parts){.text = true});
    const char *ending = plain.shown.text ? strstr(plain.text.data, SAMPLE_TEXT) + strlen(SAMPLE_TEXT) : "";
    ending = skip_white_space(ending);
    size_t length = length_without_white_space(ending, strlen(ending));
    size_t own = length_without_white_space(turn->text.data, turn->text.length);
    if (length > 0 && own >= length && memcmp(turn->text.data + own - length, ending, length) == 0)
        buffer_truncate(&turn->text, own - length);
    buffer_free(&plain.text);
}

static struct sample_turn render(const struct detection *detection, struct sample_parts parts)
{
    struct sample_turn turn = sample_turn_render(&detection->sampler, parts);
    drop_end_of_message(detection, &turn);
    return turn;
}

/* `calls` may be NULL. */
static bool reads_back(const struct detection *detection, const struct call_format *calls,
                       const struct sample_turn *turn)
{
    const struct reply_format *format = detection->format;
    struct reply_syntax syntax = {.text = &format->text, .calls = calls};
    const char *reply = strstr(buffer_text(&turn->text), SAMPLE_REASONING);
    if (reply)
        syntax.reasoning = (struct reasoning_cursor){REASONING_OPEN, 0, &format->reasoning};
    else if (!(reply = derive_reply(&detection->sampler, &format->reasoning, buffer_text(&turn->text))))
        return false;
    cJSON *tools = parse(SAMPLE_TOOLS, strlen(SAMPLE_TOOLS));
    struct reply_items items = {0};
    struct reply_parser *parser = reply_parser_create(syntax, tools, &items);
    reply_parser_feed(parser, reply, strlen(reply));
    reply_parser_finish(parser, false);
    bool same = are_parts(&items, turn->shown, detection->sampler.arguments);
    reply_parser_free(parser);
    reply_items_free(&items);
    cJSON_Delete(tools);
    return same;
}

/* Tries the forms in which templates take past calls, until one is rendered. */
static void render_calls(struct detection *detection)
{
    static const struct sampler forms[] = {
        {0}, {.arguments_as_text = true}, {.ids = IDS_NAMED}, {.needs_reasoning = true}};
    struct sampler plain = detection->sampler;
    for (size_t i = 0; i < 2 * COUNT_OF(forms); i++) {
        detection->sampler.ids = forms[i / 2].ids;
        detection->sampler.arguments_as_text = forms[i / 2].arguments_as_text;
        detection->sampler.needs_reasoning = forms[i / 2].needs_reasoning;
        buffer_free(&detection->calls.text);
        detection->calls = render(detection, (struct sample_parts){.calls = i % 2 ? 1 : 2});
        if (detection->calls.shown.calls > 0)
            return;
    }
    detection->sampler = plain;
}

static bool has_token(const struct detection *detection, const char *text)
{
    const struct tokenizer *tokenizer = detection->source->tokenizer;
    return tokenizer && reply_syntax_token_of(tokenizer, text) >= 0;
}

static void use_reasoning(struct reply_format *format, const struct known_reasoning *row)
{
    format->reasoning = row->marks;
    format->text = row->text;
}

static bool shows(const struct detection *detection, struct sample_parts parts, const char *mark)
{
    struct sample_turn turn = sample_turn_render(&detection->sampler, parts);
    bool found = strstr(buffer_text(&turn.text), mark);
    buffer_free(&turn.text);
    return found;
}

static bool prompts_with(const struct detection *detection, const char *mark)
{
    struct buffer prompt = {0};
    sample_turn_prompt(&detection->sampler, true, &prompt);
    bool found = strstr(buffer_text(&prompt), mark);
    buffer_free(&prompt);
    return found;
}

static bool derives_reasoning(struct detection *detection)
{
    struct reply_format *format = detection->format;
    bool ok = derive_reasoning(&detection->sampler, format);
    if (ok) {
        derive_text_ends(&detection->sampler, format);
        struct sample_turn turn = render(detection, (struct sample_parts){.reasoning = true, .text = true});
        ok = reads_back(detection, NULL, &turn);
        buffer_free(&turn.text);
    }
    if (!ok)
        *format = (struct reply_format){0};
    return ok;
}

/* Returns whether the marks are derived, and not those of a row. Many templates mention <think> only to
 * remove it from past turns, so for that mark a mention is not enough. */
static bool detect_reasoning(struct detection *detection)
{
    const struct known_reasoning *row = known_reasoning;
    while (row->name && !shows(detection, (struct sample_parts){true, true, 0}, row->marks.opener) &&
           !prompts_with(detection, row->marks.opener))
        row++;
    if (!row->name && derives_reasoning(detection))
        return true;
    if (!row->name && has_token(detection, known_reasoning->marks.closer))
        row = known_reasoning;
    for (const struct known_reasoning *other = known_reasoning + 1; !row->name && other->name; other++)
        if (chat_template_mentions(detection->source->template, other->marks.opener))
            row = other;
    use_reasoning(detection->format, row);
    return false;
}

/* A tagged value's white space counts, so there a row must agree with the template in that too. */
static bool row_fits(const struct detection *detection, const struct call_format *row)
{
    return detection->calls.shown.calls > 0 && strstr(detection->calls.text.data, row->value_end) &&
           reads_back(detection, row, &detection->calls);
}

static bool derives_calls(struct detection *detection)
{
    struct reply_format *format = detection->format;
    const struct sample_turn *turn = &detection->calls;
    const char *reply = derive_reply(&detection->sampler, &format->reasoning, turn->text.data);
    bool ok = reply && !sample_turn_end_mark(&detection->sampler, reply) &&
              derive_calls(reply, turn->shown.calls, &format->calls) &&
              reads_back(detection, &format->calls, turn);
    format->calls.ids = detection->sampler.ids;
    return ok;
}

/* Calls must also be found after reasoning and text, where the template can render that, and with any string
 * among their arguments. */
static bool reads_harder_turns(struct detection detection)
{
    const struct reply_format *format = detection.format;
    int count = detection.calls.shown.calls;
    struct sample_turn whole =
        render(&detection, (struct sample_parts){reply_format_reasons(format), true, count});
    bool ok =
        whole.shown.calls == 0 || whole.is_interrupted || reads_back(&detection, &format->calls, &whole);
    detection.sampler.arguments = SAMPLE_AWKWARD_ARGUMENTS;
    struct sample_turn awkward = render(&detection, (struct sample_parts){.calls = count});
    ok = ok && reads_back(&detection, &format->calls, &awkward);
    buffer_free(&whole.text);
    buffer_free(&awkward.text);
    return ok;
}

static const struct known_calls *row_by_marker(const struct detection *detection)
{
    const struct known_calls *row = known_calls;
    while (row->name && !(row->marker && chat_template_mentions(detection->source->template, row->marker)))
        row++;
    if (row->name || !sample_turn_shows_tools(&detection->sampler))
        return row;
    for (row = known_calls; row->name && !(row->marker && has_token(detection, row->marker));)
        row++;
    return row;
}

/* Whether the text has the start of a sample call in this format, whatever stands around it. */
static bool has_start_of_call(const struct buffer *text, const struct call_format *format)
{
    struct buffer pattern = {0};
    buffer_printf(&pattern, "%s%s", format->opener, format->head);
    enum match_result result = MATCH_FAILED;
    for (size_t start = 0; start < text->length && result != MATCH_WHOLE; start++) {
        struct pattern_match match = {.pattern = pattern.data};
        result = is_white_space(text->data[start]) ? MATCH_FAILED : MATCH_PARTIAL;
        for (size_t at = start; at < text->length && result == MATCH_PARTIAL; at++)
            result = pattern_advance(&match, text->data[at], at);
    }
    buffer_free(&pattern);
    return result == MATCH_WHOLE;
}

/* The commonest formats are also taken from a template whose past turns are not quite what a model writes. */
static const struct known_calls *row_by_start(const struct detection *detection)
{
    const struct known_calls *row = known_calls;
    while (row->name && !(row->is_preferred && row->format.style == ARGUMENTS_IN_OBJECT &&
                          has_start_of_call(&detection->calls.text, &row->format)))
        row++;
    return row;
}

static void detect_calls(struct detection *detection, bool derives_text)
{
    struct reply_format *format = detection->format;
    if (detection->calls.shown.calls == 0) {
        format->calls = row_by_marker(detection)->format;
        return;
    }
    const struct known_calls *row = known_calls;
    while (row->name && !(row->is_preferred && row_fits(detection, &row->format)))
        row++;
    format->calls = row->format;
    if (row->name)
        return;
    bool ok = derives_calls(detection);
    if (ok && derives_text)
        derive_text_ends(&detection->sampler, format);
    if (!ok || !reads_harder_turns(*detection))
        format->calls = row_by_start(detection)->format;
}

/* Of several rows with the flag's name, the one that fits the template is taken. */
static void choose_calls(struct detection *detection)
{
    struct reply_format *format = detection->format;
    for (const struct known_calls *row = known_calls; row->name; row++)
        if (format_is_chosen(CALL_PARSER_NAMES, detection->source->call_parser, row->name) &&
            (!reply_format_calls(format) || row_fits(detection, &row->format)))
            format->calls = row->format;
}

void reply_format_detect(struct reply_format *format, const struct format_source *source)
{
    *format = (struct reply_format){0};
    struct detection detection = {
        source, {source->template, source->end_marks, .arguments = SAMPLE_ARGUMENTS}, .format = format};
    bool derives_text = false;
    if (source->template) {
        render_calls(&detection);
        derives_text = detect_reasoning(&detection);
    }
    if (source->call_parser > 0)
        choose_calls(&detection);
    else if (source->template)
        detect_calls(&detection, derives_text);
    buffer_free(&detection.calls.text);
    format->arguments_as_text = detection.sampler.arguments_as_text;

    if (source->reasoning_parser == 0)
        return;
    const struct known_reasoning *row = known_reasoning; /* `none` has no row, and so gets the empty one */
    while (row->name && !format_is_chosen(REASONING_PARSER_NAMES, source->reasoning_parser, row->name))
        row++;
    use_reasoning(format, row);
}
