/* Token spellings and their ids, looked up in either direction. */
#pragma once

#include "base/memory.h"
#include "coordinator/text/tokenizer/characters.h"

struct token_entry {
    size_t offset; /* into `spellings` */
    size_t length;
    int32_t id;
    uint32_t hash;
};

/* All zeros is an empty table. Both indexes hold an entry's position plus one, and 0 for none. */
struct token_table {
    struct buffer spellings;
    ARRAY(struct token_entry) entries;
    ARRAY(uint32_t) by_id; /* its count is the largest id plus one */
    uint32_t *by_spelling;
    size_t slot_count;
    size_t longest; /* spelling, in bytes */
};

/* Of two tokens with the same spelling or the same id, a look-up finds the later. */
void token_table_add(struct token_table *table, struct slice spelling, int32_t id);
/* The id, or -1. */
int32_t token_table_find(const struct token_table *table, struct slice spelling);
/* False for any id that the table lacks. */
bool token_table_spelling(const struct token_table *table, int32_t id, struct slice *spelling);
void token_table_free(struct token_table *table);
