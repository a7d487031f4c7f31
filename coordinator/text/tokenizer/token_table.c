/* All spellings share one buffer, and an open-addressed index points into it. */
#include "coordinator/text/tokenizer/token_table.h"

#include <stdlib.h>

static uint32_t hash_spelling(struct slice spelling)
{
    uint64_t hash = 0;
    for (size_t i = 0; i < spelling.length; i++)
        hash = (hash + (unsigned char)spelling.data[i] + 1) * 0x9E3779B97F4A7C15U;
    return (uint32_t)(hash >> 32);
}

static struct slice spelling_of(const struct token_table *table, const struct token_entry *entry)
{
    return (struct slice){table->spellings.data + entry->offset, entry->length};
}

/* The slot that holds the spelling, or the free one where it would go. */
static uint32_t *probe(const struct token_table *table, struct slice spelling, uint32_t hash)
{
    for (size_t index = hash;; index++) {
        uint32_t *slot = &table->by_spelling[index & (table->slot_count - 1)];
        if (*slot == 0)
            return slot;
        const struct token_entry *entry = &table->entries.items[*slot - 1];
        if (entry->hash == hash && entry->length == spelling.length &&
            slice_starts_with(spelling, spelling_of(table, entry)))
            return slot;
    }
}

static void grow_index(struct token_table *table)
{
    free(table->by_spelling);
    table->slot_count = table->slot_count ? 4 * table->slot_count : 128;
    table->by_spelling = memory_new(table->slot_count, sizeof *table->by_spelling);
    for (size_t i = 0; i < table->entries.count; i++) {
        const struct token_entry *entry = &table->entries.items[i];
        *probe(table, spelling_of(table, entry), entry->hash) = (uint32_t)i + 1;
    }
}

void token_table_add(struct token_table *table, struct slice spelling, int32_t id)
{
    if (2 * table->entries.count >= table->slot_count)
        grow_index(table);
    uint32_t hash = hash_spelling(spelling);
    uint32_t *slot = probe(table, spelling, hash);
    ARRAY_PUSH(&table->entries, (struct token_entry){table->spellings.length, spelling.length, id, hash});
    slice_append(&table->spellings, spelling);
    *slot = (uint32_t)table->entries.count;

    while (table->by_id.count <= (size_t)id)
        ARRAY_PUSH(&table->by_id, 0);
    table->by_id.items[id] = *slot;
    if (spelling.length > table->longest)
        table->longest = spelling.length;
}

int32_t token_table_find(const struct token_table *table, struct slice spelling)
{
    if (table->slot_count == 0 || spelling.length > table->longest)
        return -1;
    uint32_t position = *probe(table, spelling, hash_spelling(spelling));
    return position ? table->entries.items[position - 1].id : -1;
}

bool token_table_spelling(const struct token_table *table, int32_t id, struct slice *spelling)
{
    if (id < 0 || (size_t)id >= table->by_id.count || table->by_id.items[id] == 0)
        return false;
    *spelling = spelling_of(table, &table->entries.items[table->by_id.items[id] - 1]);
    return true;
}

void token_table_free(struct token_table *table)
{
    buffer_free(&table->spellings);
    free(table->entries.items);
    free(table->by_id.items);
    free(table->by_spelling);
}
