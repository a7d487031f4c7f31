#include "coordinator/text/tools/reasoning.h"

#include <string.h>

/* A grammar writes this many line breaks after the reasoning, and an answer may begin with more. */
#define BREAKS_AFTER_REASONING 2

#define SPACE " \n\t\r"

static bool is_space(char byte)
{
    return byte && strchr(SPACE, byte);
}

static void await_closer(struct reasoning_cursor *cursor, char byte)
{
    cursor->matched = byte == REASONING_CLOSER[cursor->matched] ? cursor->matched + 1 : byte == '<';
    if (cursor->matched == strlen(REASONING_CLOSER))
        *cursor = (struct reasoning_cursor){REASONING_CLOSED, 0};
}

static void await_opener(struct reasoning_cursor *cursor, char byte)
{
    if (byte == REASONING_OPENER[cursor->matched]) {
        if (++cursor->matched == strlen(REASONING_OPENER))
            *cursor = (struct reasoning_cursor){REASONING_OPEN, 0};
    } else if (cursor->matched == 0 && is_space(byte)) {
        return;
    } else if (cursor->state == REASONING_OPTIONAL) {
        *cursor = (struct reasoning_cursor){0};
    } else {
        /* The two marks share only their first byte. */
        *cursor = (struct reasoning_cursor){REASONING_UNDER_WAY, cursor->matched == 1};
        await_closer(cursor, byte);
    }
}

bool reasoning_advance(struct reasoning_cursor *cursor, char byte)
{
    if (cursor->state == REASONING_CLOSED) {
        if (byte != '\n' || ++cursor->matched == BREAKS_AFTER_REASONING)
            *cursor = (struct reasoning_cursor){0};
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

static size_t trimmed_length(const char *text, size_t length)
{
    while (length > 0 && is_space(text[length - 1]))
        length--;
    return length;
}

/* The last mark counts if only white space follows it. In the template's own ending, text may follow too,
 * unless the mark stands within a sentence, as it does in an instruction to use it. */
static struct reasoning_cursor after_last_mark(const char *prompt, size_t length, size_t ending)
{
    size_t last = trimmed_length(prompt, length);
    for (size_t end = last; end > 0 && (end == last || end > length - ending); end--) {
        bool opens = ends_with(prompt, end, REASONING_OPENER, strlen(REASONING_OPENER));
        if (!opens && !ends_with(prompt, end, REASONING_CLOSER, strlen(REASONING_CLOSER)))
            continue;
        size_t start = end - strlen(opens ? REASONING_OPENER : REASONING_CLOSER);
        if (end != last && start > 0 && prompt[start - 1] != '\n' && prompt[start - 1] != '>')
            break;
        struct reasoning_cursor cursor = {opens ? REASONING_OPEN : REASONING_CLOSED, 0};
        return advance_over(cursor, prompt + end, length - end);
    }
    return (struct reasoning_cursor){REASONING_OPTIONAL, 0};
}

struct reply_start reasoning_after_prompt(const char *prompt, size_t length, size_t ending)
{
    return (struct reply_start){.cursor = after_last_mark(prompt, length, ending)};
}

struct reply_start reasoning_after_unfinished(const char *prompt, size_t length, const char *message)
{
    size_t size = strlen(message);
    if (trimmed_length(prompt, length) == length)
        size = trimmed_length(message, size);
    size_t space = strspn(message, SPACE);
    space = space < size ? space : size;

    /* If the message contains reasoning marks, they decide the state. Otherwise the state is the one that the
     * template has left at the message's start. */
    struct reasoning_cursor before = {REASONING_OPTIONAL, 0};
    if (strncmp(message + space, REASONING_OPENER, strlen(REASONING_OPENER)) == 0)
        before.state = REASONING_OPTIONAL;
    else if (strstr(message, REASONING_CLOSER))
        before.state = REASONING_OPEN;
    else if (ends_with(prompt, length, message, size))
        before = after_last_mark(prompt, length - size, 0);
    else if (ends_with(prompt, length, message + space, size - space))
        before = after_last_mark(prompt, length - (size - space), 0);
    return (struct reply_start){advance_over(before, message, size), true, before};
}
