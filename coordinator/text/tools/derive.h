/* Derives a format's patterns from sample turns: the texts between the known words are the joints of the
 * format, and what two joints share belongs to the part that they both touch. The result is a guess until
 * detect.c has read samples back with it. */
#pragma once

#include "coordinator/text/tools/sample_turn.h"

/* Sets the marks of reasoning, and the opener of the text after it. False if the template shows none. */
bool derive_reasoning(const struct sampler *sampler, struct reply_format *format);
/* Sets the marks that end text. The format's calls must have been set, if it has any. */
void derive_text_ends(const struct sampler *sampler, struct reply_format *format);
/* `reply` is a turn of `count` calls and nothing else, as `derive_reply` gives it. */
bool derive_calls(const char *reply, int count, struct call_format *format);

/* Returns what the model would write of a turn that has no reasoning: its text after the prompt and after any
 * empty reasoning. Returns NULL if the turn does not go on from the prompt. */
const char *derive_reply(const struct sampler *sampler, const struct reasoning_marks *marks,
                         const char *turn);
