/* Jinja's tags. Several are reduced to simpler nodes here: a macro is a `set` of a macro value, and set
 * blocks, filter blocks and generation blocks are expressions over a captured body. */
#include "base/memory.h"
#include "coordinator/text/jinja/syntax.h"

static struct node *parse_statements(struct parser *parser);

static void expect_token(struct parser *parser, enum token_kind kind, const char *spelling)
{
    if (parser->token->kind != kind)
        jinja_unexpected(parser, spelling);
    parser->token++;
}

/* Reads from the end of an opening tag up to the name of the tag that ends its body. */
static struct node *parse_body(struct parser *parser)
{
    jinja_accept(parser, ":");
    expect_token(parser, TOKEN_BLOCK_END, "%}");
    struct node *body = parse_statements(parser);
    parser->token += parser->token->kind == TOKEN_BLOCK_BEGIN;
    return body;
}

static struct node *parse_scope(struct parser *parser, struct node *scope, const char *end)
{
    scope->body = parse_body(parser);
    jinja_expect(parser, end);
    return scope;
}

static struct node *parse_variable(struct parser *parser)
{
    static const char *const constants[] = {"true", "True", "false", "False", "none", "None"};
    for (size_t i = 0; i < COUNT_OF(constants); i++)
        if (jinja_at(parser, constants[i]))
            jinja_unexpected(parser, "a variable's name");
    struct node *node = jinja_new_node(parser, NODE_NAME, NULL);
    node->name = jinja_expect_name(parser);
    return node;
}

/* A name, a namespace's attribute, or a tuple of targets in parentheses. */
static struct node *parse_target(struct parser *parser)
{
    if (jinja_accept(parser, "(")) {
        struct node *node = jinja_parse_tuple(parser, parse_target);
        jinja_expect(parser, ")");
        return node;
    }
    struct node *node = parse_variable(parser);
    if (jinja_accept(parser, ".")) {
        node = jinja_new_node(parser, NODE_ATTRIBUTE, node);
        node->name = jinja_expect_name(parser);
    }
    return node;
}

static struct node *parse_if(struct parser *parser)
{
    struct node *node = jinja_new_node(parser, NODE_IF, NULL);
    struct chain branches = {0};
    do {
        struct node *branch = jinja_new_node(parser, NODE_BRANCH, NULL);
        branch->condition = jinja_parse_tuple(parser, jinja_parse_unconditional);
        branch->body = parse_body(parser);
        chain_add(&branches, branch);
    } while (jinja_accept(parser, "elif"));
    if (jinja_accept(parser, "else"))
        chain_add(&branches, parse_scope(parser, jinja_new_node(parser, NODE_BRANCH, NULL), "endif"));
    else
        jinja_expect(parser, "endif");
    node->items = branches.first;
    return node;
}

static struct node *parse_for(struct parser *parser)
{
    struct node *node = jinja_new_node(parser, NODE_FOR, NULL);
    struct node *body = node->body = jinja_new_node(parser, NODE_LOOP_BODY, NULL);
    body->target = jinja_parse_tuple(parser, parse_target);
    jinja_expect(parser, "in");
    node->subject = jinja_parse_tuple(parser, jinja_parse_unconditional);
    if (jinja_accept(parser, "if"))
        body->condition = jinja_parse_expression(parser);
    node->recursive = jinja_accept(parser, "recursive");
    body->body = parse_body(parser);
    if (jinja_accept(parser, "else"))
        node->otherwise = parse_scope(parser, jinja_new_node(parser, NODE_BLOCK, NULL), "endfor");
    else
        jinja_expect(parser, "endfor");
    return node;
}

/* The body up to `end`, passed through the filters that the opening tag names. */
static struct node *parse_capture(struct parser *parser, bool starts_with_filter, const char *end)
{
    struct node *capture = jinja_new_node(parser, NODE_CAPTURE, NULL);
    struct node *node = starts_with_filter ? jinja_parse_filter(parser, capture) : capture;
    while (jinja_accept(parser, "|"))
        node = jinja_parse_filter(parser, node);
    parse_scope(parser, capture, end);
    return node;
}

static struct node *parse_set(struct parser *parser)
{
    struct node *node = jinja_new_node(parser, NODE_SET, NULL);
    node->target = jinja_parse_tuple(parser, parse_target);
    node->subject = jinja_accept(parser, "=") ? jinja_parse_tuple(parser, jinja_parse_expression)
                                              : parse_capture(parser, false, "endset");
    return node;
}

static struct node *parse_filter_block(struct parser *parser)
{
    return jinja_new_node(parser, NODE_OUTPUT, parse_capture(parser, true, "endfilter"));
}

/* transformers' mark around the assistant's text, which only training uses. */
static struct node *parse_generation(struct parser *parser)
{
    struct node *capture = parse_scope(parser, jinja_new_node(parser, NODE_CAPTURE, NULL), "endgeneration");
    return jinja_new_node(parser, NODE_OUTPUT, capture);
}

static struct node *parse_parameters(struct parser *parser)
{
    struct chain parameters = {0};
    jinja_expect(parser, "(");
    while (!jinja_accept(parser, ")")) {
        if (parameters.first)
            jinja_expect(parser, ",");
        struct node *parameter = parse_variable(parser);
        parameter->kind = NODE_KEYWORD;
        if (jinja_accept(parser, "="))
            parameter->subject = jinja_parse_expression(parser);
        else if (parameters.last && parameters.last->subject)
            jinja_unexpected(parser, "a default, as the parameter before has,");
        chain_add(&parameters, parameter);
    }
    return parameters.first;
}

static struct node *parse_macro(struct parser *parser)
{
    struct node *macro = jinja_new_node(parser, NODE_MACRO, NULL);
    struct node *node = jinja_new_node(parser, NODE_SET, macro);
    node->target = parse_variable(parser);
    macro->name = node->target->name;
    macro->items = parse_parameters(parser);
    parse_scope(parser, macro, "endmacro");
    return node;
}

/* The body becomes a macro, passed as the argument `caller`. */
static struct node *parse_call_block(struct parser *parser)
{
    struct node *macro = jinja_new_node(parser, NODE_MACRO, NULL);
    struct node *argument = jinja_new_node(parser, NODE_KEYWORD, macro);
    macro->name = argument->name = TEXT("caller");
    if (jinja_at(parser, "("))
        macro->items = parse_parameters(parser);
    struct node *call = jinja_parse_expression(parser);
    if (call->kind != NODE_CALL)
        jinja_unexpected(parser, "a macro's arguments");
    argument->next = call->items;
    call->items = argument;
    parse_scope(parser, macro, "endcall");
    return jinja_new_node(parser, NODE_OUTPUT, call);
}

static struct node *parse_with(struct parser *parser)
{
    struct chain targets = {0};
    struct chain values = {0};
    while (parser->token->kind != TOKEN_BLOCK_END) {
        if (targets.first)
            jinja_expect(parser, ",");
        chain_add(&targets, jinja_parse_tuple(parser, parse_target));
        jinja_expect(parser, "=");
        chain_add(&values, jinja_parse_expression(parser));
    }
    struct node *node = jinja_new_node(parser, NODE_WITH, jinja_new_node(parser, NODE_TUPLE, NULL));
    node->subject->items = values.first;
    node->body = parse_scope(parser, jinja_new_node(parser, NODE_BLOCK, NULL), "endwith");
    node->body->target = jinja_new_node(parser, NODE_TUPLE, NULL);
    node->body->target->items = targets.first;
    return node;
}

static struct node *parse_print(struct parser *parser)
{
    return jinja_new_node(parser, NODE_OUTPUT, jinja_parse_expression(parser));
}

static struct node *parse_break(struct parser *parser)
{
    return jinja_new_node(parser, NODE_BREAK, NULL);
}

static struct node *parse_continue(struct parser *parser)
{
    return jinja_new_node(parser, NODE_CONTINUE, NULL);
}

static struct node *parse_tag(struct parser *parser)
{
    static const struct {
        const char *name;
        parse_function *parse;
    } tags[] = {
        {"if", parse_if},       {"for", parse_for},           {"set", parse_set},
        {"macro", parse_macro}, {"call", parse_call_block},   {"filter", parse_filter_block},
        {"with", parse_with},   {"print", parse_print},       {"generation", parse_generation},
        {"break", parse_break}, {"continue", parse_continue},
    };
    for (size_t i = 0; i < COUNT_OF(tags); i++)
        if (jinja_accept(parser, tags[i].name))
            return tags[i].parse(parser);
    jinja_unexpected(parser,
                     "a supported tag (if, for, set, macro, call, filter, with, print, raw, generation, "
                     "break or continue)");
}

static bool ends_body(const struct token *token)
{
    if (token->kind != TOKEN_BLOCK_BEGIN)
        return token->kind == TOKEN_END;
    struct text name = token[1].text;
    return text_starts_with(name, TEXT("end")) || text_is(name, "else") || text_is(name, "elif");
}

static struct node *parse_statements(struct parser *parser)
{
    struct chain statements = {0};
    jinja_enter(parser->context);
    while (!ends_body(parser->token)) {
        const struct token *token = parser->token++;
        struct node *node;
        if (token->kind == TOKEN_TEXT) {
            node = jinja_new_node(parser, NODE_OUTPUT, jinja_new_node(parser, NODE_CONSTANT, NULL));
            node->subject->constant = string_value(token->text);
        } else if (token->kind == TOKEN_OUTPUT_BEGIN) {
            node = jinja_new_node(parser, NODE_OUTPUT, jinja_parse_tuple(parser, jinja_parse_expression));
            expect_token(parser, TOKEN_OUTPUT_END, "}}");
        } else {
            node = parse_tag(parser);
            expect_token(parser, TOKEN_BLOCK_END, "%}");
        }
        node->line = token->line;
        chain_add(&statements, node);
    }
    jinja_leave(parser->context);
    return statements.first;
}

struct node *jinja_parse(struct context *context, const struct token *tokens)
{
    struct parser parser = {context, tokens};
    struct node *root = jinja_new_node(&parser, NODE_CAPTURE, NULL);
    root->body = parse_statements(&parser);
    if (parser.token->kind != TOKEN_END) {
        context->line = parser.token->line;
        jinja_fail(context, "{%% %.*s %%} has no tag to close", SHOW(parser.token[1].text));
    }
    return root;
}
