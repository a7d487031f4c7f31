/* Structured output: computes which tokens may come next, so that a reply fits a JSON schema, a regular
 * expression, a context-free grammar, a list of choices or a list of tools. Every token that a mask allows
 * can be followed by others to a valid end. Masks depend only on the grammar and on the tokens so far, never
 * on what is cached. */
#pragma once

#include "base/json.h"
#include "coordinator/text/tokenizer/tokenizer.h"
#include "coordinator/text/tools/syntax.h"

/* Compiling: call these on any thread but the event loop's, since it can take a large part of a second. */

enum grammar_answer {
    ANSWER_TEXT,        /* anything */
    ANSWER_NONE,        /* the reply must call a tool */
    ANSWER_JSON_OBJECT, /* any JSON object */
    ANSWER_JSON_SCHEMA, /* `source` is the schema */
    ANSWER_REGEX,       /* `source` is a string, which the whole answer matches */
    ANSWER_CHOICE,      /* `source` is a list of strings */
    ANSWER_GRAMMAR,     /* `source` is a string in EBNF or in Lark's syntax */
};

/* A reply is reasoning, if the syntax has it, and then an answer or calls. */
struct grammar_request {
    enum grammar_answer answer;
    const cJSON *source;
    /* NULL, or a list of {name, parameters}, each with the table of argument_types.h. Without `parameters`,
     * any object will do. */
    const cJSON *tools;
    struct reply_syntax syntax;
};

struct grammar_compiler;
struct grammar;

/* This is cheap: the first compilation indexes the vocabulary. `vocabulary_size` is the model's, and the
 * width of a mask. The tokenizer must outlive the compiler, and the compiler its grammars. */
struct grammar_compiler *grammar_compiler_create(const struct tokenizer *tokenizer, int32_t vocabulary_size,
                                                 const int32_t *end_tokens, int32_t end_token_count);
/* Sets the largest size of a grammar's source, as compact JSON; the default is 1 MiB. Call it before the
 * first compilation. */
void grammar_compiler_limit(struct grammar_compiler *compiler, size_t source_bytes);
/* Accepts NULL. */
void grammar_compiler_free(struct grammar_compiler *compiler);

/* Recently compiled grammars are cached and shared, along with their masks. */
struct grammar *grammar_compile(struct grammar_compiler *compiler, const struct grammar_request *request,
                                struct error *error);
/* Any thread may call this. Accepts NULL. */
void grammar_release(struct grammar *grammar);

/* Matching: use one thread for all matchers, since the matchers of a grammar share its caches. */

/* One sequence's position in a grammar. It holds a reference to the grammar. It matches tokens' bytes as they
 * are in the middle of a text, so decode the tokens with `continues_text`. */
struct grammar_matcher;

struct grammar_matcher *grammar_matcher_create(struct grammar *grammar);
struct grammar_matcher *grammar_matcher_copy(const struct grammar_matcher *matcher);
/* Puts a matcher where another of its grammar is. It keeps its own allowance of work. */
void grammar_matcher_move_to(struct grammar_matcher *matcher, const struct grammar_matcher *other);
/* Accepts NULL. */
void grammar_matcher_free(struct grammar_matcher *matcher);

/* Returns false, and changes nothing, for a token that the mask does not allow. An end token changes
 * nothing. */
bool grammar_matcher_accept(struct grammar_matcher *matcher, int32_t token);
/* Whether the text so far is a complete reply. */
bool grammar_matcher_may_end(const struct grammar_matcher *matcher);
/* Whether the text so far is a complete reply, and no text can follow. */
bool grammar_matcher_must_end(const struct grammar_matcher *matcher);

/* True if the mask that was last filled in still holds, as it mostly does inside a string. */
bool grammar_matcher_keeps_mask(const struct grammar_matcher *matcher);
/* Writes (vocabulary_size + 31) / 32 words. Bit `token % 32` of word `token / 32` is set if the token may
 * come next; end tokens are allowed when the reply may end. Fails if a grammar is so ambiguous that computing
 * the mask would stall the thread. */
bool grammar_matcher_fill_mask(struct grammar_matcher *matcher, uint32_t *mask, struct error *error);
