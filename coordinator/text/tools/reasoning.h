/* Tracks whether a reply is in its reasoning or in its answer. The parser, the stop strings and the thinking
 * budget all use this cursor, so they agree on where the answer starts. */
#pragma once

#include "coordinator/text/tools/formats.h"

enum reasoning_state {
    REASONING_NONE,      /* in the answer */
    REASONING_OPTIONAL,  /* only white space so far, so the opener may still come */
    REASONING_OPEN,      /* after the opener, with only white space since; a repeated opener is skipped */
    REASONING_UNDER_WAY, /* in the text of the reasoning */
    REASONING_CLOSED,    /* after the closer, where up to two line breaks are not yet the answer */
};

/* All zeros is a reply without reasoning. */
struct reasoning_cursor {
    enum reasoning_state state;
    size_t matched; /* bytes of the awaited mark read so far; after the closer, line breaks */
    const struct reasoning_marks *marks; /* NULL stands for <think> and </think> */
};

static inline const struct reasoning_marks *reasoning_marks_of(struct reasoning_cursor cursor)
{
    return cursor.marks ? cursor.marks : &known_reasoning->marks;
}

/* Reads one byte, and returns whether it belongs to the answer. If it does and the state was
 * REASONING_OPTIONAL, all earlier bytes belong to the answer too. */
bool reasoning_advance(struct reasoning_cursor *cursor, char byte);

static inline bool reasoning_is_inside(struct reasoning_cursor cursor)
{
    return cursor.state == REASONING_OPEN || cursor.state == REASONING_UNDER_WAY;
}

/* The state in which a chat's prompt leaves the reply, for a model that reasons. */
struct reply_start {
    struct reasoning_cursor cursor;
    bool continues;                         /* the reply continues the last message's text */
    struct reasoning_cursor before_message; /* if so, the cursor at the start of that text */
};

/* For a prompt that starts a new message. Its last `ending` bytes come from the chat template, and not from a
 * message. */
struct reply_start reasoning_after_prompt(const struct reasoning_marks *marks, const char *prompt,
                                          size_t length, size_t ending);
/* For a prompt that ends with the text of an unfinished `message`, which the template may have trimmed. */
struct reply_start reasoning_after_unfinished(const struct reasoning_marks *marks, const char *prompt,
                                              size_t length, const char *message);
