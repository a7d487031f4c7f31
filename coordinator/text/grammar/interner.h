/* Numbers distinct keys from 0, in the order in which they first appear. */
#pragma once

#include <stdint.h>

#include "base/memory.h"

struct interned_key {
    size_t start;  /* in `words` */
    uint32_t size; /* in bytes */
    uint32_t hash;
};

/* All zeros is empty. */
struct interner {
    ARRAY(uint32_t) words;
    ARRAY(struct interned_key) keys;
    uint32_t *slots; /* a key's number plus one, or 0 */
    size_t slot_count;
};

/* Returns the key's number; a new key gets the next one. `key` must not point into the interner. */
uint32_t interner_add(struct interner *interner, const void *key, size_t size);
/* Returns -1 if the key is absent. */
int32_t interner_find(const struct interner *interner, const void *key, size_t size);
/* Aligned for 32-bit words, and valid until the next key is added. */
const void *interner_key(const struct interner *interner, uint32_t number, size_t *size);
size_t interner_bytes(const struct interner *interner);
/* Removes all keys, and keeps their memory unless it is large. */
void interner_clear(struct interner *interner);
void interner_free(struct interner *interner);

/* A list of numbers, often used as a key. */
struct id_list {
    uint32_t *items;
    size_t count;
    size_t capacity;
};

/* Sorts the list and drops repeats. */
void id_list_normalize(struct id_list *list);
void id_list_append(struct id_list *list, const uint32_t *items, size_t count);
uint32_t interner_add_list(struct interner *interner, const struct id_list *list);
/* Replaces the contents of `list`. */
void interner_copy_list(const struct interner *interner, uint32_t number, struct id_list *list);
