#include "coordinator/text/tools/derive.h"

#include <ctype.h>

#include "base/numbers.h"

/* A text between two known words. All zeros is empty. */
struct joint {
    char text[4 * PATTERN_BYTES];
};

/* How many bytes of whole units both texts start with. */
static size_t common_prefix(const char *first, const char *second)
{
    size_t length = 0;
    for (size_t unit; (unit = pattern_unit(first + length)) > 0; length += unit)
        if (unit != pattern_unit(second + length) || memcmp(first + length, second + length, unit) != 0)
            break;
    return length;
}

/* How many bytes of whole units both texts end with. */
static size_t common_suffix(const char *first, const char *second)
{
    while (strcmp(first, second) != 0) {
        const char **longer = strlen(first) > strlen(second) ? &first : &second;
        *longer += pattern_unit(*longer);
    }
    return strlen(first);
}

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

/* Appends to a pattern. False if the result would be too long. */
static bool append(char pattern[PATTERN_BYTES], const char *text, size_t length)
{
    size_t used = strlen(pattern);
    if (used + length >= PATTERN_BYTES)
        return false;
    memcpy(pattern + used, text, length);
    pattern[used + length] = '\0';
    return true;
}

static bool append_all(char pattern[PATTERN_BYTES], const char *text)
{
    return append(pattern, text, strlen(text));
}

static bool set_trimmed(char pattern[PATTERN_BYTES], const char *text, size_t length)
{
    size_t space = MIN(strspn(text, WHITE_SPACE), length);
    *pattern = '\0';
    return append(pattern, text + space, length_without_white_space(text + space, length - space));
}

/* The text from `start` to `end`, with holes for the samples' names and ids and for lone digits. Either
 * pointer may be NULL, which gives an empty joint. */
static struct joint joint_between(const char *start, const char *end)
{
    static const char *const holes[][2] = {{SAMPLE_NAME, HOLE_NAME},
                                           {SAMPLE_SECOND_NAME, HOLE_NAME},
                                           {SAMPLE_ID, HOLE_ID},
                                           {SAMPLE_SECOND_ID, HOLE_ID}};
    struct joint joint = {0};
    size_t length = 0;
    for (const char *at = start; at && end && at < end && length + 1 < sizeof joint.text; at++) {
        char byte = *at;
        if (isdigit((unsigned char)byte) && at > start && strchr(":\"", at[-1]) &&
            !isalnum((unsigned char)at[1]))
            byte = *HOLE_INDEX;
        for (size_t i = 0; i < COUNT_OF(holes) && byte == *at; i++) {
            if (starts_with(at, holes[i][0])) {
                byte = *holes[i][1];
                at += strlen(holes[i][0]) - 1;
            }
        }
        joint.text[length++] = byte;
    }
    return joint;
}

/* These two take and give NULL for a word that is missing. */
static const char *find(const char *text, const char *word)
{
    return text ? strstr(text, word) : NULL;
}

static const char *after(const char *text, const char *word)
{
    const char *found = find(text, word);
    return found ? found + strlen(word) : NULL;
}

static const char *skip_empty_reasoning(const char *text, const struct reasoning_marks *marks)
{
    const char *const steps[] = {marks->opener, marks->closer};
    for (size_t i = 0; i < COUNT_OF(steps); i++)
        if (*steps[i] && starts_with(skip_white_space(text), steps[i]))
            text = skip_white_space(text) + strlen(steps[i]);
    return text;
}

const char *derive_reply(const struct sampler *sampler, const struct reasoning_marks *marks, const char *turn)
{
    struct buffer prompt = {0};
    sample_turn_prompt(sampler, true, &prompt);
    size_t shared = common_prefix(buffer_text(&prompt), turn);
    const char *unshared = skip_empty_reasoning(buffer_text(&prompt) + shared, marks);
    bool goes_on = !*skip_white_space(unshared);
    buffer_free(&prompt);
    return goes_on ? skip_empty_reasoning(turn + shared, marks) : NULL;
}

/* `before` is a turn's text up to its reasoning. The opener is the part that a prompt or a turn without
 * reasoning lacks. Where all have it, it is what the prompt ends with. */
static bool derive_opener(const struct sampler *sampler, const char *before, struct reasoning_marks *marks)
{
    struct buffer prompts[2] = {0};
    sample_turn_prompt(sampler, true, &prompts[0]);
    sample_turn_prompt(sampler, false, &prompts[1]);
    struct sample_turn plain = sample_turn_render(sampler, (struct sample_parts){.text = true});
    const char *prompt = buffer_text(&prompts[0]);
    size_t shared = MIN(common_prefix(before, prompt), common_prefix(before, buffer_text(&prompts[1])));
    if (!*skip_white_space(before + shared))
        shared = MIN(shared, common_prefix(before, buffer_text(&plain.text)));

    const char *opener = before + shared;
    if (!*skip_white_space(opener) && !strstr(prompt + shared, marks->closer))
        opener = prompt + shared;
    for (const char *unit = before; !*skip_white_space(opener) && *unit; unit += pattern_unit(unit))
        if (!*skip_white_space(unit + pattern_unit(unit)))
            opener = unit;
    bool ok = set_trimmed(marks->opener, opener, strlen(opener)) && *marks->opener;
    buffer_free(&prompts[0]);
    buffer_free(&prompts[1]);
    buffer_free(&plain.text);
    return ok;
}

/* For a template that shows reasoning only before calls. The closer is taken to be one tag, and the text's
 * opener is what a turn of text starts with. */
static bool derive_from_call(const struct sampler *sampler, const char *turn, struct reply_format *format)
{
    const char *rest = after(turn, SAMPLE_REASONING);
    rest = rest ? skip_white_space(rest) : "";
    if (!pattern_starts_with_tag(rest) || !append(format->reasoning.closer, rest, pattern_unit(rest)) ||
        !derive_opener(sampler, joint_between(turn, find(turn, SAMPLE_REASONING)).text, &format->reasoning))
        return false;
    struct sample_turn plain = sample_turn_render(sampler, (struct sample_parts){.text = true});
    const char *reply = derive_reply(sampler, &format->reasoning, buffer_text(&plain.text));
    struct joint opener = joint_between(reply, find(reply, SAMPLE_TEXT));
    buffer_free(&plain.text);
    return set_trimmed(format->text.opener, opener.text, strlen(opener.text));
}

/* What stands between reasoning and text is the closer as far as calls have it too, and then the text's
 * opener. `call` may be NULL. */
static bool derive_from_text(const struct sampler *sampler, const char *turn, const char *call,
                             struct reply_format *format)
{
    const char *to_text = after(turn, SAMPLE_REASONING);
    const char *to_call = after(call, SAMPLE_REASONING);
    struct joint between = joint_between(to_text, find(to_text, SAMPLE_TEXT));
    size_t closer = to_call ? common_prefix(between.text, to_call) : strlen(between.text);
    return set_trimmed(format->reasoning.closer, between.text, closer) && *format->reasoning.closer &&
           set_trimmed(format->text.opener, between.text + closer, strlen(between.text + closer)) &&
           derive_opener(sampler, joint_between(turn, find(turn, SAMPLE_REASONING)).text, &format->reasoning);
}

bool derive_reasoning(const struct sampler *sampler, struct reply_format *format)
{
    struct sample_turn answer = sample_turn_render(sampler, (struct sample_parts){true, true, 0});
    struct sample_turn call = sample_turn_render(sampler, (struct sample_parts){true, false, 1});
    const char *with_call = call.shown.calls > 0 && !call.is_interrupted ? call.text.data : NULL;
    bool ok = answer.shown.reasoning
                  ? !answer.is_interrupted && derive_from_text(sampler, answer.text.data, with_call, format)
                  : derive_from_call(sampler, with_call, format);
    buffer_free(&answer.text);
    buffer_free(&call.text);
    return ok;
}

void derive_text_ends(const struct sampler *sampler, struct reply_format *format)
{
    struct text_marks *marks = &format->text;
    struct sample_turn answer = sample_turn_render(sampler, (struct sample_parts){.text = true});
    const char *rest = after(buffer_text(&answer.text), SAMPLE_TEXT);
    if (rest && answer.has_end_mark)
        set_trimmed(marks->closer, rest, strlen(rest));
    buffer_free(&answer.text);

    struct sample_turn both = sample_turn_render(sampler, (struct sample_parts){.text = true, .calls = 1});
    rest = after(buffer_text(&both.text), SAMPLE_TEXT);
    struct joint between = joint_between(rest, find(rest, SAMPLE_NAME));
    struct buffer start = {0};
    buffer_printf(&start, "%s%.*s", format->calls.opener, (int)strcspn(format->calls.head, HOLE_NAME),
                  format->calls.head);
    size_t own = common_suffix(between.text, start.data);
    if (*marks->opener && !both.is_interrupted && own >= strlen(skip_white_space(start.data)))
        set_trimmed(marks->before_calls, between.text, strlen(between.text) - own);
    buffer_free(&start);
    buffer_free(&both.text);
}

/* Where a sample call's parts lie. */
struct call_places {
    const char *name;
    const char *arguments_start; /* the opening brace of JSON, or else the first key */
    const char *arguments_end;   /* after the closing brace of JSON, or else after the last value */
    bool is_json;
};

static struct call_places find_call(const char *text, const char *name)
{
    struct call_places places = {.name = find(text, name)};
    places.arguments_start = find(places.name, SAMPLE_STRING_KEY);
    places.arguments_end = after(places.arguments_start, SAMPLE_LAST_NUMBER);
    if (!places.arguments_end)
        return (struct call_places){0};
    const char *quote = places.arguments_start - 1;
    const char *brace = text + length_without_white_space(text, (size_t)(quote - text)) - 1;
    places.is_json = *quote == '"' && *brace == '{' && *skip_white_space(places.arguments_end) == '}';
    if (places.is_json) {
        places.arguments_start = brace;
        places.arguments_end = skip_white_space(places.arguments_end) + 1;
    }
    return places;
}

/* The joint between a key and a value that is no string, with a hole where it names the value's type. */
static bool append_typed(char pattern[PATTERN_BYTES], const char *joint)
{
    const char *word = strstr(joint, "number") ? "number" : "integer";
    const char *type = strstr(joint, word);
    return type ? append(pattern, joint, (size_t)(type - joint)) && append_all(pattern, HOLE_TYPE) &&
                      append_all(pattern, type + strlen(word))
                : append_all(pattern, joint);
}

/* Takes the marks of single arguments off the end of `to_arguments` and the start of `ending`, which is the
 * text after the last value of the reply. */
static bool derive_members(const char *first_key, struct joint *to_arguments, const char *ending,
                           struct call_format *format)
{
    const char *string_key = after(first_key, SAMPLE_STRING_KEY);
    const char *number_key = after(first_key, SAMPLE_NUMBER_KEY);
    const char *number = after(number_key, SAMPLE_NUMBER);
    if (!find(string_key, SAMPLE_STRING) || !find(number, SAMPLE_LAST_KEY))
        return false;
    struct joint to_string = joint_between(string_key, find(string_key, SAMPLE_STRING));
    struct joint to_number = joint_between(number_key, find(number_key, SAMPLE_NUMBER));
    struct joint to_key = joint_between(number, find(number, SAMPLE_LAST_KEY));
    size_t value_end = common_prefix(to_key.text, ending);
    const char *rest = to_key.text + value_end;
    size_t lead = common_suffix(rest, to_arguments->text);
    const char *before_key = rest + strlen(rest) - lead;
    to_arguments->text[strlen(to_arguments->text) - lead] = '\0';

    const char *quote =
        starts_with(to_string.text, to_number.text) ? to_string.text + strlen(to_number.text) : "";
    bool is_quoted = *quote && starts_with(after(string_key, SAMPLE_STRING), quote);
    bool marks_strings = !is_quoted && strcmp(to_string.text, to_number.text) != 0;
    format->style = is_quoted ? ARGUMENTS_LITERALS : ARGUMENTS_TAGGED;
    return append(format->value_end, to_key.text, value_end) &&
           append(format->comma, rest, (size_t)(before_key - rest)) && append_all(format->key, before_key) &&
           append_all(format->key, HOLE_KEY) && append_typed(format->key, to_number.text) &&
           append_all(format->quote, is_quoted && quote[1] ? quote : "") &&
           (!marks_strings ||
            (append_all(format->string_key, before_key) && append_all(format->string_key, HOLE_KEY) &&
             append_all(format->string_key, to_string.text))) &&
           *skip_white_space(to_number.text) && *skip_white_space(to_string.text) &&
           (is_quoted || *skip_white_space(format->value_end));
}

/* Whether the head opens an object that has the name as a member's value. */
static bool opens_object(const char *head)
{
    const char *brace = strchr(head, '{');
    const char *name = strrchr(head, *HOLE_NAME);
    return brace && brace < name && name[-1] == '"' && name[1] == '"' && *skip_white_space(name + 2) == ',';
}

/* An object's members after the arguments, such as an id, need be neither read nor written. */
static bool drop_later_members(struct call_format *format)
{
    const char *brace = strchr(format->tail, '}');
    if (brace)
        memmove(format->tail, brace, strlen(brace) + 1);
    return brace;
}

bool derive_calls(const char *reply, int count, struct call_format *format)
{
    *format = (struct call_format){.style = ARGUMENTS_JSON};
    struct call_places first = find_call(reply, SAMPLE_NAME);
    struct call_places last = count > 1 ? find_call(first.arguments_end, SAMPLE_SECOND_NAME) : first;
    if (!first.name || !last.name)
        return false;
    const char *start = pattern_starts_with_tag(skip_white_space(reply)) ? skip_white_space(reply) : reply;
    struct joint opening = joint_between(start, first.name);
    struct joint to_arguments = joint_between(first.name, first.arguments_start);
    struct joint between = count > 1 ? joint_between(first.arguments_end, last.name) : (struct joint){0};
    struct joint ending = joint_between(last.arguments_end, last.arguments_end + strlen(last.arguments_end));
    if (!first.is_json && !derive_members(first.arguments_start, &to_arguments, ending.text, format))
        return false;

    const char *to_end = ending.text + strlen(format->value_end);
    const char *to_next = between.text + MIN(strlen(format->value_end), strlen(between.text));
    size_t tail = count > 1 ? common_prefix(to_end, to_next) : strlen(to_end);
    to_next += count > 1 ? tail : 0;
    size_t lead = count > 1 ? common_suffix(opening.text, to_next) : strlen(opening.text);
    size_t opener = strlen(opening.text) - lead;
    bool ok = append(format->opener, opening.text, opener) &&
              append_all(format->head, opening.text + opener) &&
              append_all(format->head, to_arguments.text) && append(format->tail, to_end, tail) &&
              append(format->separator, to_next, count > 1 ? strlen(to_next) - lead : 0) &&
              append(format->closer, to_end + tail,
                     length_without_white_space(to_end + tail, strlen(to_end + tail)));
    if (ok && !*format->closer) { /* then the reply may end before the tail's last white space */
        size_t kept = length_without_white_space(format->tail, tail);
        struct joint separator =
            joint_between(format->separator, format->separator + strlen(format->separator));
        *format->separator = '\0';
        ok = append_all(format->separator, format->tail + kept) &&
             append_all(format->separator, separator.text);
        format->tail[kept] = '\0';
    }
    if (!ok || !first.is_json)
        return ok && *skip_white_space(format->tail);
    if (!opens_object(format->head))
        return true;
    format->style = ARGUMENTS_IN_OBJECT;
    return drop_later_members(format);
}
