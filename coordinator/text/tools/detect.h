/* Finds a model's format from its chat template, so that a new model with a known shape of calls needs no
 * code. A format counts only if the parser reads the template's own sample turns back with it. */
#pragma once

#include "coordinator/text/jinja/chat_template.h"
#include "coordinator/text/tokenizer/tokenizer.h"
#include "coordinator/text/tools/formats.h"

struct format_source {
    const struct chat_template *template; /* may be NULL */
    const struct tokenizer *tokenizer;    /* may be NULL */
    const char *const *end_marks;         /* the texts of the model's end tokens, and then NULL */
    /* The flags, as numbers of entries in CALL_PARSER_NAMES and REASONING_PARSER_NAMES. 0 is `auto`. */
    int32_t call_parser;
    int32_t reasoning_parser;
};

/* Leaves empty the parts of the format that it does not find. */
void reply_format_detect(struct reply_format *format, const struct format_source *source);
