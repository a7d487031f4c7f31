/* Tokens and finish reasons as TGI writes them, which KServe's generate extension does too. */
#pragma once

#include "coordinator/api/inference.h"

/* "length", "eos_token" or "stop_sequence". */
const char *tgi_finish_reason(const struct choice *choice);

/* Each appends one JSON value. A token is {id, text, logprob, special}. */
void tgi_write_token(const struct choice *choice, size_t index, struct buffer *out);
void tgi_write_newest_token(const struct choice *choice, struct buffer *out);
void tgi_write_tokens(const struct choice *choice, struct buffer *out);
/* The likeliest alternatives at token `index`. */
void tgi_write_top_tokens(const struct choice *choice, size_t index, struct buffer *out);
/* The prompt's tokens, if they were scored. */
void tgi_write_prefill(const struct choice *choice, struct buffer *out);
