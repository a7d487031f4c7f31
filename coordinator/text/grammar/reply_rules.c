/* The whole reply: reasoning, and then an answer or tool calls. */
#include <stdlib.h>
#include <string.h>

#include "coordinator/text/grammar/internal.h"
#include "coordinator/text/grammar/json_rules.h"
#include "coordinator/text/grammar/regex.h"
#include "coordinator/text/grammar/scalars.h"

struct reply {
    struct builder builder;
    struct rule *rule;
    const struct grammar_request *request;
    const struct vocabulary *vocabulary;
};

/* False if the mark is not a special token. */
static bool add_special_token(struct reply *reply, uint32_t source, const char *mark, uint32_t target)
{
    struct buffer spelling = {0};
    buffer_printf(&spelling, "%s%s%s", SPECIAL_MARK, mark, SPECIAL_MARK);
    bool exists = *mark && vocabulary_has_other(reply->vocabulary, spelling.data);
    if (exists)
        rule_add_empty(reply->rule, rule_read(reply->rule, source, spelling.data), target);
    buffer_free(&spelling);
    return exists;
}

static void add_mark(struct reply *reply, uint32_t source, const char *mark, uint32_t target)
{
    if (!add_special_token(reply, source, mark, target))
        rule_add_empty(reply->rule, rule_read(reply->rule, source, mark), target);
}

/* Adds a path for any text up to and including the first `mark`. The mark's first character must not occur a
 * second time in the mark. */
static bool add_text_until(struct reply *reply, uint32_t source, const char *mark, bool may_end,
                           uint32_t target)
{
    struct rule *rule = reply->rule;
    uint32_t length = (uint32_t)strlen(mark);
    uint32_t base = rule->node_count; /* node `base + n` means that n characters of the mark have been read */
    rule->node_count += length + 1;
    rule_add_empty(rule, source, base);
    rule_add_empty(rule, base + length, target);
    bool ok = true;
    for (uint32_t matched = 0; ok && matched < length; matched++) {
        uint32_t node = base + matched;
        struct charset others = {0};
        charset_add(&others, mark[0], mark[0]);
        charset_add(&others, mark[matched], mark[matched]);
        charset_invert(&others);
        ok = spell_character(&reply->builder, rule, node, &others, SPELL_PLAIN, false, base);
        free(others.items);
        rule_add_bytes(rule, node, mark[0], mark[0], base + 1, false);
        rule_add_bytes(rule, node, mark[matched], mark[matched], node + 1, false);
        add_special_token(reply, node, mark, target);
        if (may_end)
            rule_add_empty(rule, node, RULE_END);
    }
    return ok;
}

/* Lets the model start a tool call without closing its reasoning. The text before the call may contain
 * neither the reasoning's closing mark nor another call's opener. */
static bool add_call_in_reasoning(struct reply *reply, uint32_t source, uint32_t call_opened)
{
    const char *opener = call_marks_of(reply->request->syntax.calls)->opener;
    struct budget *budget = reply->builder.budget;
    struct buffer pattern = {0};
    buffer_printf(&pattern, REASONING_CLOSER "|%s%s", *opener == '[' ? "\\" : "", opener);
    struct dfa texts = {0};
    struct dfa marked = {0};
    uint32_t before_call = rule_add_node(reply->rule);
    dfa_of_any_text(&texts);
    bool ok = regex_compile(&marked, pattern.data, REGEX_ANYWHERE, REGEX_WIDE, budget) &&
              dfa_subtract(&texts, &marked, budget) &&
              spell_texts(&reply->builder, reply->rule, source, &texts, SPELL_PLAIN, false, before_call);
    add_mark(reply, before_call, opener, call_opened);
    dfa_free(&texts);
    dfa_free(&marked);
    buffer_free(&pattern);
    return ok;
}

static bool add_reasoning(struct reply *reply, uint32_t target, uint32_t call_opened)
{
    const struct reply_syntax *syntax = &reply->request->syntax;
    bool inside = reasoning_is_inside(reply_syntax_cursor(syntax));
    if (!inside)
        rule_add_empty(reply->rule, RULE_START, target);
    if (!inside && syntax->reasoning != REASONING_OPTIONAL)
        return true;
    uint32_t opened = inside ? RULE_START : rule_add_node(reply->rule);
    uint32_t closed = rule_add_node(reply->rule);
    if (!inside)
        add_mark(reply, RULE_START, REASONING_OPENER, opened);
    rule_add_empty(reply->rule, rule_read(reply->rule, closed, "\n\n"), target);
    return add_text_until(reply, opened, REASONING_CLOSER, false, closed) &&
           (!reply->request->tools || syntax->calls == CALLS_LLAMA3 ||
            add_call_in_reasoning(reply, opened, call_opened));
}

static bool add_call_object(struct reply *reply, uint32_t source, const char *arguments_key, uint32_t target)
{
    struct rule *rule = reply->rule;
    uint32_t name = rule_read(rule, source, "{\"name\": ");
    uint32_t done = rule_add_node(rule);
    rule_add_bytes(rule, done, '}', '}', target, false);
    struct buffer text = {0};
    bool ok = true;
    for (const cJSON *tool = reply->request->tools->child; ok && tool; tool = tool->next) {
        buffer_truncate(&text, 0);
        json_write_value(&text, json_get(tool, "name"));
        buffer_printf(&text, ", \"%s\": ", arguments_key);
        ok = budget_spend(reply->builder.budget, 16 * text.length) &&
             json_rules_add(&reply->builder, rule, rule_read(rule, name, text.data),
                            json_get(tool, "parameters"), TYPE_OBJECT, done);
        if (!ok)
            error_prefix(reply->builder.budget->error, "the parameters of %.64s",
                         json_get_string(tool, "name"));
    }
    buffer_free(&text);
    return ok;
}

/* `opened` is the node after an opener. */
static bool add_calls(struct reply *reply, uint32_t source, uint32_t opened)
{
    struct rule *rule = reply->rule;
    const struct reply_syntax *syntax = &reply->request->syntax;
    const struct call_marks *marks = call_marks_of(syntax->calls);
    if (syntax->calls == CALLS_LLAMA3) {
        add_special_token(reply, source, marks->opener, opened);
        rule_add_empty(rule, source, opened);
    } else {
        add_mark(reply, source, marks->opener, opened);
    }
    uint32_t spaced = syntax->calls == CALLS_MISTRAL ? rule_read_optional(rule, opened, " ") : opened;
    uint32_t object = rule_read(rule, spaced, marks->lead);
    uint32_t called = rule_add_node(rule);
    uint32_t closed = rule_add_node(rule);
    add_mark(reply, rule_read(rule, called, marks->trail), marks->closer, closed);
    rule_add_empty(rule, closed, RULE_END);
    if (!syntax->one_call && marks->separator)
        rule_add_empty(rule, rule_read_optional(rule, rule_read(rule, called, marks->separator), " "),
                       object);
    else if (!syntax->one_call)
        add_mark(reply, rule_read(rule, closed, "\n"), marks->opener, opened);
    return add_call_object(reply, object, marks->arguments_key, called);
}

static bool add_regex(struct reply *reply, uint32_t source, const char *pattern)
{
    struct dfa dfa = {0};
    bool ok = regex_compile(&dfa, pattern, REGEX_WHOLE, REGEX_NARROW, reply->builder.budget) &&
              spell_texts(&reply->builder, reply->rule, source, &dfa, SPELL_PLAIN, false, RULE_END);
    dfa_free(&dfa);
    return ok;
}

static bool add_choice(struct reply *reply, uint32_t source, const cJSON *list)
{
    struct value_list values = {0};
    const cJSON *item = cJSON_IsArray(list) ? list->child : NULL;
    for (; item && cJSON_IsString(item); item = item->next)
        ARRAY_PUSH(&values, item);
    struct dfa dfa = {0};
    struct budget *budget = reply->builder.budget;
    bool ok =
        ((!item && values.count > 0) || FAIL(budget->error, "it must be a list of one or more strings")) &&
        scalars_listed_strings(&values, &dfa, budget) &&
        spell_texts(&reply->builder, reply->rule, source, &dfa, SPELL_PLAIN, false, RULE_END);
    dfa_free(&dfa);
    free(values.items);
    return ok;
}

/* Adds a free-text answer. If the request has tools, the text must not be something that the reply parser
 * would take for a call. */
static bool add_text(struct reply *reply, uint32_t source, uint32_t opened)
{
    enum call_format format = reply->request->syntax.calls;
    if (!reply->request->tools)
        return add_regex(reply, source, "[^\\0]*");
    if (format == CALLS_LLAMA3)
        return add_regex(reply, source, "[ \\t\\r\\n]*([^ \\t\\r\\n{<][^\\0]*|<[^|][^\\0]*)?");
    return add_text_until(reply, source, call_marks_of(format)->opener, true, opened);
}

static bool add_answer(struct reply *reply, uint32_t source, uint32_t opened)
{
    const cJSON *given = reply->request->source;
    switch (reply->request->answer) {
    case ANSWER_TEXT:
        return add_text(reply, source, opened);
    case ANSWER_JSON_OBJECT:
        return json_rules_add(&reply->builder, reply->rule, source, NULL, TYPE_OBJECT, RULE_END);
    case ANSWER_JSON_SCHEMA:
        return json_rules_add(&reply->builder, reply->rule, source, given, TYPE_ANY, RULE_END);
    case ANSWER_REGEX:
        return cJSON_IsString(given) ? add_regex(reply, source, given->valuestring)
                                     : FAIL(reply->builder.budget->error, "it must be a string");
    case ANSWER_CHOICE:
        return add_choice(reply, source, given);
    default:
        return true;
    }
}

bool reply_rules_add(struct network *network, const struct grammar_request *request,
                     const struct vocabulary *vocabulary, struct budget *budget)
{
    struct reply reply = {
        {.network = network, .budget = budget}, network_add_rule(network), request, vocabulary};
    uint32_t body = rule_add_node(reply.rule);
    uint32_t opened = rule_add_node(reply.rule);
    bool ok = add_reasoning(&reply, body, opened) && add_answer(&reply, body, opened) &&
              (!request->tools || add_calls(&reply, body, opened));
    builder_free(&reply.builder);
    return ok;
}
