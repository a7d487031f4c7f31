#include "coordinator/text/grammar/call_rules.h"

#include "coordinator/text/grammar/json_rules.h"
#include "coordinator/text/grammar/pattern_rules.h"
#include "coordinator/text/grammar/regex.h"

struct run {
    struct builder *builder;
    struct rule *rule;
    const struct call_format *format;
};

static uint32_t read_pattern(const struct run *run, uint32_t source, const char *pattern)
{
    return pattern_rules_read(run->builder, run->rule, source, pattern);
}

/* Between calls, and around their list, a model may leave out the spaces that a template writes. */
static uint32_t read_loosely(const struct run *run, uint32_t source, const char *pattern)
{
    while (*pattern) {
        size_t length = strcspn(pattern, " ");
        source = pattern_rules_read_part(run->builder, run->rule, source, pattern, length, "", "");
        pattern += length;
        if (*pattern == ' ')
            source = rule_read_optional(run->rule, source, (char[]){*pattern++, 0});
    }
    return source;
}

/* Reads the tag that the pattern starts with, if any, and moves the pattern past it. Free text may run up to
 * that tag's last byte, so a model that spells the tag out must be able to finish it. */
static uint32_t read_first_tag(const struct run *run, uint32_t source, const char **pattern)
{
    char tag[PATTERN_BYTES];
    if (!pattern_starts_with_tag(*pattern) || !pattern_first_tag(*pattern, tag))
        return source;
    *pattern += strlen(tag);
    uint32_t target = read_pattern(run, source, tag);
    rule_add_empty(run->rule, rule_read(run->rule, source, tag), target);
    return target;
}

/* `source` is the node after the part of the head that all tools share, and `head` is the rest. */
static bool add_tool(const struct run *run, uint32_t source, const char *head, const cJSON *tool,
                     uint32_t target)
{
    const char *name = json_get_string(tool, "name");
    struct budget *budget = run->builder->budget;
    struct buffer quoted = {0};
    if (run->format->style == ARGUMENTS_IN_OBJECT) {
        json_write_value(&quoted, json_get(tool, "name"));
        buffer_truncate(&quoted, quoted.length - 1);
        name = quoted.data + 1;
    } else if (!pattern_can_hold(head, *HOLE_NAME, name)) {
        return FAIL(budget->error,
                    "this model's calls cannot hold the name '%.64s'; use letters, digits, _ and -", name);
    }
    source = pattern_rules_read_part(run->builder, run->rule, source, head, strlen(head), name, "");
    buffer_free(&quoted);
    ARRAY_PUSH(&run->builder->argument_nodes, source);
    bool ok = budget_spend(budget, 0) &&
              json_rules_add_arguments(run->builder, run->rule, source, run->format, tool, target);
    if (!ok)
        error_prefix(budget->error, "the parameters of %.64s", json_get_string(tool, "name"));
    return ok;
}

bool call_rules_add(struct builder *builder, struct rule *rule, uint32_t source,
                    const struct grammar_request *request)
{
    const struct call_format *format = request->syntax.calls;
    struct run run = {builder, rule, format};
    uint32_t led = rule_add_node(rule);
    uint32_t before_head = rule_add_node(rule);
    uint32_t called = rule_add_node(rule);
    rule_add_empty(rule, source, led);
    rule_add_empty(rule, read_pattern(&run, source, format->lead), led);
    const char *opener = format->opener;
    uint32_t tagged = read_first_tag(&run, led, &opener);
    rule_add_empty(rule, read_loosely(&run, tagged, opener), before_head);
    uint32_t ended = read_pattern(&run, called, format->tail);
    rule_add_empty(rule, read_pattern(&run, ended, format->closer), RULE_END);
    if (!request->syntax.one_call)
        rule_add_empty(rule, read_loosely(&run, ended, format->separator), before_head);

    const char *head = format->head;
    tagged = *format->opener ? before_head : read_first_tag(&run, before_head, &head);
    size_t shared = strcspn(head, HOLE_NAME);
    uint32_t before_name = pattern_rules_read_part(builder, rule, tagged, head, shared, "", "");
    bool ok = true;
    for (const cJSON *tool = request->tools->child; ok && tool; tool = tool->next)
        ok = add_tool(&run, before_name, head + shared, tool, called);
    return ok;
}

/* A format without tags counts only at the start of a text. */
static bool bar_start(struct dfa *texts, const char *start, size_t length, struct budget *budget)
{
    if (length == 0)
        return true;
    struct buffer regex = {0};
    buffer_append_string(&regex, "[ \\t\\r\\n]*");
    for (size_t i = 0; i < length; i++)
        buffer_printf(&regex, "\\x%02x", (unsigned char)start[i]);
    buffer_append_string(&regex, "[\\s\\S]*");
    struct dfa started = {0};
    bool ok = regex_compile(&started, regex.data, REGEX_WHOLE, REGEX_WIDE, budget) &&
              dfa_subtract(texts, &started, budget);
    dfa_free(&started);
    buffer_free(&regex);
    return ok;
}

bool call_rules_bar(struct dfa *texts, const struct call_format *format, struct budget *budget)
{
    char tag[PATTERN_BYTES];
    if (!call_format_tag(format, tag))
        return bar_start(texts, skip_white_space(*format->opener ? format->opener : format->head), 1,
                         budget) &&
               bar_start(texts, format->lead, strlen(format->lead), budget);
    bool ok = pattern_rules_bar(texts, tag, budget);
    for (size_t i = 0; ok && i < COUNT_OF(format->other_heads); i++)
        ok = !pattern_first_tag(format->other_heads[i], tag) || pattern_rules_bar(texts, tag, budget);
    return ok;
}
