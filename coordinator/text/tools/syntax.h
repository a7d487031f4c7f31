/* The part of a model's format that applies to one reply. The parser reads it, and grammars write it. */
#pragma once

#include "coordinator/text/tokenizer/tokenizer.h"
#include "coordinator/text/tools/reasoning.h"

/* All zeros is plain text. The formats must outlive it. */
struct reply_syntax {
    struct reasoning_cursor reasoning; /* at the reply's start */
    const struct text_marks *text;     /* may be NULL */
    const struct call_format *calls;   /* NULL if the reply is not searched for calls */
    bool one_call;                     /* at most one call is allowed */
    bool calls_alone; /* a reply is either calls or content, so content is not searched for calls */
};

/* Whether the parser would miss a mark if special tokens were left out of the text. */
bool reply_syntax_needs_special_tokens(const struct reply_syntax *syntax, const struct tokenizer *tokenizer);

/* The token that spells the text, or -1 if there is none. */
int32_t reply_syntax_token_of(const struct tokenizer *tokenizer, const char *text);
