/* A recursive descent that adds edges as it reads. Each rule of the grammar becomes a rule of the network. */
#include "coordinator/text/grammar/ebnf.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/numbers.h"
#include "coordinator/text/grammar/ebnf_terminals.h"

#define MAX_NESTING 64
#define MAX_REPEATS 100000
#define UNBOUNDED (-1)

struct definition {
    struct rule *rule;
    bool is_defined;
};

struct reader {
    struct builder *builder;
    struct error *error;
    const char *at;
    bool is_lark;
    struct interner names;
    ARRAY(struct definition) definitions; /* one for each name */
    struct rule *ignored;                 /* what Lark's %ignore allows between terminals, or NULL */

    struct rule *rule; /* the one being read */
    uint32_t end;      /* its node after a whole alternative */
    bool in_terminal;
    int depth;
};

struct name {
    const char *text;
    size_t length;
};

static const char *skip_blanks(const struct reader *reader, const char *at)
{
    for (;;) {
        at += strspn(at, " \t\r\n");
        if (*at != '#' && !(reader->is_lark && at[0] == '/' && at[1] == '/'))
            return at;
        at += strcspn(at, "\n");
    }
}

static bool take(struct reader *reader, const char *text)
{
    const char *at = skip_blanks(reader, reader->at);
    bool found = strncmp(at, text, strlen(text)) == 0;
    reader->at = found ? at + strlen(text) : reader->at;
    return found;
}

static struct name take_name(struct reader *reader)
{
    const char *start = reader->at = skip_blanks(reader, reader->at);
    while (isalnum((unsigned char)*reader->at) || *reader->at == '_' ||
           (!reader->is_lark && *reader->at == '-'))
        reader->at++;
    return (struct name){start, (size_t)(reader->at - start)};
}

/* Reads up to a definition's right side. Returns an empty name, and reads nothing, if none starts here. */
static struct name take_left_side(struct reader *reader)
{
    const char *start = reader->at;
    while (reader->is_lark && (take(reader, "?") || take(reader, "!")))
        continue;
    struct name name = take_name(reader);
    if (reader->is_lark && *reader->at == '.') /* a priority */
        reader->at += 1 + strspn(reader->at + 1, "-0123456789");
    if (name.length > 0 && take(reader, reader->is_lark ? ":" : "::="))
        return name;
    reader->at = start;
    return (struct name){0};
}

static struct definition *definition_of(struct reader *reader, struct name name)
{
    uint32_t number = interner_add(&reader->names, name.text, name.length);
    if (number == reader->definitions.count) {
        struct buffer copy = {0};
        buffer_append(&copy, name.text, name.length);
        struct rule *rule = network_add_rule(reader->builder->network);
        rule->name = buffer_release(&copy);
        rule->is_not_json = true;
        ARRAY_PUSH(&reader->definitions, (struct definition){rule, false});
        reader->builder->budget->left -= 400;
    }
    return &reader->definitions.items[number];
}

static bool is_terminal(struct name name)
{
    size_t underscores = strspn(name.text, "_");
    return underscores < name.length && isupper((unsigned char)name.text[underscores]);
}

/* Lets ignored text stand at the node. */
static void allow_ignored(const struct reader *reader, struct rule *rule, uint32_t node)
{
    if (reader->ignored)
        rule_add_call(rule, node, reader->ignored->number, node, false);
}

static bool read_alternatives(struct reader *reader, uint32_t source, uint32_t target);

static bool read_group(struct reader *reader, uint32_t source, uint32_t target)
{
    bool is_optional = *reader->at++ == '[';
    if (is_optional)
        rule_add_empty(reader->rule, source, target);
    return read_alternatives(reader, source, target) &&
           (take(reader, is_optional ? "]" : ")") ||
            FAIL(reader->error, "a %c is not closed", is_optional ? '[' : '('));
}

static bool read_atom(struct reader *reader, uint32_t source, uint32_t target)
{
    char first = *(reader->at = skip_blanks(reader, reader->at));
    if (first == '(' || (first == '[' && reader->is_lark))
        return read_group(reader, source, target);
    struct terminal_path path = {reader->builder, reader->rule, source, rule_add_node(reader->rule)};
    struct name name = take_name(reader);
    rule_add_empty(reader->rule, path.target, target);
    if (!reader->in_terminal && (name.length == 0 || is_terminal(name)))
        allow_ignored(reader, reader->rule, path.target);
    if (name.length > 0) {
        rule_add_call(reader->rule, source, definition_of(reader, name)->rule->number, path.target, false);
        return true;
    }
    if (first == '"' || first == '\'')
        return ebnf_add_string(&path, &reader->at, reader->is_lark);
    if (reader->is_lark ? first == '/' : first == '[' || first == '.')
        return (reader->is_lark ? ebnf_add_regex : ebnf_add_class)(&path, &reader->at);
    return FAIL(reader->error, "a name, a string or a group is expected before '%.*s'",
                (int)MIN(strcspn(reader->at, "\n"), 20), reader->at);
}

static bool read_count(struct reader *reader, long *count)
{
    char *end;
    reader->at = skip_blanks(reader, reader->at);
    if (!isdigit((unsigned char)*reader->at))
        return false;
    *count = strtol(reader->at, &end, 10);
    reader->at = end;
    return true;
}

/* In Lark, a ? at the start of a line belongs to the next rule's name. */
static bool read_repeats(struct reader *reader, long *least, long *most)
{
    const char *at = reader->at + strspn(reader->at, " \t");
    *least = *at != '*' && *at != '?';
    *most = *at == '*' || *at == '+' ? UNBOUNDED : 1;
    if (!*at || !strchr(reader->is_lark ? "*+?~" : "*+?{", *at))
        return true;
    reader->at = at + 1;
    if (*at != '~' && *at != '{')
        return true;
    bool ok = read_count(reader, least);
    *most = *least;
    if (take(reader, *at == '~' ? ".." : ",") && !read_count(reader, most))
        *most = UNBOUNDED;
    return (ok && (*at == '~' || take(reader, "}")) && MAX(*least, *most) <= MAX_REPEATS &&
            (*most == UNBOUNDED || *most >= *least)) ||
           FAIL(reader->error, "a count of repeats must be as in %s, and at most %d",
                *at == '~' ? "~2 or ~2..5" : "{2}, {2,} or {2,5}", MAX_REPEATS);
}

/* An atom's nodes and edges lie together, from its two ends on, so a repeat is a copy with other numbers. */
static bool read_item(struct reader *reader, uint32_t *node)
{
    struct rule *rule = reader->rule;
    uint32_t entry = rule_add_node(rule);
    uint32_t exit = rule_add_node(rule);
    size_t first_edge = rule->edges.count;
    long least;
    long most;
    if (!read_atom(reader, entry, exit) || !read_repeats(reader, &least, &most))
        return false;
    uint32_t nodes = rule->node_count - entry;
    size_t edges = rule->edges.count - first_edge;
    long copies = most == UNBOUNDED ? MAX(least, 1) : most;
    if (!budget_spend(reader->builder->budget, 8 * (size_t)MAX(copies, 1) * (nodes + edges)))
        return false;
    rule->node_count += nodes * (uint32_t)MAX(copies - 1, 0);
    uint32_t end = rule_add_node(rule);
    for (long copy = 0; copy < copies; copy++) {
        uint32_t shift = nodes * (uint32_t)copy;
        for (size_t i = 0; copy > 0 && i < edges; i++) {
            struct edge edge = rule->edges.items[first_edge + i];
            edge.source += shift;
            edge.target += shift;
            ARRAY_PUSH(&rule->edges, edge);
        }
        if (copy >= least)
            rule_add_empty(rule, *node, end);
        rule_add_empty(rule, *node, entry + shift);
        *node = exit + shift;
        if (most == UNBOUNDED && copy + 1 == copies)
            rule_add_empty(rule, *node, entry + shift);
    }
    rule_add_empty(rule, *node, end);
    *node = end;
    return true;
}

static bool sequence_has_ended(struct reader *reader)
{
    const char *start = reader->at;
    const char *at = skip_blanks(reader, start);
    if (reader->is_lark && take(reader, "->")) { /* an alias names only a node of the parse tree */
        take_name(reader);
        return true;
    }
    bool starts_rule = take_left_side(reader).length > 0;
    reader->at = start;
    return starts_rule || strchr("|)]%", *at);
}

/* An alternative that starts with its own rule goes on from that rule's end. */
static bool take_left_recursion(struct reader *reader)
{
    const char *start = reader->at;
    struct name name = take_name(reader);
    const char *own = reader->rule->name;
    char next = reader->at[strspn(reader->at, " \t")];
    if (own && name.length == strlen(own) && memcmp(name.text, own, name.length) == 0 &&
        !(next && strchr("*+?~{:", next)))
        return true;
    reader->at = start;
    return false;
}

static bool read_alternatives(struct reader *reader, uint32_t source, uint32_t target)
{
    if (++reader->depth > MAX_NESTING)
        return FAIL(reader->error, "groups are nested more than %d deep", MAX_NESTING);
    do {
        uint32_t node = reader->depth == 1 && take_left_recursion(reader) ? reader->end : source;
        while (!sequence_has_ended(reader))
            if (!read_item(reader, &node))
                return false;
        rule_add_empty(reader->rule, node, target);
    } while (take(reader, "|"));
    reader->depth--;
    return true;
}

static bool read_right_side(struct reader *reader, struct rule *rule, bool in_terminal)
{
    reader->rule = rule;
    reader->end = rule_add_node(rule);
    reader->in_terminal = in_terminal;
    rule_add_empty(rule, reader->end, RULE_END);
    return read_alternatives(reader, RULE_START, reader->end);
}

static struct rule *define(struct reader *reader, struct name name)
{
    struct definition *definition = definition_of(reader, name);
    if (definition->is_defined) {
        error_format(reader->error, "%.100s is defined twice", definition->rule->name);
        return NULL;
    }
    definition->is_defined = true;
    return definition->rule;
}

/* %import common.NAME, with an optional -> ALIAS, or %import common (NAME, NAME). */
static bool read_import(struct reader *reader)
{
    if (!take(reader, "common"))
        return FAIL(reader->error, "only Lark's common terminals can be imported");
    bool is_list = take(reader, "(");
    bool ok = is_list || take(reader, ".");
    do {
        struct name name = take_name(reader);
        if (!ok || name.length == 0)
            return FAIL(reader->error, "%%import needs a name, as in common.NUMBER");
        struct rule *rule = define(reader, take(reader, "->") ? take_name(reader) : name);
        if (!rule || !ebnf_add_common(&(struct terminal_path){reader->builder, rule, RULE_START, RULE_END},
                                      name.text, MIN(name.length, 100)))
            return false;
    } while (is_list && take(reader, ","));
    return !is_list || take(reader, ")") || FAIL(reader->error, "a ( is not closed");
}

static bool read_statement(struct reader *reader)
{
    if (reader->is_lark && take(reader, "%import"))
        return read_import(reader);
    if (reader->ignored && take(reader, "%ignore"))
        return read_right_side(reader, reader->ignored, true);
    struct name name = take_left_side(reader);
    if (name.length == 0) {
        reader->at = skip_blanks(reader, reader->at);
        return FAIL(reader->error, "a rule such as %s is expected before '%.*s'",
                    reader->is_lark ? "start: \"a\" or root ::= \"a\"" : "root ::= \"a\"",
                    (int)MIN(strcspn(reader->at, "\n"), 20), reader->at);
    }
    struct rule *rule = define(reader, name);
    return rule && read_right_side(reader, rule, is_terminal(name));
}

static bool read_grammar(struct reader *reader)
{
    const char *text = reader->at;
    bool ok = true;
    while (ok && *skip_blanks(reader, reader->at))
        ok = read_statement(reader);
    size_t line = 1;
    for (const char *at = text; !ok && at < reader->at; at++)
        line += *at == '\n';
    if (!ok)
        error_prefix(reader->error, "line %zu", line);
    return ok;
}

bool ebnf_add(struct builder *builder, struct rule *rule, uint32_t source, const char *text, uint32_t target)
{
    struct reader reader = {builder, builder->budget->error, .at = text};
    reader.is_lark = take_left_side(&reader).length == 0;
    reader.at = text;
    if (reader.is_lark && strstr(text, "%ignore")) {
        reader.ignored = network_add_rule(builder->network);
        reader.ignored->is_not_json = true;
    }
    const char *root = reader.is_lark ? "start" : "root";
    uint32_t start = rule_add_node(rule);
    rule_add_empty(rule, source, start);
    allow_ignored(&reader, rule, start);
    rule_add_call(rule, start, definition_of(&reader, (struct name){root, strlen(root)})->rule->number,
                  target, false);

    bool ok = read_grammar(&reader);
    for (size_t i = 0; ok && i < reader.definitions.count; i++)
        ok = reader.definitions.items[i].is_defined ||
             FAIL(reader.error, "the rule %.100s is not defined", reader.definitions.items[i].rule->name);
    interner_free(&reader.names);
    free(reader.definitions.items);
    return ok;
}
