#include "coordinator/text/tools/reasoning.h"

#include <string.h>

/* A grammar writes this many line breaks after the reasoning, and an answer may begin with more. */
#define BREAKS_AFTER_REASONING 2

static void move_to(struct reasoning_cursor *cursor, enum reasoning_state state)
{
    cursor->state = state;
    cursor->matched = 0;
}

static void await_closer(struct reasoning_cursor *cursor, char byte)
{
    const char *closer = reasoning_marks_of(*cursor)->closer;
    cursor->matched = mark_advance(closer, cursor->matched, byte);
    if (!closer[cursor->matched])
        move_to(cursor, REASONING_CLOSED);
}

static void await_opener(struct reasoning_cursor *cursor, char byte)
{
    const char *opener = reasoning_marks_of(*cursor)->opener;
    size_t matched = cursor->matched;
    if (byte == opener[matched]) {
        if (!opener[++cursor->matched])
            move_to(cursor, REASONING_OPEN);
    } else if (matched == 0 && is_white_space(byte)) {
        return;
    } else if (cursor->state == REASONING_OPTIONAL) {
        move_to(cursor, REASONING_NONE);
    } else {
        /* What looked like the start of a second opener may be the start of the closer. */
        move_to(cursor, REASONING_UNDER_WAY);
        for (size_t i = 0; i < matched && cursor->state == REASONING_UNDER_WAY; i++)
            await_closer(cursor, opener[i]);
        if (cursor->state == REASONING_UNDER_WAY)
            await_closer(cursor, byte);
    }
}

bool reasoning_advance(struct reasoning_cursor *cursor, char byte)
{
    if (cursor->state == REASONING_CLOSED) {
        if (byte != '\n' || ++cursor->matched == BREAKS_AFTER_REASONING)
            move_to(cursor, REASONING_NONE);
        return byte != '\n';
    }
    if (cursor->state == REASONING_UNDER_WAY)
        await_closer(cursor, byte);
    else if (cursor->state != REASONING_NONE)
        await_opener(cursor, byte);
    return cursor->state == REASONING_NONE;
}

static struct reasoning_cursor advance_over(struct reasoning_cursor cursor, const char *text, size_t length)
{
    for (size_t i = 0; i < length && cursor.state != REASONING_NONE; i++)
        reasoning_advance(&cursor, text[i]);
    return cursor;
}

static bool ends_with(const char *text, size_t length, const char *ending, size_t ending_length)
{
    return length >= ending_length && memcmp(text + length - ending_length, ending, ending_length) == 0;
}

/* A closer of several units, as in harmony, is also what starts any turn. So it counts only after an opener.
 */
static bool closes_reasoning(const struct reasoning_marks *marks, const char *prompt, size_t end)
{
    size_t length = strlen(marks->closer);
    return ends_with(prompt, end, marks->closer, length) &&
           (pattern_unit(marks->closer) == length ||
            ends_with(prompt, length_without_white_space(prompt, end - length), marks->opener,
                      strlen(marks->opener)));
}

/* The last mark counts if only white space follows it. In the template's own ending, text may follow too,
 * unless the mark stands within a sentence, as it does in an instruction to use it. */
static struct reasoning_cursor after_last_mark(const struct reasoning_marks *marks, const char *prompt,
                                               size_t length, size_t ending)
{
    size_t last = length_without_white_space(prompt, length);
    for (size_t end = last; end > 0 && (end == last || end > length - ending); end--) {
        bool opens = ends_with(prompt, end, marks->opener, strlen(marks->opener));
        if (!opens && !closes_reasoning(marks, prompt, end))
            continue;
        size_t start = end - strlen(opens ? marks->opener : marks->closer);
        if (end != last && start > 0 && prompt[start - 1] != '\n' && prompt[start - 1] != '>')
            break;
        struct reasoning_cursor cursor = {opens ? REASONING_OPEN : REASONING_CLOSED, 0, marks};
        return advance_over(cursor, prompt + end, length - end);
    }
    return (struct reasoning_cursor){REASONING_OPTIONAL, 0, marks};
}

struct reply_start reasoning_after_prompt(const struct reasoning_marks *marks, const char *prompt,
                                          size_t length, size_t ending)
{
    return (struct reply_start){.cursor = after_last_mark(marks, prompt, length, ending)};
}

struct reply_start reasoning_after_unfinished(const struct reasoning_marks *marks, const char *prompt,
                                              size_t length, const char *message)
{
    size_t size = strlen(message);
    if (length_without_white_space(prompt, length) == length)
        size = length_without_white_space(message, size);
    size_t space = strspn(message, WHITE_SPACE);
    space = space < size ? space : size;

    /* If the message contains reasoning marks, they decide the state. Otherwise the state is the one that the
     * template has left at the message's start. */
    struct reasoning_cursor before = {REASONING_OPTIONAL, 0, marks};
    if (strncmp(message + space, marks->opener, strlen(marks->opener)) == 0)
        before.state = REASONING_OPTIONAL;
    else if (strstr(message, marks->closer))
        before.state = REASONING_OPEN;
    else if (ends_with(prompt, length, message, size))
        before = after_last_mark(marks, prompt, length - size, 0);
    else if (ends_with(prompt, length, message + space, size - space))
        before = after_last_mark(marks, prompt, length - (size - space), 0);
    return (struct reply_start){advance_over(before, message, size), true, before};
}
