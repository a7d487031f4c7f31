/* How a model marks reasoning, text and tool calls in a reply. A format is data: the parser, the grammars and
 * the writer of past calls all follow it. All texts here are patterns (pattern.h), and empty where a format
 * has nothing. */
#pragma once

#include <stdint.h>

#include "coordinator/text/tools/pattern.h"

struct reasoning_marks {
    char opener[PATTERN_BYTES];
    char closer[PATTERN_BYTES];
};

/* Some models wrap their answer too. The parser drops these marks wherever they stand in the text. */
struct text_marks {
    char opener[PATTERN_BYTES];
    char closer[PATTERN_BYTES];
    char before_calls[PATTERN_BYTES]; /* takes the place of `closer` if calls follow */
    char other_opener[PATTERN_BYTES]; /* read, but never written */
};

enum argument_style {
    /* The call is one JSON object, with the name and the arguments as members. `head` has the object's start
     * and `tail` its closing brace, but the parser takes the members in any order. */
    ARGUMENTS_IN_OBJECT,
    ARGUMENTS_JSON,     /* a JSON object stands between `head` and `tail` */
    ARGUMENTS_TAGGED,   /* each value stands between marks; a string is neither quoted nor escaped */
    ARGUMENTS_LITERALS, /* each value is a literal: see literal.h */
};

/* The call ids that a template needs in past turns. */
enum id_style {
    IDS_ANY,
    IDS_SHORT, /* nine letters and digits */
    IDS_NAMED, /* functions.NAME:NUMBER, since the template prints the id in place of the name */
};

/* A run of calls is:    opener  head ARGUMENTS tail  separator  head ARGUMENTS tail ...  closer
 * Tagged arguments and literals are:    key VALUE value_end  comma  key VALUE value_end ... */
struct call_format {
    enum argument_style style;
    enum id_style ids;
    char opener[PATTERN_BYTES];
    char head[PATTERN_BYTES];
    char tail[PATTERN_BYTES];
    char separator[PATTERN_BYTES];
    char closer[PATTERN_BYTES];

    char key[PATTERN_BYTES];
    char string_key[PATTERN_BYTES]; /* takes the place of `key` before a string, if the format marks those */
    char value_end[PATTERN_BYTES];
    char comma[PATTERN_BYTES];
    char quote[PATTERN_BYTES]; /* of literals, if a mark stands around their strings */

    /* What models write beside the form above. */
    char lead[PATTERN_BYTES];           /* may come before `opener` */
    char trail[PATTERN_BYTES];          /* may come after `closer` */
    char other_heads[3][PATTERN_BYTES]; /* each is read in place of `opener` and `head` together */
};

/* All zeros is a model that writes only text. */
struct reply_format {
    struct reasoning_marks reasoning;
    struct text_marks text;
    struct call_format calls;
    bool arguments_as_text; /* the template takes the arguments of past calls only as JSON text */
};

static inline bool reply_format_reasons(const struct reply_format *format)
{
    return *format->reasoning.closer;
}

static inline bool reply_format_calls(const struct reply_format *format)
{
    return *format->calls.head;
}

/* The model's format of calls or, if it has none, Llama's, which is bare JSON that any model can write. */
const struct call_format *reply_format_calls_to_write(const struct reply_format *format);

/* Copies the first tag of a run of calls. Returns false for a format that has none, whose calls count only at
 * the start of a reply, and with the name of a tool that was offered. */
bool call_format_tag(const struct call_format *format, char tag[PATTERN_BYTES]);

/* The formats that are known by name. The flags take vLLM's names; `=` joins those that mean the same. */

#define CALL_PARSER_NAMES                                                                                    \
    "auto|hermes=granite4|llama3_json=llama4_json|mistral|qwen3_coder=qwen3_xml=step3p5|seed_oss|glm45|"     \
    "glm47|minimax|minimax_m2|kimi_k2|deepseek_v3|deepseek_v31|deepseek_v32|deepseek_v4|openai|gemma4|lfm2|" \
    "pythonic=llama4_pythonic|granite"
#define REASONING_PARSER_NAMES                                                                    \
    "auto|none|qwen3=deepseek_r1=deepseek_v3=deepseek_v4=glm45=glm47=kimi_k2=minimax_m2=step3p5=" \
    "nemotron_v3|openai_gptoss|gemma4|mistral|granite|seed_oss"

struct known_calls {
    const char *name; /* several rows may share one */
    /* A template that renders no calls gets this row if it mentions this text, or if it shows tools and the
     * tokenizer has this token. May be NULL. */
    const char *marker;
    /* The row knows more than a template shows, so it is chosen whenever it reads the template's calls. */
    bool is_preferred;
    struct call_format format;
};

struct known_reasoning {
    const char *name;
    struct reasoning_marks marks;
    struct text_marks text;
};

/* Both lists end with a row without a name. The first row of reasoning is <think>. */
extern const struct known_calls known_calls[];
extern const struct known_reasoning known_reasoning[];

/* The first row of that name, or NULL. */
const struct call_format *call_format_named(const char *name);

/* Whether `name` is the first name of entry number `choice` in one of the two lists of names above. */
bool format_is_chosen(const char *names, int32_t choice, const char *name);
