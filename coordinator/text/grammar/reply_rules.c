/* The whole reply: reasoning, and then an answer or tool calls. */
#include <stdlib.h>
#include <string.h>

#include "coordinator/text/grammar/call_rules.h"
#include "coordinator/text/grammar/ebnf.h"
#include "coordinator/text/grammar/internal.h"
#include "coordinator/text/grammar/json_rules.h"
#include "coordinator/text/grammar/pattern_rules.h"
#include "coordinator/text/grammar/regex.h"
#include "coordinator/text/grammar/scalars.h"

struct reply {
    struct builder *builder;
    struct rule *rule;
    const struct grammar_request *request;
    const struct text_marks *text;
    uint32_t before_calls; /* the node from which calls are read */
};

static uint32_t read_pattern(struct reply *reply, uint32_t source, const char *pattern)
{
    return pattern_rules_read(reply->builder, reply->rule, source, pattern);
}

/* Returns the node after up to two line breaks. */
static uint32_t skip_line_breaks(struct reply *reply, uint32_t source)
{
    return rule_read_optional(reply->rule, rule_read_optional(reply->rule, source, "\n"), "\n");
}

/* Adds a path for any text without `mark`, and if `before_calls`, without anything that the parser would take
 * for a call. */
static bool add_free_text(struct reply *reply, uint32_t source, const char *mark, bool before_calls,
                          uint32_t target)
{
    struct budget *budget = reply->builder->budget;
    struct dfa texts = {0};
    dfa_of_any_text(&texts);
    bool ok = pattern_rules_bar(&texts, mark, budget) &&
              (!before_calls || call_rules_bar(&texts, reply->request->syntax.calls, budget)) &&
              spell_texts(reply->builder, reply->rule, source, &texts, SPELL_PLAIN, false, target);
    dfa_free(&texts);
    return ok;
}

/* Whether the parser finds calls in the middle of a text. */
static bool calls_may_follow_text(const struct reply *reply)
{
    const struct call_format *format = reply->request->syntax.calls;
    return reply->request->tools &&
           pattern_starts_with_tag(skip_white_space(*format->opener ? format->opener : format->head));
}

/* The parser drops up to two line breaks after the reasoning. An answer that may itself start with one must
 * therefore come after both, unless a mark opens it. */
static uint32_t read_after_reasoning(struct reply *reply, uint32_t closed)
{
    enum grammar_answer answer = reply->request->answer;
    if (answer != ANSWER_REGEX && answer != ANSWER_CHOICE && answer != ANSWER_GRAMMAR)
        return skip_line_breaks(reply, closed);
    return *reply->text->opener ? read_pattern(reply, closed, reply->text->opener)
                                : rule_read(reply->rule, closed, "\n\n");
}

static bool add_reasoning(struct reply *reply, uint32_t answer)
{
    struct reasoning_cursor cursor = reply->request->syntax.reasoning;
    const struct reasoning_marks *marks = reasoning_marks_of(cursor);
    struct rule *rule = reply->rule;
    bool inside = reasoning_is_inside(cursor);
    if (!inside) {
        rule_add_empty(rule, RULE_START, answer);
        rule_add_empty(rule, RULE_START, reply->before_calls);
    }
    if (!inside && cursor.state != REASONING_OPTIONAL)
        return true;
    uint32_t opened = inside ? RULE_START : read_pattern(reply, RULE_START, marks->opener);
    uint32_t written = rule_add_node(rule);
    uint32_t closed = read_pattern(reply, written, marks->closer);
    rule_add_empty(rule, rule_read(rule, written, marks->closer), closed); /* a model may spell it out */
    rule_add_empty(rule, read_after_reasoning(reply, closed), answer);
    rule_add_empty(rule, skip_line_breaks(reply, closed), reply->before_calls);
    /* Where the answer is no message of its own, a model may start its calls without closing the reasoning.
     */
    return add_free_text(reply, opened, marks->closer, false, written) &&
           (!calls_may_follow_text(reply) || *reply->text->opener ||
            add_free_text(reply, opened, marks->closer, true, reply->before_calls));
}

static bool add_regex(struct reply *reply, uint32_t source, const char *pattern)
{
    struct dfa dfa = {0};
    bool ok = regex_compile(&dfa, pattern, REGEX_WHOLE, REGEX_NARROW, reply->builder->budget) &&
              spell_texts(reply->builder, reply->rule, source, &dfa, SPELL_PLAIN, false, RULE_END);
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
    struct budget *budget = reply->builder->budget;
    bool ok =
        ((!item && values.count > 0) || FAIL(budget->error, "it must be a list of one or more strings")) &&
        scalars_listed_strings(&values, &dfa, budget) &&
        spell_texts(reply->builder, reply->rule, source, &dfa, SPELL_PLAIN, false, RULE_END);
    dfa_free(&dfa);
    free(values.items);
    return ok;
}

/* If the request has tools, the text must not be something that the parser would take for a call. */
static bool add_text(struct reply *reply, uint32_t source)
{
    const struct text_marks *marks = reply->text;
    uint32_t written = rule_add_node(reply->rule);
    rule_add_empty(reply->rule, written, RULE_END);
    rule_add_empty(reply->rule, read_pattern(reply, written, marks->closer), RULE_END);
    if (calls_may_follow_text(reply) || *marks->before_calls)
        rule_add_empty(reply->rule, read_pattern(reply, written, marks->before_calls), reply->before_calls);
    return add_free_text(reply, source, "", reply->request->tools, written);
}

static bool add_answer(struct reply *reply, uint32_t source)
{
    const cJSON *given = reply->request->source;
    switch (reply->request->answer) {
    case ANSWER_TEXT:
        return add_text(reply, source);
    case ANSWER_JSON_OBJECT:
        return json_rules_add(reply->builder, reply->rule, source, NULL, TYPE_OBJECT, RULE_END);
    case ANSWER_JSON_SCHEMA:
        return json_rules_add(reply->builder, reply->rule, source, given, TYPE_ANY, RULE_END);
    case ANSWER_REGEX:
        return cJSON_IsString(given) ? add_regex(reply, source, given->valuestring)
                                     : FAIL(reply->builder->budget->error, "it must be a string");
    case ANSWER_CHOICE:
        return add_choice(reply, source, given);
    case ANSWER_GRAMMAR:
        return cJSON_IsString(given)
                   ? ebnf_add(reply->builder, reply->rule, source, given->valuestring, RULE_END)
                   : FAIL(reply->builder->budget->error, "it must be a string");
    default:
        return true;
    }
}

bool reply_rules_add(struct builder *builder, const struct grammar_request *request)
{
    static const struct text_marks no_marks;
    struct rule *rule = network_add_rule(builder->network);
    struct reply reply = {builder, rule, request, request->syntax.text ? request->syntax.text : &no_marks,
                          rule_add_node(rule)};
    /* The text's opener is optional, since the prompt may end with it. */
    uint32_t answer = rule_add_node(rule);
    uint32_t opened = rule_add_node(rule);
    rule_add_empty(rule, answer, opened);
    rule_add_empty(rule, read_pattern(&reply, answer, reply.text->opener), opened);
    return add_reasoning(&reply, answer) && add_answer(&reply, opened) &&
           (!request->tools || call_rules_add(builder, rule, reply.before_calls, request));
}
