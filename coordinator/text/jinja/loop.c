/* The `for` statement and its `loop` variable. A loop's `if` is applied lazily, as in Jinja, since the body
 * may change a namespace that it reads. A pass allocates nothing. */
#include "coordinator/text/jinja/interpreter.h"

enum {
    PASS_STEPS = 2 /* setting up a pass takes about as long as this many nodes */
};

struct loop {
    const struct node *node;
    struct scope *outer;
    int64_t depth;

    struct value source; /* a list or a range */
    size_t source_count;
    size_t tested;         /* how many items of `source` the loop's `if` has been applied to */
    struct list accepted;  /* the items that passed the `if` */
    struct scope *testing; /* the scope in which the `if` is evaluated */

    size_t index;
    struct value last_changed;
};

static struct value source_item(struct context *context, const struct loop *loop, size_t index)
{
    if (loop->source.kind == VALUE_LIST)
        return loop->source.list.items[index];
    return jinja_item(context, loop->source, integer_value((int64_t)index));
}

/* Returns the loop's number of passes. It may stop counting once the count exceeds `index`, so that the `if`
 * is applied to no more items than needed. */
static size_t count_past(struct context *context, struct loop *loop, size_t index)
{
    const struct node *body = loop->node->body;
    if (!body->condition)
        return loop->source_count;
    while (loop->accepted.count <= index && loop->tested < loop->source_count) {
        struct value item = source_item(context, loop, loop->tested++);
        jinja_assign(context, loop->testing, body->target, item);
        if (jinja_truth(jinja_evaluate(context, loop->testing, body->condition)))
            jinja_push(context, &loop->accepted, item);
    }
    return loop->accepted.count;
}

/* VALUE_MISSING past the end. */
static struct value item_at(struct context *context, struct loop *loop, size_t index)
{
    if (index >= count_past(context, loop, index))
        return (struct value){0};
    return loop->node->body->condition ? loop->accepted.items[index] : source_item(context, loop, index);
}

/* Makes the variables of the last pass vanish, keeping their storage for the next. */
static void forget_variables(struct scope *scope)
{
    struct dict *variables = &scope->variables;
    for (size_t i = 0; i < variables->count; i++)
        variables->entries[i].value.kind = VALUE_MISSING;
}

static enum flow run_loop(struct context *context, struct scope *outer, const struct node *node,
                          struct value source, int64_t depth, struct text *out)
{
    if (holds_list(source))
        source.kind = VALUE_LIST;
    else if (source.kind != VALUE_RANGE)
        source = list_value(VALUE_LIST, jinja_items(context, source));
    struct loop *loop = jinja_allocate(context, sizeof *loop);
    *loop = (struct loop){.node = node, .outer = outer, .depth = depth, .source = source};
    loop->source_count = jinja_length(context, source);
    loop->testing = node->body->condition ? jinja_new_scope(context, outer) : NULL;

    struct scope *scope = jinja_new_scope(context, outer);
    bool finished_a_pass = false;
    for (size_t index = 0; index < count_past(context, loop, index); index++) {
        loop->index = index;
        context->line = node->line;
        jinja_spend(context, PASS_STEPS + scope->variables.count / 4);
        forget_variables(scope);
        jinja_dict_set(context, &scope->variables, string_value(TEXT("loop")),
                       (struct value){.kind = VALUE_LOOP, .loop = loop});
        jinja_assign(context, scope, node->body->target, item_at(context, loop, index));
        enum flow flow = jinja_run_scope(context, scope, node->body, out);
        if (flow == FLOW_BREAK)
            break;
        finished_a_pass |= flow == FLOW_NEXT;
    }
    /* Jinja runs the `else` unless some pass reached the end of the body. */
    if (finished_a_pass || !node->otherwise)
        return FLOW_NEXT;
    return jinja_run_scope(context, jinja_new_scope(context, outer), node->otherwise, out);
}

enum flow jinja_run_for(struct context *context, struct scope *scope, const struct node *node,
                        struct text *out)
{
    return run_loop(context, scope, node, jinja_evaluate(context, scope, node->subject), 1, out);
}

struct value jinja_call_loop(struct context *context, const struct loop *loop,
                             const struct arguments *arguments)
{
    if (!loop->node->recursive || arguments->positional.count != 1 || arguments->keywords.count)
        jinja_fail(context, "loop() takes one argument, and its `for` must be marked `recursive`");
    struct text out = TEXT("");
    run_loop(context, loop->outer, loop->node, arguments->positional.items[0], loop->depth + 1, &out);
    return string_value(out);
}

static struct value cycle(const struct call *call)
{
    struct list choices = call->rest.positional;
    if (choices.count == 0)
        jinja_fail(call->context, "loop.cycle needs at least one argument");
    return choices.items[call->self.loop->index % choices.count];
}

static struct value changed(const struct call *call)
{
    struct value now = list_value(VALUE_TUPLE, call->rest.positional);
    bool same = jinja_equal(call->context, now, call->self.loop->last_changed);
    call->self.loop->last_changed = now;
    return boolean_value(!same);
}

struct value jinja_loop_attribute(struct context *context, struct loop *loop, struct text name)
{
    static const struct builtin methods[] = {{"cycle", cycle, "*", 0}, {"changed", changed, "*", 0}, {0}};
    size_t index = loop->index;
    if (text_is(name, "index0") || text_is(name, "index"))
        return integer_value((int64_t)index + text_is(name, "index"));
    if (text_is(name, "first"))
        return boolean_value(index == 0);
    if (text_is(name, "last"))
        return boolean_value(count_past(context, loop, index + 1) == index + 1);
    if (text_is(name, "length"))
        return integer_value((int64_t)count_past(context, loop, SIZE_MAX));
    if (text_is(name, "revindex0") || text_is(name, "revindex"))
        return integer_value((int64_t)(count_past(context, loop, SIZE_MAX) - index) -
                             text_is(name, "revindex0"));
    if (text_is(name, "depth0") || text_is(name, "depth"))
        return integer_value(loop->depth - text_is(name, "depth0"));
    if (text_is(name, "previtem") && index > 0)
        return item_at(context, loop, index - 1);
    if (text_is(name, "nextitem"))
        return item_at(context, loop, index + 1);
    const struct builtin *method = jinja_find_builtin(methods, name);
    return method ? jinja_bind(context, method, (struct value){.kind = VALUE_LOOP, .loop = loop})
                  : (struct value){0};
}
