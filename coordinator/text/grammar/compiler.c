/* Compiles grammars within limits, and keeps the recent ones. */
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/numbers.h"
#include "coordinator/text/grammar/ebnf.h"
#include "coordinator/text/grammar/internal.h"

#define CACHED_GRAMMARS 32
#define MAX_WORK 50000000
#define MAX_CACHED_WORK 150000000

struct cached_grammar {
    struct buffer request;
    struct grammar *grammar;
};

struct grammar_compiler {
    const struct tokenizer *tokenizer;
    size_t max_source_bytes;
    pthread_mutex_t lock; /* guards the rest; once it is indexed, the vocabulary never changes */
    bool indexed;
    struct vocabulary vocabulary;
    struct cached_grammar cache[CACHED_GRAMMARS]; /* the most recent first */
};

struct grammar_compiler *grammar_compiler_create(const struct tokenizer *tokenizer, int32_t vocabulary_size,
                                                 const int32_t *end_tokens, int32_t end_token_count)
{
    struct grammar_compiler *compiler = memory_new(1, sizeof *compiler);
    compiler->tokenizer = tokenizer;
    compiler->max_source_bytes = MIB;
    pthread_mutex_init(&compiler->lock, NULL);
    compiler->vocabulary.size = vocabulary_size;
    for (int32_t i = 0; i < end_token_count; i++)
        if (end_tokens[i] >= 0 && end_tokens[i] < vocabulary_size)
            ARRAY_PUSH(&compiler->vocabulary.end_tokens, (uint32_t)end_tokens[i]);
    return compiler;
}

void grammar_compiler_limit(struct grammar_compiler *compiler, size_t source_bytes)
{
    compiler->max_source_bytes = source_bytes;
}

static void drop(struct cached_grammar *entry)
{
    buffer_free(&entry->request);
    grammar_release(entry->grammar);
    entry->grammar = NULL;
}

void grammar_compiler_free(struct grammar_compiler *compiler)
{
    if (!compiler)
        return;
    for (size_t i = 0; i < CACHED_GRAMMARS; i++)
        drop(&compiler->cache[i]);
    vocabulary_free(&compiler->vocabulary);
    pthread_mutex_destroy(&compiler->lock);
    free(compiler);
}

void grammar_release(struct grammar *grammar)
{
    if (!grammar || --grammar->references > 0)
        return;
    machine_free(&grammar->machine);
    network_free(&grammar->network);
    free(grammar->notes.items);
    free(grammar->stored.items);
    free(grammar);
}

/* Each tool is checked too, or one that can never be called would go unnoticed beside the others. */
static bool check_has_texts(const struct builder *builder, const cJSON *tools)
{
    const struct rule *reply = builder->network->rules.items[0];
    struct error *error = builder->budget->error;
    const cJSON *tool = tools ? tools->child : NULL;
    for (size_t i = 0; tool && rule_can_end_from(reply, builder->argument_nodes.items[i], 0); i++)
        tool = tool->next;
    if (reply->can_end && !tool)
        return true;
    if (builder->unnegated)
        error_format(
            error,
            "nothing that the model can write fits it, since the keyword %s is not supported inside not, "
            "if, or overlapping branches of oneOf",
            builder->unnegated);
    else
        error_format(error, "nothing that the model can write fits it");
    if (tool)
        error_prefix(error, "the parameters of %.64s", json_get_string(tool, "name"));
    return false;
}

static struct grammar *build(const struct vocabulary *vocabulary, const struct grammar_request *request,
                             struct error *error)
{
    struct grammar *grammar = memory_new(1, sizeof *grammar);
    grammar->references = 1;
    grammar->vocabulary = vocabulary;
    struct network *network = &grammar->network;
    struct budget budget = {MAX_WORK, error};
    struct builder builder = {.network = network, .budget = &budget, .vocabulary = vocabulary};
    bool ok = reply_rules_add(&builder, request) && network_finish(network, vocabulary->usable, &budget) &&
              check_has_texts(&builder, request->tools) &&
              (request->answer != ANSWER_GRAMMAR || ebnf_check_recursion(network, &budget));
    builder_free(&builder);
    grammar->work = MAX_WORK - budget.left;
    if (ok)
        machine_init(&grammar->machine, network);
    if (ok && (grammar->machine.start != STATE_UNKNOWN ||
               FAIL(error, "too many of its rules can start it; let fewer of them be empty")))
        return grammar;
    grammar_release(grammar);
    return NULL;
}

static void drop_past_limit(struct cached_grammar *cache)
{
    int64_t work = 0;
    for (size_t i = 0; i < CACHED_GRAMMARS; i++)
        if (cache[i].grammar && (work += cache[i].grammar->work) > MAX_CACHED_WORK)
            drop(&cache[i]);
}

/* Returns a reference to the cached grammar for the request. If there is none, caches `fresh` unless it is
 * NULL. */
static struct grammar *share(struct grammar_compiler *compiler, const struct buffer *request,
                             struct grammar *fresh)
{
    struct cached_grammar *cache = compiler->cache;
    pthread_mutex_lock(&compiler->lock);
    size_t place = 0;
    while (place < CACHED_GRAMMARS && strcmp(buffer_text(&cache[place].request), request->data) != 0)
        place++;
    if (place == CACHED_GRAMMARS && fresh) {
        drop(&cache[--place]);
        cache[place].grammar = fresh;
        buffer_append(&cache[place].request, request->data, request->length);
    } else {
        grammar_release(fresh);
    }
    struct cached_grammar found = {0};
    if (place < CACHED_GRAMMARS) {
        found = cache[place];
        memmove(cache + 1, cache, place * sizeof *cache);
        cache[0] = found;
        found.grammar->references++;
        drop_past_limit(cache);
    }
    pthread_mutex_unlock(&compiler->lock);
    return found.grammar;
}

static void describe(const struct grammar_request *request, struct buffer *out)
{
    const struct reply_syntax *syntax = &request->syntax;
    uint64_t marks = hash_bytes(0, reasoning_marks_of(syntax->reasoning), sizeof(struct reasoning_marks));
    marks = hash_bytes(marks, syntax->text, syntax->text ? sizeof *syntax->text : 0);
    marks = hash_bytes(marks, syntax->calls, syntax->calls ? sizeof *syntax->calls : 0);
    buffer_printf(out, "%d %d %d %" PRIx64 " ", request->answer, syntax->reasoning.state, syntax->one_call,
                  marks);
    if (request->source)
        json_write_value(out, request->source);
    buffer_append_byte(out, ' ');
    if (request->tools)
        json_write_value(out, request->tools);
}

struct grammar *grammar_compile(struct grammar_compiler *compiler, const struct grammar_request *request,
                                struct error *error)
{
    pthread_mutex_lock(&compiler->lock);
    if (!compiler->indexed)
        vocabulary_index(&compiler->vocabulary, compiler->tokenizer);
    compiler->indexed = true;
    pthread_mutex_unlock(&compiler->lock);

    struct buffer description = {0};
    describe(request, &description);
    struct grammar *grammar = NULL;
    if (description.length > compiler->max_source_bytes)
        error_format(error, "it has %zu bytes; the limit is %zu; shorten it, or raise --max-schema-bytes",
                     description.length, compiler->max_source_bytes);
    else if (!(grammar = share(compiler, &description, NULL)) &&
             (grammar = build(&compiler->vocabulary, request, error)))
        grammar = share(compiler, &description, grammar);
    buffer_free(&description);
    return grammar;
}
