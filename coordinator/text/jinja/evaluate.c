/* Evaluates expressions. */
#include "coordinator/text/jinja/interpreter.h"

static struct value look_up(struct context *context, const struct scope *scope, struct text name)
{
    for (; scope; scope = scope->outer) {
        jinja_spend(context, 1);
        const struct value *found = jinja_dict_find(context, &scope->variables, string_value(name));
        if (found && found->kind != VALUE_MISSING)
            return *found;
    }
    const struct builtin *global = jinja_find_builtin(jinja_globals, name);
    return global ? (struct value){.kind = VALUE_FUNCTION, .function = {global, NULL}}
                  : undefined_value(name);
}

static struct value evaluate_sequence(struct context *context, struct scope *scope, const struct node *node)
{
    struct list list = {0};
    for (const struct node *item = node->items; item; item = item->next)
        list.count++;
    list.items = jinja_allocate(context, list.count * sizeof *list.items);
    struct value *next = list.items;
    for (const struct node *item = node->items; item; item = item->next)
        *next++ = jinja_evaluate(context, scope, item);
    return list_value(node->kind == NODE_LIST ? VALUE_LIST : VALUE_TUPLE, list);
}

static struct value evaluate_dict(struct context *context, struct scope *scope, const struct node *node)
{
    struct dict *dict = jinja_dict_new(context);
    for (const struct node *item = node->items; item; item = item->next->next) {
        struct value key = jinja_evaluate(context, scope, item);
        jinja_dict_set(context, dict, key, jinja_evaluate(context, scope, item->next));
    }
    return dict_value(dict);
}

static void add_keyword(struct context *context, struct arguments *arguments, struct text name,
                        struct value value)
{
    if (jinja_dict_find(context, &arguments->keywords, string_value(name)))
        jinja_fail(context, "the argument '%.*s' is given twice", SHOW(name));
    jinja_dict_set(context, &arguments->keywords, string_value(name), value);
}

static struct arguments evaluate_arguments(struct context *context, struct scope *scope,
                                           const struct node *node)
{
    struct arguments arguments = {0};
    for (; node; node = node->next) {
        bool wrapped =
            node->kind == NODE_KEYWORD || node->kind == NODE_SPREAD || node->kind == NODE_SPREAD_KEYWORDS;
        struct value value = jinja_evaluate(context, scope, wrapped ? node->subject : node);
        if (!wrapped) {
            jinja_push(context, &arguments.positional, value);
        } else if (node->kind == NODE_KEYWORD) {
            add_keyword(context, &arguments, node->name, value);
        } else if (node->kind == NODE_SPREAD) {
            jinja_push_all(context, &arguments.positional, jinja_items(context, value));
        } else if (value.kind != VALUE_DICT) {
            jinja_refuse(context, value, "a dict after **");
        } else {
            for (size_t i = 0; i < value.dict->count; i++) {
                const struct entry *entry = &value.dict->entries[i];
                add_keyword(context, &arguments, jinja_expect_string(context, entry->key), entry->value);
            }
        }
    }
    return arguments;
}

static struct value evaluate_call(struct context *context, struct scope *scope, const struct node *node)
{
    struct value subject = jinja_evaluate(context, scope, node->subject);
    struct arguments arguments = evaluate_arguments(context, scope, node->items);
    if (node->kind != NODE_CALL) {
        if (!node->builtin)
            jinja_unknown(context, node->kind == NODE_FILTER ? "filter" : "test", node->name);
        return jinja_call_builtin(context, node->builtin, subject, &arguments);
    }
    if (subject.kind == VALUE_MACRO)
        return jinja_call_macro(context, subject, &arguments);
    if (subject.kind == VALUE_LOOP)
        return jinja_call_loop(context, subject.loop, &arguments);
    if (subject.kind != VALUE_FUNCTION)
        jinja_refuse(context, subject, "a macro, a function or a method that changes nothing");
    const struct value *self = subject.function.self;
    return jinja_call_builtin(context, subject.function.builtin, self ? *self : NONE, &arguments);
}

/* Evaluates the nodes that have a subject and up to three more operands. */
static struct value evaluate_operation(struct context *context, struct scope *scope, const struct node *node)
{
    struct value subject = jinja_evaluate(context, scope, node->subject);
    struct value operands[3] = {0};
    size_t count = 0;
    for (const struct node *item = node->items; item; item = item->next)
        operands[count++] = jinja_evaluate(context, scope, item);
    switch (node->kind) {
    case NODE_ATTRIBUTE:
        return jinja_attribute(context, subject, node->name);
    case NODE_ITEM:
        return jinja_item(context, subject, operands[0]);
    case NODE_SLICE:
        return jinja_slice(context, subject, operands);
    case NODE_NOT:
        return boolean_value(!jinja_truth(subject));
    case NODE_SIGN:
        jinja_expect_number(context, subject);
        return jinja_calculate(context, OPERATION_MULTIPLY, subject,
                               integer_value(node->operation == OPERATION_ADD ? 1 : -1));
    default:
        CHECK(node->kind == NODE_CALCULATE);
        return jinja_calculate(context, node->operation, subject, operands[0]);
    }
}

static struct value evaluate_logic(struct context *context, struct scope *scope, const struct node *node)
{
    struct value left = jinja_evaluate(context, scope, node->subject);
    return jinja_truth(left) == (node->kind == NODE_OR) ? left : jinja_evaluate(context, scope, node->items);
}

static struct value evaluate_comparisons(struct context *context, struct scope *scope,
                                         const struct node *node)
{
    struct value left = jinja_evaluate(context, scope, node->subject);
    for (const struct node *link = node->items; link; link = link->next) {
        struct value right = jinja_evaluate(context, scope, link->subject);
        if (!jinja_compare(context, link->operation, left, right))
            return boolean_value(false);
        left = right;
    }
    return boolean_value(true);
}

static struct value evaluate_conditional(struct context *context, struct scope *scope,
                                         const struct node *node)
{
    const struct node *chosen =
        jinja_truth(jinja_evaluate(context, scope, node->condition)) ? node->subject : node->otherwise;
    return chosen ? jinja_evaluate(context, scope, chosen) : undefined_value(TEXT("an `if` with no `else`"));
}

static struct value evaluate_capture(struct context *context, struct scope *scope, const struct node *node)
{
    struct text out = TEXT("");
    jinja_run_scope(context, jinja_new_scope(context, scope), node, &out);
    return string_value(out);
}

static struct value evaluate_leaf(struct context *context, struct scope *scope, const struct node *node)
{
    if (node->kind == NODE_MACRO)
        return (struct value){.kind = VALUE_MACRO, .macro = {node, scope}};
    return node->kind == NODE_NAME ? look_up(context, scope, node->name) : node->constant;
}

struct value jinja_evaluate(struct context *context, struct scope *scope, const struct node *node)
{
    /* A table rather than a switch: inlined, the cases would share one large frame at every level of
     * nesting. */
    static struct value (*const evaluators[])(struct context *, struct scope *, const struct node *) = {
        [NODE_CONSTANT] = evaluate_leaf,
        [NODE_NAME] = evaluate_leaf,
        [NODE_MACRO] = evaluate_leaf,
        [NODE_LIST] = evaluate_sequence,
        [NODE_TUPLE] = evaluate_sequence,
        [NODE_DICT] = evaluate_dict,
        [NODE_ATTRIBUTE] = evaluate_operation,
        [NODE_ITEM] = evaluate_operation,
        [NODE_SLICE] = evaluate_operation,
        [NODE_NOT] = evaluate_operation,
        [NODE_SIGN] = evaluate_operation,
        [NODE_CALCULATE] = evaluate_operation,
        [NODE_CALL] = evaluate_call,
        [NODE_FILTER] = evaluate_call,
        [NODE_TEST] = evaluate_call,
        [NODE_AND] = evaluate_logic,
        [NODE_OR] = evaluate_logic,
        [NODE_COMPARE] = evaluate_comparisons,
        [NODE_CAPTURE] = evaluate_capture,
        [NODE_CONDITIONAL] = evaluate_conditional,
    };
    int32_t outer_line = context->line;
    context->line = node->line;
    jinja_enter(context);
    struct value value = evaluators[node->kind](context, scope, node);
    jinja_leave(context);
    context->line = outer_line;
    return value;
}
