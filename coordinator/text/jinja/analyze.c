/* What Jinja decides when it compiles, done in one pass over the tree:
 *
 * - An unknown filter or test is an error at once, unless it is under an `if`, which may never reach it.
 * - A macro takes extra arguments, or a caller, only if its body names `varargs`, `kwargs` or `caller`.
 * - A name whose first mention is an unconditional `set` belongs to that scope from its start, so a loop or
 * macro that reads it earlier finds it undefined, even if the render has a variable of that name. */
#include "coordinator/text/jinja/builtin.h"
#include "coordinator/text/jinja/syntax.h"

struct frame {
    struct context *context;
    struct frame *outer;
    struct node *scope;
    bool in_loop;
    struct dict mentioned; /* by the scope itself, not by those inside it */
    struct node **inner;   /* analyzed afterwards, when `mentioned` is complete */
    size_t inner_count;
    struct room *inner_room;
};

static void mention(struct frame *frame, struct text name)
{
    jinja_dict_set(frame->context, &frame->mentioned, string_value(name), NONE);
}

static bool is_mentioned(const struct frame *frame, struct text name)
{
    for (; frame; frame = frame->outer)
        if (jinja_dict_find(frame->context, &frame->mentioned, string_value(name)))
            return true;
    return false;
}

static void note_read(struct frame *frame, struct text name)
{
    mention(frame, name);
    for (; frame; frame = frame->outer) {
        frame->scope->takes_varargs |= text_is(name, "varargs");
        frame->scope->takes_kwargs |= text_is(name, "kwargs");
        frame->scope->takes_caller |= text_is(name, "caller");
    }
}

static void note_assignment(struct frame *frame, const struct node *target, bool hides)
{
    if (target->kind == NODE_ATTRIBUTE) {
        mention(frame, target->subject->name);
    } else if (target->kind == NODE_NAME) {
        if (hides && !is_mentioned(frame, target->name))
            jinja_push(frame->context, &frame->scope->unset, string_value(target->name));
        mention(frame, target->name);
    }
    for (const struct node *item = target->items; item; item = item->next)
        note_assignment(frame, item, hides);
}

static void resolve_builtin(struct context *context, struct node *node, bool conditional)
{
    bool filter = node->kind == NODE_FILTER;
    node->builtin = filter ? jinja_find_filter(node->name) : jinja_find_test(node->name);
    if (!node->builtin && !conditional)
        jinja_unknown(context, filter ? "filter" : "test", node->name);
}

static bool opens_scope(enum node_kind kind)
{
    return kind == NODE_BLOCK || kind == NODE_LOOP_BODY || kind == NODE_CAPTURE || kind == NODE_MACRO;
}

/* Visits `node` and those after it. */
static void visit(struct frame *frame, struct node *node, bool conditional)
{
    struct context *context = frame->context;
    for (; node; node = node->next) {
        context->line = node->line;
        if (opens_scope(node->kind)) {
            size_t size = sizeof *frame->inner;
            frame->inner =
                jinja_extend(context, frame->inner, frame->inner_count * size, size, &frame->inner_room);
            frame->inner[frame->inner_count++] = node;
            continue;
        }
        if (node->kind == NODE_NAME)
            note_read(frame, node->name);
        else if (node->kind == NODE_FILTER || node->kind == NODE_TEST)
            resolve_builtin(context, node, conditional);
        else if ((node->kind == NODE_BREAK || node->kind == NODE_CONTINUE) && !frame->in_loop)
            jinja_fail(context,
                       "break and continue must be in a loop, with no macro or captured block between");

        struct node *children[] = {node->condition, node->subject, node->items, node->body, node->otherwise};
        jinja_enter(context);
        for (size_t i = 0; i < sizeof children / sizeof *children; i++)
            visit(frame, children[i], conditional || node->kind == NODE_IF || node->kind == NODE_CONDITIONAL);
        jinja_leave(context);
        if (node->kind == NODE_SET)
            note_assignment(frame, node->target, !conditional);
    }
}

static void analyze_scope(struct context *context, struct frame *outer, struct node *scope)
{
    struct frame frame = {.context = context, .outer = outer, .scope = scope};
    frame.in_loop = scope->kind == NODE_LOOP_BODY || (scope->kind == NODE_BLOCK && outer && outer->in_loop);
    if (scope->target)
        note_assignment(&frame, scope->target, false);
    for (const struct node *parameter = scope->items; parameter; parameter = parameter->next)
        mention(&frame, parameter->name);
    visit(&frame, scope->items, false);
    visit(&frame, scope->condition, false);
    visit(&frame, scope->body, false);
    for (size_t i = 0; i < frame.inner_count; i++)
        analyze_scope(context, &frame, frame.inner[i]);
}

void jinja_analyze(struct context *context, struct node *root)
{
    analyze_scope(context, NULL, root);
}
