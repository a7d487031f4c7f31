/* A hash map from two non-negative integers to two more, and the trie of byte strings built on it. */
#pragma once

#include "coordinator/text/tokenizer/characters.h"

struct pair_slot {
    uint64_t key; /* 0 marks a free slot */
    int32_t first;
    int32_t second;
};

/* All zeros is an empty map. Free `slots` when done. */
struct pair_map {
    struct pair_slot *slots;
    size_t capacity; /* a power of two, and at least twice `count` */
    size_t count;
};

/* The slot that holds the key, or the free one where it would go. */
static inline struct pair_slot *pair_map_probe(const struct pair_map *map, uint64_t key)
{
    size_t index = (size_t)(key * 0x9E3779B97F4A7C15U >> 32 ^ key >> 32) & (map->capacity - 1);
    while (map->slots[index].key != key && map->slots[index].key != 0)
        index = (index + 1) & (map->capacity - 1);
    return &map->slots[index];
}

static inline uint64_t pair_map_key(int32_t left, int32_t right)
{
    return ((uint64_t)left + 1) << 32 | (uint32_t)right;
}

static inline const struct pair_slot *pair_map_find(const struct pair_map *map, int32_t left, int32_t right)
{
    if (map->count == 0)
        return NULL;
    const struct pair_slot *slot = pair_map_probe(map, pair_map_key(left, right));
    return slot->key ? slot : NULL;
}

void pair_map_reserve(struct pair_map *map, size_t count);
/* The key's slot, valid until the next insertion. A new one holds -1 and -1. */
struct pair_slot *pair_map_insert(struct pair_map *map, int32_t left, int32_t right);

/* As a trie, the map takes (node, byte) to (next node, value of the string that ends there or -1). The root
 * is node 0. An empty string is left out, and the later of two equal strings counts. */
void pair_map_add_string(struct pair_map *trie, struct slice text, int32_t value);

/* Finds the next longer string of the trie that `text` starts with. `*node` and `*length` start at 0. */
static inline bool pair_map_next_prefix(const struct pair_map *trie, struct slice text, int32_t *node,
                                        size_t *length, int32_t *value)
{
    for (size_t at = *length; at < text.length;) {
        const struct pair_slot *edge = pair_map_find(trie, *node, (unsigned char)text.data[at++]);
        if (!edge)
            break;
        *node = edge->first;
        if (edge->second >= 0) {
            *length = at;
            *value = edge->second;
            return true;
        }
    }
    return false;
}
