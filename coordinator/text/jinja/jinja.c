/* Compiling and rendering, each under a context of its own. */
#include "coordinator/text/jinja/jinja.h"

#include <stdlib.h>

#include "base/memory.h"
#include "coordinator/text/jinja/interpreter.h"

/* Each level of parentheses or tags costs the parser a dozen stack frames. */
enum {
    PARSER_MAX_DEPTH = 200
};

struct jinja_template {
    struct context context; /* owns the tree */
    struct node *root;
    struct buffer source;
};

struct compilation {
    struct text source;
    struct node *root;
};

static void compile(struct context *context, void *argument)
{
    struct compilation *compilation = argument;
    context->limits.depth = PARSER_MAX_DEPTH;
    compilation->root = jinja_parse(context, jinja_tokenize(context, compilation->source));
    context->limits.depth = JINJA_DEFAULT_LIMITS.depth;
    jinja_analyze(context, compilation->root);
}

struct jinja_template *jinja_compile(const char *source, size_t length, struct error *error)
{
    struct jinja_template *template = memory_new(1, sizeof *template);
    struct compilation compilation = {.source = {source, length, NULL}};
    template->context.limits = JINJA_DEFAULT_LIMITS;
    if (!jinja_guard(&template->context, compile, &compilation, error)) {
        jinja_free(template);
        return NULL;
    }
    template->root = compilation.root;
    buffer_append(&template->source, source, length);
    return template;
}

const char *jinja_source(const struct jinja_template *template)
{
    return buffer_text(&template->source);
}

void jinja_free(struct jinja_template *template)
{
    if (!template)
        return;
    jinja_context_free(&template->context);
    buffer_free(&template->source);
    free(template);
}

struct rendering {
    const struct node *root;
    const cJSON *variables;
    struct buffer *out;
};

static void render(struct context *context, void *argument)
{
    const struct rendering *rendering = argument;
    struct scope *scope = jinja_new_scope(context, NULL);
    scope->variables = *jinja_from_json(context, rendering->variables).dict;
    struct text text = jinja_evaluate(context, scope, rendering->root).text;
    buffer_append(rendering->out, text.bytes, text.length);
}

bool jinja_render(const struct jinja_template *template, const cJSON *variables, struct jinja_limits limits,
                  struct buffer *out, struct error *error)
{
    CHECK(cJSON_IsObject(variables));
    struct context context = {.limits = limits};
    struct rendering rendering = {template->root, variables, out};
    bool ok = jinja_guard(&context, render, &rendering, error);
    jinja_context_free(&context);
    return ok;
}
