/* Renders an assistant's turn of known words with a chat template, to show how its model writes a reply. */
#pragma once

#include "coordinator/text/jinja/chat_template.h"
#include "coordinator/text/tools/formats.h"

/* The words have no lone digit, which would be taken for a call's number. The keys are in alphabetical order,
 * since some templates sort them. */
#define SAMPLE_REASONING "Qreasoning"
#define SAMPLE_TEXT "Qtext"
#define SAMPLE_NAME "qfirst"
#define SAMPLE_SECOND_NAME "qsecond"
#define SAMPLE_ID "qcallidaa"
#define SAMPLE_SECOND_ID "qcallidbb"
#define SAMPLE_STRING_KEY "qkeya"
#define SAMPLE_STRING "Qstring"
#define SAMPLE_LIST_KEY "qkeyb"
#define SAMPLE_NUMBER_KEY "qkeyc"
#define SAMPLE_NUMBER "90471"
#define SAMPLE_LAST_KEY "qkeyd"
#define SAMPLE_LAST_NUMBER "90472"
#define SAMPLE_ARGUMENTS_WITH(string)                                                           \
    "{\"" SAMPLE_STRING_KEY "\": \"" string "\", \"" SAMPLE_LIST_KEY "\": [{\"qkey\": true}], " \
    "\"" SAMPLE_NUMBER_KEY "\": " SAMPLE_NUMBER ", \"" SAMPLE_LAST_KEY "\": " SAMPLE_LAST_NUMBER "}"
#define SAMPLE_ARGUMENTS SAMPLE_ARGUMENTS_WITH(SAMPLE_STRING)
/* Shows whether a template escapes or wraps strings in a way that the parser does not know. */
#define SAMPLE_AWKWARD_ARGUMENTS SAMPLE_ARGUMENTS_WITH("a <b> & \\\"c\\\" 'd' \\\\n\\ne")

struct sampler {
    const struct chat_template *template;
    const char *const *end_marks; /* the texts of the model's end tokens, and then NULL */
    /* The form in which the template takes past calls. */
    enum id_style ids;
    bool arguments_as_text;
    bool needs_reasoning;  /* a turn without reasoning must have an empty one */
    const char *arguments; /* of each call, as JSON */
};

struct sample_parts {
    bool reasoning;
    bool text;
    int calls; /* up to 2 */
};

struct sample_turn {
    struct sample_parts shown; /* the parts that the template has rendered */
    struct buffer text;        /* from the end of the question's text to the end token after the last part */
    bool has_end_mark;         /* otherwise the text is all that the template wrote */
    bool is_interrupted;       /* an end token stands between the parts, so no model writes it in one reply */
};

/* A template that raises an error shows no parts. The caller frees the text. */
struct sample_turn sample_turn_render(const struct sampler *sampler, struct sample_parts parts);
/* Appends the prompt from the end of the question's text, with the template's switch for reasoning. */
void sample_turn_prompt(const struct sampler *sampler, bool thinking, struct buffer *out);
/* The first end token in the text, or NULL. */
const char *sample_turn_end_mark(const struct sampler *sampler, const char *text);
/* Whether a prompt has the tools that it is given. */
bool sample_turn_shows_tools(const struct sampler *sampler);
