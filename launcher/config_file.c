#include "launcher/config_file.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <yaml.h>

#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/numbers.h"

/* Aliases let a small file spell a huge value. */
#define MAX_JSON_BYTES (1 << 20)

struct reader {
    yaml_document_t document;
    size_t line; /* from 0, of what is being read */
    struct error *error;
};

static const yaml_node_t *node_at(struct reader *reader, int index)
{
    const yaml_node_t *node = yaml_document_get_node(&reader->document, index);
    reader->line = node->start_mark.line;
    return node;
}

static const char *text_of(const yaml_node_t *scalar)
{
    return (const char *)scalar->data.scalar.value;
}

static bool is_plain(const yaml_node_t *node)
{
    return node->type == YAML_SCALAR_NODE && node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE;
}

/* "true", "false" or "null" where YAML 1.1 takes the node for that, and otherwise NULL. */
static const char *constant_of(const yaml_node_t *node)
{
    static const char *const words[][2] = {{"true", "true"},   {"yes", "true"}, {"on", "true"},
                                           {"false", "false"}, {"no", "false"}, {"off", "false"},
                                           {"null", "null"},   {"~", "null"},   {"", "null"}};
    for (size_t i = 0; is_plain(node) && i < COUNT_OF(words); i++)
        if (strcasecmp(text_of(node), words[i][0]) == 0)
            return words[i][1];
    return NULL;
}

static bool is_null(const yaml_node_t *node)
{
    const char *constant = constant_of(node);
    return constant && strcmp(constant, "null") == 0;
}

static bool is_empty_list(const yaml_node_t *node)
{
    return node->type == YAML_SEQUENCE_NODE &&
           node->data.sequence.items.top == node->data.sequence.items.start;
}

static void write_scalar(const yaml_node_t *node, struct buffer *out)
{
    const char *text = text_of(node);
    char *end;
    double number = strtod(text, &end);
    struct error ignored;
    cJSON *spelt = json_parse(text, strlen(text), &ignored);
    if (constant_of(node))
        buffer_append_string(out, constant_of(node));
    else if (!is_plain(node) || *end || !isfinite(number))
        json_write_bytes(out, text, node->data.scalar.length);
    else if (spelt)
        buffer_append_string(out, text);
    else /* such as .5 and +1 */
        buffer_printf(out, "%.17g", number);
    cJSON_Delete(spelt);
}

static bool check_key(struct reader *reader, const yaml_node_t *key)
{
    return (key->type == YAML_SCALAR_NODE || FAIL(reader->error, "a key must be a name")) &&
           (strcmp(text_of(key), "<<") != 0 || FAIL(reader->error, "merge keys (<<) are not supported"));
}

static bool write_json(struct reader *reader, const yaml_node_t *node, int32_t depth, struct buffer *out)
{
    if (depth > JSON_MAX_DEPTH || out->length > MAX_JSON_BYTES)
        return FAIL(reader->error, "a value nests too deeply or is too large; does it contain itself?");
    if (node->type == YAML_SCALAR_NODE) {
        write_scalar(node, out);
        return true;
    }
    bool ok = true;
    if (node->type == YAML_SEQUENCE_NODE) {
        const yaml_node_item_t *first = node->data.sequence.items.start;
        buffer_append_byte(out, '[');
        for (const yaml_node_item_t *item = first; ok && item < node->data.sequence.items.top; item++) {
            buffer_append_string(out, item == first ? "" : ",");
            ok = write_json(reader, node_at(reader, *item), depth + 1, out);
        }
        buffer_append_byte(out, ']');
        return ok;
    }
    const yaml_node_pair_t *first = node->data.mapping.pairs.start;
    buffer_append_byte(out, '{');
    for (const yaml_node_pair_t *pair = first; ok && pair < node->data.mapping.pairs.top; pair++) {
        const yaml_node_t *key = node_at(reader, pair->key);
        if (!check_key(reader, key))
            return false;
        buffer_append_string(out, pair == first ? "" : ",");
        json_write_bytes(out, text_of(key), key->data.scalar.length);
        buffer_append_byte(out, ':');
        ok = write_json(reader, node_at(reader, pair->value), depth + 1, out);
    }
    buffer_append_byte(out, '}');
    return ok;
}

/* The node as one argument of a command line, or NULL. */
static const char *argument_of(struct reader *reader, const yaml_node_t *node)
{
    struct buffer text = {0};
    bool ok;
    if (node->type == YAML_SCALAR_NODE) {
        buffer_append_string(&text, text_of(node));
        ok = text.length == node->data.scalar.length || FAIL(reader->error, "a value holds a NUL character");
    } else {
        ok = write_json(reader, node, 0, &text);
    }
    const char *argument = option_keep(buffer_release(&text));
    return ok ? argument : NULL;
}

static bool set_list(struct reader *reader, const struct option *option, const yaml_node_t *list,
                     void *target)
{
    const yaml_node_item_t *items = list->data.sequence.items.start;
    int32_t count = (int32_t)(list->data.sequence.items.top - items);
    const char **values = option_keep(memory_new((size_t)count + 1, sizeof *values));
    for (int32_t i = 0; i < count; i++) {
        const yaml_node_t *item = node_at(reader, items[i]);
        values[i] = option->keeps_empty && is_null(item) ? "" : argument_of(reader, item);
        if (!values[i])
            return false;
    }
    return count == 0 || option_set(option, (struct name_list){values, count}, target, reader->error);
}

static const struct option *find_flag(struct reader *reader, struct option_table table,
                                      const yaml_node_t *key, bool *negated)
{
    if (!check_key(reader, key))
        return NULL;
    struct buffer flag = {0};
    buffer_printf(&flag, "%s%s", *text_of(key) == '-' ? "" : "--", text_of(key));
    const struct option *option = option_find(table, flag.data, flag.length, negated, reader->error);
    buffer_free(&flag);
    return option;
}

static bool set_flag(struct reader *reader, struct option_table table, yaml_node_pair_t pair, void *target)
{
    const yaml_node_t *value = node_at(reader, pair.value);
    bool negated;
    const struct option *option = find_flag(reader, table, node_at(reader, pair.key), &negated);
    if (!option)
        return false;
    if (strcmp(option->name, "config") == 0)
        return FAIL(reader->error, "one config file cannot name another");
    if (option->keeps_empty && (is_null(value) || is_empty_list(value)))
        return option_set(option, (struct name_list){(const char *[]){""}, 1}, target, reader->error);
    if (is_null(value))
        return true;
    const char *constant = constant_of(value);
    if (option->type == OPTION_TEXTS && value->type == YAML_SEQUENCE_NODE)
        return set_list(reader, option, value, target);
    if (value->type != YAML_SCALAR_NODE && option->type != OPTION_TEXTS && !option_takes_json(option))
        return FAIL(reader->error,
                    "--%s takes one value, and this is a %s; text that begins with { or [ needs quotes",
                    option->name, value->type == YAML_SEQUENCE_NODE ? "list" : "mapping");
    if (negated && !constant)
        return FAIL(reader->error, "--no-%s must be true or false", option->name);
    const char *text = option->type != OPTION_SWITCH || !constant   ? argument_of(reader, value)
                       : (strcmp(constant, "true") == 0) != negated ? "true"
                                                                    : "false";
    return text && option_set(option, (struct name_list){&text, 1}, target, reader->error);
}

static bool set_flags(struct reader *reader, struct option_table table, void *target)
{
    const yaml_node_t *root = yaml_document_get_root_node(&reader->document);
    if (!root || (is_plain(root) && !*text_of(root)))
        return true;
    reader->line = root->start_mark.line;
    if (root->type != YAML_MAPPING_NODE)
        return FAIL(reader->error,
                    "each line must be a flag, a colon, a space and a value, as in \"port: 8000\"");
    bool ok = true;
    for (yaml_node_pair_t *pair = root->data.mapping.pairs.start; ok && pair < root->data.mapping.pairs.top;
         pair++)
        ok = set_flag(reader, table, *pair, target);
    return ok;
}

/* Tabs and no-break spaces look like spaces, and libyaml's errors name neither. */
static void point_out_false_spaces(const char *text, struct error *error)
{
    size_t line = 1;
    for (const char *at = text; *at; line += *at++ == '\n') {
        bool indents = *at == '\t' && (at == text || at[-1] == '\n');
        if (indents || strncmp(at, "\xC2\xA0", 2) == 0) {
            error_format(error, "%s; line %zu has %s, where YAML needs plain spaces", error->message, line,
                         indents ? "a tab" : "a no-break space");
            return;
        }
    }
}

static bool load_document(struct reader *reader, yaml_parser_t *parser, const struct buffer *text)
{
    if (yaml_parser_load(parser, &reader->document))
        return true;
    /* A fault in the encoding has an offset instead of a line. */
    reader->line = parser->problem_mark.line;
    for (size_t i = 0; parser->error == YAML_READER_ERROR && i < MIN(parser->problem_offset, text->length);
         i++)
        reader->line += text->data[i] == '\n';
    const char *problem = parser->problem ? parser->problem : "out of memory";
    error_format(reader->error, "this is not valid YAML: %s", problem);
    if (parser->context)
        error_format(reader->error, "%s, %s that begins in line %zu", reader->error->message, parser->context,
                     parser->context_mark.line + 1);
    point_out_false_spaces(buffer_text(text), reader->error);
    return false;
}

static bool check_end(struct reader *reader, yaml_parser_t *parser, const struct buffer *text)
{
    if (!load_document(reader, parser, text))
        return false;
    bool ended = !yaml_document_get_root_node(&reader->document);
    reader->line = reader->document.start_mark.line;
    yaml_document_delete(&reader->document);
    return ended || FAIL(reader->error, "a second document begins here; a config file has one");
}

bool config_file_apply(struct option_table table, const char *path, void *target, struct error *error)
{
    struct buffer text = {0};
    if (!file_read_text(path, &text, error)) {
        buffer_free(&text);
        error_prefix(error, "--config");
        return false;
    }
    struct reader reader = {.error = error};
    yaml_parser_t parser;
    CHECK(yaml_parser_initialize(&parser));
    yaml_parser_set_input_string(&parser, (const unsigned char *)buffer_text(&text), text.length);
    bool ok = load_document(&reader, &parser, &text);
    if (ok) {
        ok = set_flags(&reader, table, target);
        yaml_document_delete(&reader.document);
    }
    ok = ok && check_end(&reader, &parser, &text);
    if (!ok)
        error_prefix(error, "%s:%zu", path, reader.line + 1);
    yaml_parser_delete(&parser);
    buffer_free(&text);
    return ok;
}
