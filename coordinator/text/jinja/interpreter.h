/* What the three parts of the interpreter (expressions, statements and loops) need from each other. */
#pragma once

#include "coordinator/text/jinja/builtin.h"
#include "coordinator/text/jinja/syntax.h"

/* The template, each pass of a loop, each macro call and each captured block has its own scope; an `if` does
 * not. */
struct scope {
    struct scope *outer;
    struct dict variables; /* a VALUE_MISSING entry was set by an earlier pass, and is ignored */
};

/* How a run of statements ended. */
enum flow {
    FLOW_NEXT,
    FLOW_BREAK,
    FLOW_CONTINUE,
};

/* evaluate.c */
struct value jinja_evaluate(struct context *context, struct scope *scope, const struct node *node);

/* execute.c */
struct scope *jinja_new_scope(struct context *context, struct scope *outer);
void jinja_assign(struct context *context, struct scope *scope, const struct node *target,
                  struct value value);
/* Runs the body of a node that opens a scope, in the `scope` made for it. */
enum flow jinja_run_scope(struct context *context, struct scope *scope, const struct node *node,
                          struct text *out);
struct value jinja_call_macro(struct context *context, struct value macro, const struct arguments *arguments);

/* loop.c */
enum flow jinja_run_for(struct context *context, struct scope *scope, const struct node *node,
                        struct text *out);
/* `loop(items)` in a recursive loop. */
struct value jinja_call_loop(struct context *context, const struct loop *loop,
                             const struct arguments *arguments);
/* Returns VALUE_MISSING if the loop has no such attribute. */
struct value jinja_loop_attribute(struct context *context, struct loop *loop, struct text name);
