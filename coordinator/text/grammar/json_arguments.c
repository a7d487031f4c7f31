/* The members of a call's arguments, in a format that writes them as tagged values or as literals. */
#include "coordinator/text/grammar/json_rules.h"
#include "coordinator/text/grammar/pattern_rules.h"
#include "coordinator/text/grammar/regex.h"
#include "coordinator/text/tools/tagged_value.h"

/* Names that every format can hold without quotes. */
#define BARE_NAME "[A-Za-z0-9_.\\-]{1,64}"

bool json_rules_narrow_to_bare_names(struct json_rules *json, struct dfa *names)
{
    struct dfa bare = {0};
    bool ok = regex_compile(&bare, BARE_NAME, REGEX_WHOLE, REGEX_NARROW, json->builder->budget) &&
              dfa_intersect(names, &bare, json->builder->budget);
    dfa_free(&bare);
    return ok;
}

bool json_rules_add_tagged_string(struct json_rules *json, struct rule *rule, struct dfa *texts,
                                  unsigned other_types, bool counts)
{
    struct budget *budget = json->builder->budget;
    char tag[PATTERN_BYTES];
    const char *end = skip_white_space(json->format->value_end);
    if (!pattern_first_tag(end, tag))
        *(char *)mempcpy(tag, end, pattern_unit(end)) = '\0';
    struct buffer regex = {0};
    struct dfa others = {0};
    tagged_value_describe_others(other_types, &regex);
    bool ok = pattern_rules_bar(texts, tag, budget) &&
              (regex.length == 0 || (regex_compile(&others, regex.data, REGEX_WHOLE, REGEX_WIDE, budget) &&
                                     dfa_subtract(texts, &others, budget))) &&
              spell_texts(json->builder, rule, RULE_START, texts, SPELL_PLAIN, counts, RULE_END);
    dfa_free(&others);
    buffer_free(&regex);
    return ok;
}

/* Reads a pattern whose key is `name`, or if that is NULL any of `names`. */
static bool read_key(struct json_rules *json, struct rule *rule, uint32_t *node, const char *pattern,
                     const struct argument *argument)
{
    size_t before = strcspn(pattern, HOLE_KEY);
    uint32_t start = pattern_rules_read_part(json->builder, rule, *node, pattern, before, "", "");
    uint32_t end = argument->name ? rule_read(rule, start, argument->name) : rule_add_node(rule);
    *node = pattern_rules_read(json->builder, rule, end, pattern + before + 1);
    return argument->name ||
           spell_texts(json->builder, rule, start, argument->names, SPELL_PLAIN, false, end);
}

/* The types other than string that the parser may take a value's text for. A tool without parameters is not
 * enforced, so there it does not matter. */
static unsigned other_types_of(const struct json_rules *json, const char *name)
{
    if (*json->format->string_key || !json_get(json->tool, "parameters"))
        return 0;
    return (name ? argument_types_of(json->tool, name) : argument_types_of_unlisted(json->tool)) &
           ~(unsigned)TYPE_STRING;
}

bool json_rules_add_argument(struct json_rules *json, struct rule *rule, uint32_t source,
                             const struct argument *argument, uint32_t target)
{
    const struct call_format *format = json->format;
    if (argument->name && !pattern_can_hold(format->key, *HOLE_KEY, argument->name))
        return FAIL(json->builder->budget->error,
                    "this model's calls cannot hold an argument named '%.64s'; rename it", argument->name);
    uint32_t value = source;
    uint32_t string = source;
    uint32_t after = rule_add_node(rule);
    rule_add_empty(rule, pattern_rules_read(json->builder, rule, after, format->value_end), target);
    if (!read_key(json, rule, &value, format->key, argument))
        return false;
    if (format->style == ARGUMENTS_LITERALS)
        return json_rules_add_value(json, rule, value, argument->alternatives, TYPE_ANY, after);

    if (!*format->string_key)
        string = value;
    else if (!read_key(json, rule, &string, format->string_key, argument))
        return false;
    bool any_text_will_do = !*format->string_key && !json_get(json->tool, "parameters");
    return json_rules_add_value(json, rule, string, argument->alternatives,
                                TYPE_STRING | FORM_TAGGED |
                                    other_types_of(json, argument->name) << FORM_OTHER_TYPES_SHIFT,
                                after) &&
           (any_text_will_do || json_rules_add_value(json, rule, value, argument->alternatives,
                                                     TYPE_ANY & ~(unsigned)TYPE_STRING, after));
}
