/* Finds builtins by name, and matches a call's arguments to their parameters. */
#include "coordinator/text/jinja/builtin.h"

const struct builtin *jinja_find_builtin(const struct builtin *table, struct text name)
{
    for (; table->name; table++)
        if (text_is(name, table->name))
            return table;
    return NULL;
}

const struct builtin *jinja_find_filter(struct text name)
{
    const struct builtin *filter = jinja_find_builtin(jinja_scalar_filters, name);
    return filter ? filter : jinja_find_builtin(jinja_sequence_filters, name);
}

const struct builtin *jinja_find_test(struct text name)
{
    return jinja_find_builtin(jinja_tests, name);
}

void jinja_unknown(struct context *context, const char *what, struct text name)
{
    jinja_fail(context, "the %s '%.*s' is unknown; docs/chat-templates.md lists the supported ones", what,
               SHOW(name));
}

struct value jinja_bind(struct context *context, const struct builtin *builtin, struct value self)
{
    struct value *kept = jinja_allocate(context, sizeof *kept);
    *kept = self;
    return (struct value){.kind = VALUE_FUNCTION, .function = {builtin, kept}};
}

static void match_arguments(struct call *call, const struct builtin *builtin,
                            const struct arguments *arguments)
{
    size_t count = 0;
    size_t keywords_used = 0;
    for (const char *next = builtin->parameters; *next; next += strspn(next, "? "), count++) {
        struct text name = {next, strcspn(next, "? "), NULL};
        next += name.length;
        CHECK(count < BUILTIN_MAX_PARAMETERS);
        const struct value *keyword =
            jinja_dict_find(call->context, &arguments->keywords, string_value(name));
        if (count < arguments->positional.count) {
            call->arguments[count] = arguments->positional.items[count];
        } else if (keyword) {
            call->arguments[count] = *keyword;
            keywords_used++;
        } else if (*next != '?') {
            jinja_fail(call->context, "%s needs the argument '%.*s'", builtin->name, SHOW(name));
        }
    }
    if (arguments->positional.count > count || keywords_used < arguments->keywords.count)
        jinja_fail(call->context, "%s got an argument that it does not take; its parameters are (%s)",
                   builtin->name, builtin->parameters);
}

struct value jinja_call_builtin(struct context *context, const struct builtin *builtin, struct value self,
                                const struct arguments *arguments)
{
    struct call call = {.context = context, .self = self, .variant = builtin->variant};
    if (builtin->parameters[0] == '*')
        call.rest = *arguments;
    else
        match_arguments(&call, builtin, arguments);
    jinja_enter(context);
    struct value result = builtin->run(&call);
    jinja_leave(context);
    return result;
}
