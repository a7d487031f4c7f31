/* The three shapes in which OpenAI's and vLLM's replies give logprobs. Each appends one JSON value. */
#pragma once

#include "coordinator/api/openai.h"

/* This and the next write the choice's tokens from `first` on. */
void openai_write_chat_logprobs(struct openai_inference *self, const struct choice *choice, size_t first,
                                struct buffer *out);
/* With `echo`, the prompt's tokens come before token 0. `characters` counts the text so far. */
void openai_write_completion_logprobs(struct openai_inference *self, const struct choice *choice,
                                      size_t first, size_t *characters, struct buffer *out);

void openai_write_prompt_logprobs(struct openai_inference *self, const struct prompt *prompt,
                                  struct buffer *out);
