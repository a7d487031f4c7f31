/* Runs statements, assignments and macros. */
#include "coordinator/text/jinja/interpreter.h"

struct scope *jinja_new_scope(struct context *context, struct scope *outer)
{
    struct scope *scope = jinja_allocate(context, sizeof *scope);
    scope->outer = outer;
    return scope;
}

static void define(struct context *context, struct scope *scope, struct text name, struct value value)
{
    jinja_dict_set(context, &scope->variables, string_value(name), value);
}

static void unpack(struct context *context, struct scope *scope, const struct node *targets,
                   struct list values)
{
    size_t count = 0;
    for (const struct node *target = targets; target; target = target->next, count++)
        if (count < values.count)
            jinja_assign(context, scope, target, values.items[count]);
    if (count != values.count)
        jinja_fail(context, "%zu values cannot be unpacked into %zu names", values.count, count);
}

void jinja_assign(struct context *context, struct scope *scope, const struct node *target, struct value value)
{
    jinja_enter(context);
    if (target->kind == NODE_NAME) {
        define(context, scope, target->name, value);
    } else if (target->kind == NODE_TUPLE) {
        unpack(context, scope, target->items, jinja_items(context, value));
    } else {
        struct value holder = jinja_evaluate(context, scope, target->subject);
        if (holder.kind != VALUE_NAMESPACE)
            jinja_refuse(context, holder, "a namespace() to set an attribute of");
        jinja_dict_set(context, holder.dict, string_value(target->name), value);
    }
    jinja_leave(context);
}

static enum flow run_statements(struct context *context, struct scope *scope, const struct node *node,
                                struct text *out);

static enum flow run_if(struct context *context, struct scope *scope, const struct node *node,
                        struct text *out)
{
    for (const struct node *branch = node->items; branch; branch = branch->next)
        if (!branch->condition || jinja_truth(jinja_evaluate(context, scope, branch->condition)))
            return run_statements(context, scope, branch->body, out);
    return FLOW_NEXT;
}

static enum flow run_with(struct context *context, struct scope *scope, const struct node *node,
                          struct text *out)
{
    struct scope *inner = jinja_new_scope(context, scope);
    jinja_assign(context, inner, node->body->target, jinja_evaluate(context, scope, node->subject));
    return jinja_run_scope(context, inner, node->body, out);
}

static enum flow run_statement(struct context *context, struct scope *scope, const struct node *node,
                               struct text *out)
{
    context->line = node->line;
    switch (node->kind) {
    case NODE_OUTPUT:
        jinja_append(context, out, jinja_str(context, jinja_evaluate(context, scope, node->subject)));
        return FLOW_NEXT;
    case NODE_SET:
        jinja_assign(context, scope, node->target, jinja_evaluate(context, scope, node->subject));
        return FLOW_NEXT;
    case NODE_IF:
        return run_if(context, scope, node, out);
    case NODE_FOR:
        return jinja_run_for(context, scope, node, out);
    case NODE_WITH:
        return run_with(context, scope, node, out);
    default:
        return node->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
    }
}

static enum flow run_statements(struct context *context, struct scope *scope, const struct node *node,
                                struct text *out)
{
    enum flow flow = FLOW_NEXT;
    jinja_enter(context);
    for (; node && flow == FLOW_NEXT; node = node->next)
        flow = run_statement(context, scope, node, out);
    jinja_leave(context);
    return flow;
}

enum flow jinja_run_scope(struct context *context, struct scope *scope, const struct node *node,
                          struct text *out)
{
    jinja_spend(context, node->unset.count);
    for (size_t i = 0; i < node->unset.count; i++)
        define(context, scope, node->unset.items[i].text, undefined_value(node->unset.items[i].text));
    return run_statements(context, scope, node->body, out);
}

/* Defines what was passed, and leaves the other parameters undefined. Returns the positional ones left
 * over. */
static struct list define_parameters(struct context *context, struct scope *scope, const struct node *macro,
                                     struct list positional)
{
    for (const struct node *parameter = macro->items; parameter; parameter = parameter->next) {
        jinja_spend(context, 1);
        define(context, scope, parameter->name,
               positional.count ? *positional.items : undefined_value(parameter->name));
        if (positional.count)
            positional = (struct list){positional.items + 1, positional.count - 1, NULL};
    }
    return positional;
}

/* Returns the keyword arguments that name no open parameter. */
static struct dict *define_keywords(struct context *context, struct scope *scope, const struct node *macro,
                                    const struct arguments *arguments)
{
    struct dict *extra = jinja_dict_new(context);
    for (size_t i = 0; i < arguments->keywords.count; i++) {
        const struct entry *keyword = &arguments->keywords.entries[i];
        bool open = macro->takes_caller && text_is(keyword->key.text, "caller");
        size_t position = 0;
        for (const struct node *parameter = macro->items; parameter; parameter = parameter->next, position++)
            open |= position >= arguments->positional.count && text_equal(parameter->name, keyword->key.text);
        jinja_spend(context, position);
        if (!open && !macro->takes_kwargs)
            jinja_fail(context, "the macro '%.*s' has no parameter '%.*s' left to fill", SHOW(macro->name),
                       SHOW(keyword->key.text));
        jinja_dict_set(context, open ? &scope->variables : extra, keyword->key, keyword->value);
    }
    return extra;
}

/* A default is evaluated at each call, and may use the other parameters. */
static void define_defaults(struct context *context, struct scope *scope, const struct node *macro,
                            const struct arguments *arguments)
{
    size_t position = 0;
    for (const struct node *parameter = macro->items; parameter; parameter = parameter->next, position++)
        if (parameter->subject && position >= arguments->positional.count &&
            !jinja_dict_find(context, &arguments->keywords, string_value(parameter->name)))
            define(context, scope, parameter->name, jinja_evaluate(context, scope, parameter->subject));
}

static void define_unless_parameter(struct context *context, struct scope *scope, struct text name,
                                    struct value value)
{
    if (!jinja_dict_find(context, &scope->variables, string_value(name)))
        define(context, scope, name, value);
}

struct value jinja_call_macro(struct context *context, struct value macro, const struct arguments *arguments)
{
    const struct node *definition = macro.macro.definition;
    struct scope *scope = jinja_new_scope(context, macro.macro.scope);
    struct list extra = define_parameters(context, scope, definition, arguments->positional);
    if (extra.count && !definition->takes_varargs)
        jinja_fail(context, "the macro '%.*s' got %zu arguments; it takes at most %zu",
                   SHOW(definition->name), arguments->positional.count,
                   arguments->positional.count - extra.count);
    struct dict *extra_keywords = define_keywords(context, scope, definition, arguments);
    if (definition->takes_varargs)
        define_unless_parameter(context, scope, TEXT("varargs"), list_value(VALUE_TUPLE, extra));
    if (definition->takes_kwargs)
        define_unless_parameter(context, scope, TEXT("kwargs"), dict_value(extra_keywords));
    if (definition->takes_caller)
        define_unless_parameter(context, scope, TEXT("caller"), undefined_value(TEXT("caller")));
    define_defaults(context, scope, definition, arguments);

    struct text out = TEXT("");
    jinja_run_scope(context, scope, definition, &out);
    return string_value(out);
}
