/* Recursive descent over Jinja's expressions. From loosest to tightest: if-else, or, and, not, comparisons, +
 * -,
 * ~, * / // %, **, filters and tests, signs, and then calls, attributes and subscripts. */
#include "base/memory.h"
#include "coordinator/text/jinja/syntax.h"

struct node *jinja_new_node(struct parser *parser, enum node_kind kind, struct node *subject)
{
    parser->context->line = parser->token->line;
    struct node *node = jinja_allocate(parser->context, sizeof *node);
    *node = (struct node){.kind = kind, .line = parser->token->line, .subject = subject, .name = TEXT("")};
    return node;
}

static bool is_word(const struct token *token, const char *word)
{
    return (token->kind == TOKEN_NAME || token->kind == TOKEN_SYMBOL) && text_is(token->text, word);
}

bool jinja_at(const struct parser *parser, const char *word)
{
    return is_word(parser->token, word);
}

bool jinja_accept(struct parser *parser, const char *word)
{
    bool found = jinja_at(parser, word);
    parser->token += found;
    return found;
}

void jinja_unexpected(struct parser *parser, const char *wanted)
{
    parser->context->line = parser->token->line;
    if (parser->token->kind == TOKEN_END)
        jinja_fail(parser->context, "the template ends where %s is expected", wanted);
    jinja_fail(parser->context, "found '%.*s' where %s is expected", SHOW(parser->token->text), wanted);
}

void jinja_expect(struct parser *parser, const char *word)
{
    if (!jinja_accept(parser, word))
        jinja_unexpected(parser, word);
}

struct text jinja_expect_name(struct parser *parser)
{
    if (parser->token->kind != TOKEN_NAME)
        jinja_unexpected(parser, "a name");
    return parser->token++->text;
}

static struct node *new_constant(struct parser *parser, struct value constant)
{
    struct node *node = jinja_new_node(parser, NODE_CONSTANT, NULL);
    node->constant = constant;
    return node;
}

/* Steps over the comma before the next element of a list, or over its end. A last comma is allowed. */
static bool more_elements(struct parser *parser, const struct chain *elements, const char *closer)
{
    if (elements->first && !jinja_accept(parser, ",") && !jinja_at(parser, closer))
        jinja_unexpected(parser, closer);
    return !jinja_accept(parser, closer);
}

static struct node *parse_nested(struct parser *parser, parse_function *parse)
{
    parser->context->line = parser->token->line;
    jinja_enter(parser->context);
    struct node *node = parse(parser);
    jinja_leave(parser->context);
    return node;
}

struct node *jinja_parse_tuple(struct parser *parser, parse_function *parse_element)
{
    struct node *first = parse_nested(parser, parse_element);
    if (!jinja_at(parser, ","))
        return first;
    struct node *tuple = jinja_new_node(parser, NODE_TUPLE, NULL);
    struct chain items = {first, first};
    while (jinja_accept(parser, ",") && !jinja_at(parser, ")") && parser->token->kind != TOKEN_OUTPUT_END &&
           parser->token->kind != TOKEN_BLOCK_END)
        chain_add(&items, parse_nested(parser, parse_element));
    tuple->items = first;
    return tuple;
}

static struct node *parse_collection(struct parser *parser, enum node_kind kind, const char *closer)
{
    struct node *node = jinja_new_node(parser, kind, NULL);
    struct chain items = {0};
    while (more_elements(parser, &items, closer)) {
        chain_add(&items, jinja_parse_expression(parser));
        if (kind == NODE_DICT) {
            jinja_expect(parser, ":");
            chain_add(&items, jinja_parse_expression(parser));
        }
    }
    node->items = items.first;
    return node;
}

static struct node *parse_literal(struct parser *parser)
{
    struct node *node = new_constant(parser, parser->token->literal);
    parser->token++;
    if (node->constant.kind == VALUE_STRING) {
        for (; parser->token->literal.kind == VALUE_STRING; parser->token++)
            jinja_append(parser->context, &node->constant.text, parser->token->literal.text);
        /* Renders share the tree, so none may grow a constant in place. */
        node->constant.text.room = NULL;
    }
    return node;
}

static struct node *parse_primary(struct parser *parser)
{
    if (parser->token->kind == TOKEN_LITERAL)
        return parse_literal(parser);
    if (jinja_accept(parser, "true") || jinja_accept(parser, "True"))
        return new_constant(parser, boolean_value(true));
    if (jinja_accept(parser, "false") || jinja_accept(parser, "False"))
        return new_constant(parser, boolean_value(false));
    if (jinja_accept(parser, "none") || jinja_accept(parser, "None"))
        return new_constant(parser, NONE);
    if (jinja_accept(parser, "["))
        return parse_collection(parser, NODE_LIST, "]");
    if (jinja_accept(parser, "{"))
        return parse_collection(parser, NODE_DICT, "}");
    if (jinja_accept(parser, "(")) {
        struct node *node = jinja_at(parser, ")") ? jinja_new_node(parser, NODE_TUPLE, NULL)
                                                  : jinja_parse_tuple(parser, jinja_parse_expression);
        jinja_expect(parser, ")");
        return node;
    }
    if (parser->token->kind != TOKEN_NAME)
        jinja_unexpected(parser, "an expression");
    struct node *node = jinja_new_node(parser, NODE_NAME, NULL);
    node->name = jinja_expect_name(parser);
    return node;
}

/* What follows a `(`. */
static struct node *parse_arguments(struct parser *parser)
{
    struct chain arguments = {0};
    bool keywords = false;
    while (more_elements(parser, &arguments, ")")) {
        struct node *argument;
        if (jinja_accept(parser, "*")) {
            argument = jinja_new_node(parser, NODE_SPREAD, jinja_parse_expression(parser));
        } else if (jinja_accept(parser, "**")) {
            argument = jinja_new_node(parser, NODE_SPREAD_KEYWORDS, jinja_parse_expression(parser));
        } else if (parser->token->kind == TOKEN_NAME && is_word(parser->token + 1, "=")) {
            argument = jinja_new_node(parser, NODE_KEYWORD, NULL);
            argument->name = parser->token->text;
            parser->token += 2;
            argument->subject = jinja_parse_expression(parser);
            keywords = true;
        } else if (keywords) {
            jinja_unexpected(parser, "another name=value");
        } else {
            argument = jinja_parse_expression(parser);
        }
        chain_add(&arguments, argument);
    }
    return arguments.first;
}

static struct node *parse_call(struct parser *parser, struct node *subject)
{
    struct node *node = jinja_new_node(parser, NODE_CALL, subject);
    node->items = parse_arguments(parser);
    return node;
}

static struct node *parse_slice_bound(struct parser *parser)
{
    return jinja_at(parser, ":") || jinja_at(parser, "]") ? new_constant(parser, NONE)
                                                          : jinja_parse_expression(parser);
}

/* What follows a `[`. */
static struct node *parse_subscript(struct parser *parser, struct node *subject)
{
    struct node *node = jinja_new_node(parser, NODE_ITEM, subject);
    node->items = jinja_at(parser, ":") ? new_constant(parser, NONE)
                                        : jinja_parse_tuple(parser, jinja_parse_expression);
    if (jinja_accept(parser, ":")) {
        node->kind = NODE_SLICE;
        node->items->next = parse_slice_bound(parser);
        node->items->next->next =
            jinja_accept(parser, ":") ? parse_slice_bound(parser) : new_constant(parser, NONE);
    }
    jinja_expect(parser, "]");
    return node;
}

static struct node *parse_postfix(struct parser *parser, struct node *node)
{
    for (;;) {
        if (jinja_accept(parser, "(")) {
            node = parse_call(parser, node);
        } else if (jinja_accept(parser, "[")) {
            node = parse_subscript(parser, node);
        } else if (!jinja_accept(parser, ".")) {
            return node;
        } else if (parser->token->literal.kind == VALUE_INTEGER) {
            node = jinja_new_node(parser, NODE_ITEM, node);
            node->items = parse_literal(parser);
        } else {
            node = jinja_new_node(parser, NODE_ATTRIBUTE, node);
            node->name = jinja_expect_name(parser);
        }
    }
}

struct node *jinja_parse_filter(struct parser *parser, struct node *subject)
{
    struct node *node = jinja_new_node(parser, NODE_FILTER, subject);
    node->name = jinja_expect_name(parser);
    if (jinja_accept(parser, "("))
        node->items = parse_arguments(parser);
    return node;
}

/* What follows an `is`. One argument needs no parentheses. */
static struct node *parse_test(struct parser *parser, struct node *subject)
{
    bool negated = jinja_accept(parser, "not");
    struct node *node = jinja_new_node(parser, NODE_TEST, subject);
    node->name = jinja_expect_name(parser);
    bool name = parser->token->kind == TOKEN_NAME && !jinja_at(parser, "else") && !jinja_at(parser, "or") &&
                !jinja_at(parser, "and");
    if (jinja_accept(parser, "("))
        node->items = parse_arguments(parser);
    else if (name || parser->token->kind == TOKEN_LITERAL || jinja_at(parser, "[") || jinja_at(parser, "{"))
        node->items = parse_postfix(parser, parse_primary(parser));
    return negated ? jinja_new_node(parser, NODE_NOT, node) : node;
}

static struct node *parse_signed(struct parser *parser)
{
    bool negative = jinja_accept(parser, "-");
    if (!negative && !jinja_accept(parser, "+"))
        return parse_postfix(parser, parse_primary(parser));
    struct node *node = jinja_new_node(parser, NODE_SIGN, parse_nested(parser, parse_signed));
    node->operation = negative ? OPERATION_SUBTRACT : OPERATION_ADD;
    return node;
}

static struct node *parse_filtered(struct parser *parser)
{
    for (struct node *node = parse_signed(parser);;) {
        if (jinja_accept(parser, "|"))
            node = jinja_parse_filter(parser, node);
        else if (jinja_accept(parser, "is"))
            node = parse_test(parser, node);
        else if (jinja_accept(parser, "("))
            node = parse_call(parser, node);
        else
            return node;
    }
}

static bool accept_operation(struct parser *parser, enum operation first, enum operation last,
                             enum operation *found)
{
    for (*found = first; *found <= last; ++*found)
        if (jinja_accept(parser, jinja_operation_symbol(*found)))
            return true;
    return false;
}

/* Every level groups to the left, even `**`. */
static struct node *parse_arithmetic(struct parser *parser, size_t level)
{
    static const enum operation levels[][2] = {{OPERATION_ADD, OPERATION_SUBTRACT},
                                               {OPERATION_CONCATENATE, OPERATION_CONCATENATE},
                                               {OPERATION_MULTIPLY, OPERATION_MODULO},
                                               {OPERATION_POWER, OPERATION_POWER}};
    if (level == COUNT_OF(levels))
        return parse_filtered(parser);
    struct node *node = parse_arithmetic(parser, level + 1);
    for (enum operation operation;
         accept_operation(parser, levels[level][0], levels[level][1], &operation);) {
        node = jinja_new_node(parser, NODE_CALCULATE, node);
        node->operation = operation;
        node->items = parse_arithmetic(parser, level + 1);
    }
    return node;
}

static struct node *parse_comparison(struct parser *parser)
{
    struct node *node = parse_arithmetic(parser, 0);
    struct chain comparisons = {0};
    for (enum operation operation = OPERATION_NOT_IN;; operation = OPERATION_NOT_IN) {
        if (jinja_at(parser, "not") && is_word(parser->token + 1, "in"))
            parser->token += 2;
        else if (!accept_operation(parser, OPERATION_EQUAL, OPERATION_IN, &operation))
            break;
        chain_add(&comparisons, jinja_new_node(parser, NODE_COMPARISON, parse_arithmetic(parser, 0)));
        comparisons.last->operation = operation;
    }
    if (comparisons.first) {
        node = jinja_new_node(parser, NODE_COMPARE, node);
        node->items = comparisons.first;
    }
    return node;
}

static struct node *parse_not(struct parser *parser)
{
    return jinja_accept(parser, "not") ? jinja_new_node(parser, NODE_NOT, parse_nested(parser, parse_not))
                                       : parse_comparison(parser);
}

static struct node *parse_logic(struct parser *parser, const char *word, enum node_kind kind,
                                parse_function *parse_operand)
{
    struct node *node = parse_operand(parser);
    while (jinja_accept(parser, word)) {
        node = jinja_new_node(parser, kind, node);
        node->items = parse_operand(parser);
    }
    return node;
}

static struct node *parse_and(struct parser *parser)
{
    return parse_logic(parser, "and", NODE_AND, parse_not);
}

struct node *jinja_parse_unconditional(struct parser *parser)
{
    return parse_logic(parser, "or", NODE_OR, parse_and);
}

static struct node *parse_conditional(struct parser *parser)
{
    struct node *node = jinja_parse_unconditional(parser);
    while (jinja_accept(parser, "if")) {
        node = jinja_new_node(parser, NODE_CONDITIONAL, node);
        node->condition = jinja_parse_unconditional(parser);
        if (jinja_accept(parser, "else"))
            node->otherwise = jinja_parse_expression(parser);
    }
    return node;
}

struct node *jinja_parse_expression(struct parser *parser)
{
    return parse_nested(parser, parse_conditional);
}
