/* From source to tree: the lexer's tokens, the parser's state, and the nodes that it builds. */
#pragma once

#include "coordinator/text/jinja/value.h"

enum token_kind {
    TOKEN_END,
    TOKEN_TEXT, /* between tags, with white space control already applied */
    TOKEN_OUTPUT_BEGIN,
    TOKEN_OUTPUT_END,
    TOKEN_BLOCK_BEGIN,
    TOKEN_BLOCK_END,
    TOKEN_NAME,
    TOKEN_SYMBOL,
    TOKEN_LITERAL,
};

struct token {
    enum token_kind kind;
    int32_t line;
    struct text text;     /* as written */
    struct value literal; /* a string or a number */
};

/* The last token is TOKEN_END. The tokens point into a copy of `source` in the context. */
const struct token *jinja_tokenize(struct context *context, struct text source);

/* Each kind lists the fields that it uses. */
enum node_kind {
    NODE_CONSTANT,    /* constant */
    NODE_NAME,        /* name */
    NODE_LIST,        /* items */
    NODE_TUPLE,       /* items */
    NODE_DICT,        /* items: key, value, key, value... */
    NODE_ATTRIBUTE,   /* subject, name */
    NODE_ITEM,        /* subject, items: the key */
    NODE_SLICE,       /* subject, items: start, stop, step */
    NODE_CALL,        /* subject, items: arguments */
    NODE_FILTER,      /* subject, name, builtin, items: arguments */
    NODE_TEST,        /* like NODE_FILTER */
    NODE_NOT,         /* subject */
    NODE_SIGN,        /* operation, subject */
    NODE_CALCULATE,   /* subject, operation, items: the right operand */
    NODE_AND,         /* subject, items: the right operand */
    NODE_OR,          /* like NODE_AND */
    NODE_COMPARE,     /* subject, items: a chain of NODE_COMPARISON */
    NODE_COMPARISON,  /* operation, subject */
    NODE_CONDITIONAL, /* subject, condition, otherwise */

    NODE_KEYWORD,         /* name, subject: an argument, or a parameter and its default */
    NODE_SPREAD,          /* *subject */
    NODE_SPREAD_KEYWORDS, /* **subject */

    NODE_OUTPUT, /* subject */
    NODE_SET,    /* target, subject */
    NODE_IF,     /* items: NODE_BRANCH */
    NODE_BRANCH, /* condition (NULL for else), body */
    NODE_FOR,    /* subject, body: NODE_LOOP_BODY, otherwise: NODE_BLOCK, recursive */
    NODE_WITH,   /* subject, body: a NODE_BLOCK whose target receives it */
    NODE_BREAK,
    NODE_CONTINUE,

    /* These four open a scope, and also use `body` and `unset`. */
    NODE_BLOCK,     /* target */
    NODE_LOOP_BODY, /* target, condition */
    NODE_CAPTURE,   /* an expression whose value is its body's output */
    NODE_MACRO,     /* an expression too: name, items: parameters, takes_... */
};

struct node {
    enum node_kind kind;
    int32_t line;
    struct node *next; /* in `items` or `body` */

    struct node *subject;
    struct node *target;
    struct node *condition;
    struct node *items;
    struct node *body;
    struct node *otherwise;
    struct text name;
    struct value constant;
    enum operation operation;
    bool recursive;

    /* Set by jinja_analyze. */
    const struct builtin *builtin; /* NULL if unknown, which is an error once it is reached */
    struct list unset;             /* names that hide the render's variables from the start of the scope */
    bool takes_varargs;
    bool takes_kwargs;
    bool takes_caller;
};

struct parser {
    struct context *context;
    const struct token *token; /* the next one */
};

/* A list of nodes under construction. All zeros is an empty one. */
struct chain {
    struct node *first;
    struct node *last;
};

static inline void chain_add(struct chain *chain, struct node *node)
{
    *(chain->last ? &chain->last->next : &chain->first) = node;
    chain->last = node;
}

/* parse_expression.c. A `word` is a name or a symbol. */

struct node *jinja_new_node(struct parser *parser, enum node_kind kind, struct node *subject);
bool jinja_at(const struct parser *parser, const char *word);
bool jinja_accept(struct parser *parser, const char *word);
void jinja_expect(struct parser *parser, const char *word);
struct text jinja_expect_name(struct parser *parser);
void jinja_unexpected(struct parser *parser, const char *wanted) __attribute__((noreturn));

typedef struct node *parse_function(struct parser *parser);
struct node *jinja_parse_expression(struct parser *parser);
/* Parses an expression, but not a following `if`. */
struct node *jinja_parse_unconditional(struct parser *parser);
/* One element, or a tuple of them if there is a comma. */
struct node *jinja_parse_tuple(struct parser *parser, parse_function *parse_element);
/* Parses what follows a `|`. */
struct node *jinja_parse_filter(struct parser *parser, struct node *subject);

/* parse_statement.c: the whole template, as a NODE_CAPTURE. */
struct node *jinja_parse(struct context *context, const struct token *tokens);

/* analyze.c */
void jinja_analyze(struct context *context, struct node *root);
