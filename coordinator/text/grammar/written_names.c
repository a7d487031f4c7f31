#include "coordinator/text/grammar/written_names.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

/* The symbols that are not bytes. */
enum {
    SYMBOL_END_OF_NAME = 256,
    SYMBOL_OBJECT,
    SYMBOL_ARRAY,
    SYMBOL_SET,
};

#define UNICODE_ESCAPE_LENGTH 6

struct written_names written_names_copy(const struct written_names *names)
{
    struct written_names copy = *names;
    copy.nodes.capacity = copy.nodes.count;
    copy.nodes.items = copy.nodes.count
                           ? memory_duplicate(names->nodes.items, copy.nodes.count, sizeof *copy.nodes.items)
                           : NULL;
    return copy;
}

void written_names_free(struct written_names *names)
{
    free(names->nodes.items);
}

static uint32_t add_node(struct written_names *names, uint32_t parent, uint32_t symbol)
{
    if (names->nodes.count == 0)
        ARRAY_PUSH(&names->nodes, (struct name_node){.symbol = SYMBOL_ARRAY});
    ARRAY_PUSH(&names->nodes, (struct name_node){.parent = parent, .symbol = symbol});
    names->cursor.node_count = names->nodes.count;
    return (uint32_t)names->nodes.count - 1;
}

/* Appends a symbol to the name. Returns whether no earlier name starts like that. */
static bool extend_name(struct written_names *names, uint32_t symbol)
{
    uint32_t parent = names->cursor.node;
    for (uint32_t child = names->nodes.items[parent].first_child; child;
         child = names->nodes.items[child].sibling)
        if (names->nodes.items[child].symbol == symbol) {
            names->cursor.node = child;
            return false;
        }
    uint32_t child = names->cursor.node = add_node(names, parent, symbol);
    names->nodes.items[child].sibling = names->nodes.items[parent].first_child;
    names->nodes.items[parent].first_child = child;
    return true;
}

/* Returns the character that the byte completes, or -1. */
static int32_t read_escape(struct name_cursor *cursor, uint8_t byte)
{
    static const char letters[] = "bfnrt";
    if (++cursor->escape == 2 && byte != 'u') {
        const char *letter = strchr(letters, byte);
        cursor->escape = 0;
        return letter ? "\b\f\n\r\t"[letter - letters] : byte;
    }
    if (cursor->escape > 2)
        cursor->code = cursor->code << 4 | ((byte <= '9' ? byte : byte + 9U) & 0xF);
    if (cursor->escape < UNICODE_ESCAPE_LENGTH)
        return -1;
    cursor->escape = 0;
    uint32_t code = cursor->code;
    if (code >= 0xD800 && code < 0xDC00)
        return -1;
    cursor->code = 0;
    return (int32_t)(code > 0xFFFF ? 0x10000 + ((code >> 16 & 0x3FF) << 10) + (code & 0x3FF) : code);
}

static bool read_in_string(struct written_names *names, uint8_t byte)
{
    struct name_cursor *cursor = &names->cursor;
    bool in_name = cursor->place == PLACE_IN_NAME;
    if (cursor->escape > 0 || byte == '\\') {
        int32_t code = read_escape(cursor, byte);
        uint8_t bytes[4];
        utf8proc_ssize_t count = in_name && code >= 0 ? utf8proc_encode_char(code, bytes) : 0;
        for (utf8proc_ssize_t i = 0; i < count; i++)
            extend_name(names, bytes[i]);
    } else if (byte == '"') {
        cursor->place = PLACE_BETWEEN;
        cursor->version = in_name ? ++names->versions : cursor->version;
        return !in_name || extend_name(names, SYMBOL_END_OF_NAME);
    } else if (in_name) {
        extend_name(names, byte);
    }
    return true;
}

static void begin_member(struct written_names *names)
{
    struct name_cursor *cursor = &names->cursor;
    uint32_t container = names->nodes.items[cursor->container].symbol;
    cursor->place = container == SYMBOL_OBJECT ? PLACE_BEFORE_NAME
                    : container == SYMBOL_SET  ? PLACE_BEFORE_ITEM
                                               : PLACE_BETWEEN;
    cursor->node = cursor->container;
}

static void read_between(struct written_names *names, uint8_t byte, bool opens_set)
{
    struct name_cursor *cursor = &names->cursor;
    if (byte == '{' || byte == '[') {
        uint32_t symbol = byte == '{' ? SYMBOL_OBJECT : opens_set ? SYMBOL_SET : SYMBOL_ARRAY;
        cursor->container = add_node(names, cursor->container, symbol);
        begin_member(names);
    } else if (cursor->place == PLACE_OUTSIDE) {
        return;
    } else if (byte == '}' || byte == ']') {
        cursor->container = names->nodes.items[cursor->container].parent;
        cursor->place = cursor->container ? PLACE_BETWEEN : PLACE_OUTSIDE;
    } else if (byte == ',') {
        begin_member(names);
    } else if (cursor->place == PLACE_BEFORE_ITEM && byte > ' ') {
        extend_name(names, byte); /* a string's quote too, so that "1" differs from 1 */
        cursor->place = byte == '"' ? PLACE_IN_NAME : PLACE_IN_WORD;
    } else if (byte == '"') {
        cursor->place = cursor->place == PLACE_BEFORE_NAME ? PLACE_IN_NAME : PLACE_IN_STRING;
    }
}

bool written_names_try(struct written_names *names, uint8_t byte, bool opens_set)
{
    struct name_cursor *cursor = &names->cursor;
    if (cursor->place == PLACE_IN_NAME || cursor->place == PLACE_IN_STRING)
        return read_in_string(names, byte);
    bool is_new = true;
    if (cursor->place == PLACE_IN_WORD) {
        if (byte > ' ' && byte != ',' && byte != ']') {
            extend_name(names, byte);
            return true;
        }
        cursor->place = PLACE_BETWEEN;
        cursor->version = ++names->versions;
        is_new = extend_name(names, SYMBOL_END_OF_NAME);
    }
    read_between(names, byte, opens_set);
    return is_new;
}

/* The newest node of a trie is the first child of its parent, so nodes can be taken out newest first. */
void written_names_rewind(struct written_names *names, struct name_cursor earlier)
{
    while (names->nodes.count > earlier.node_count) {
        const struct name_node *node = &names->nodes.items[--names->nodes.count];
        if (node->symbol <= SYMBOL_END_OF_NAME)
            names->nodes.items[node->parent].first_child = node->sibling;
    }
    names->cursor = earlier;
}

/* What lies after an object's or array's own node is inside it. */
void written_names_take(struct written_names *names, uint8_t byte, bool opens_set)
{
    uint32_t container = names->cursor.container;
    written_names_try(names, byte, opens_set);
    if (names->cursor.container < container)
        names->nodes.count = names->cursor.node_count = container;
}

void written_names_leave(struct written_names *names)
{
    names->cursor = (struct name_cursor){.node_count = names->nodes.count};
}
