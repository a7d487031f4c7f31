/* The form that a request asks of an answer: a schema, a regular expression, a grammar or a choice. Runs on
 * worker threads. */
#pragma once

#include "coordinator/api/api.h"

/* Set `model` and leave the rest zero, which is free text. It refers to the request's body. */
struct answer_form {
    const struct served_model *model;
    const char *field; /* the field that asked for it; NULL if none did */
    enum grammar_answer kind;
    const cJSON *source;
    cJSON *parsed; /* the source, if it came as JSON text */
};

void answer_form_free(struct answer_form *form);

/* Fails if another field has already given a form. */
bool answer_form_set(struct answer_form *form, const char *field, enum grammar_answer kind,
                     const cJSON *source, struct error *error);
/* Reads vLLM's and ms-swift's `structured_outputs`, `structured_outputs_regex` and `guided_*`. */
bool answer_form_read_extensions(struct answer_form *form, const cJSON *body, struct error *error);
/* Reads OpenAI's `response_format`, or TGI's forms of it, which have a `value`. `typed` may be NULL. */
bool answer_form_read_typed(struct answer_form *form, const char *field, const cJSON *typed,
                            struct error *error);
