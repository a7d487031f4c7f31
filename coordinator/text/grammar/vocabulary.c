#include "coordinator/text/grammar/vocabulary.h"

#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"
#include "base/utf8.h"

#define NO_NODE UINT32_MAX

struct entry {
    const char *bytes;
    uint32_t length;
    uint32_t token;
};

struct entries {
    struct entry *items;
    size_t count;
    size_t capacity;
};

bool vocabulary_is_end_token(const struct vocabulary *vocabulary, int32_t token)
{
    for (size_t i = 0; i < vocabulary->end_tokens.count; i++)
        if (vocabulary->end_tokens.items[i] == (uint32_t)token)
            return true;
    return false;
}

/* Leaves `out` empty for a token that no grammar allows. */
static void spell(const struct vocabulary *vocabulary, const struct tokenizer *tokenizer, int32_t token,
                  struct buffer *out)
{
    bool special = tokenizer_is_special(tokenizer, token);
    buffer_truncate(out, 0);
    buffer_append_string(out, special ? SPECIAL_MARK : "");
    tokenizer_token_bytes(tokenizer, token, out);
    bool has_mark = memchr(buffer_text(out) + special, *SPECIAL_MARK, out->length - special);
    buffer_append_string(out, special ? SPECIAL_MARK : "");
    if (has_mark || out->length > MAX_TOKEN_BYTES || vocabulary_is_end_token(vocabulary, token))
        buffer_truncate(out, 0);
}

static void spell_all(struct vocabulary *vocabulary, const struct tokenizer *tokenizer)
{
    struct buffer text = {0};
    vocabulary->offsets = memory_new((size_t)vocabulary->size + 1, sizeof *vocabulary->offsets);
    for (int32_t token = 0; token < vocabulary->size; token++) {
        spell(vocabulary, tokenizer, token, &text);
        if (text.length == 1)
            vocabulary->usable[(uint8_t)text.data[0]] = true;
        buffer_append(&vocabulary->bytes, text.data, text.length);
        vocabulary->offsets[token + 1] = (uint32_t)vocabulary->bytes.length;
    }
    vocabulary->usable[(uint8_t)*SPECIAL_MARK] = true;
    buffer_free(&text);

    uint32_t kept = 0;
    for (uint32_t token = 0, start = 0; token < (uint32_t)vocabulary->size; token++) {
        uint32_t end = vocabulary->offsets[token + 1];
        uint32_t at = start;
        while (at < end && vocabulary->usable[(uint8_t)vocabulary->bytes.data[at]])
            at++;
        if (at == end && end > start) {
            memmove(vocabulary->bytes.data + kept, vocabulary->bytes.data + start, end - start);
            kept += end - start;
        }
        vocabulary->offsets[token + 1] = kept;
        start = end;
    }
}

/* Returns 0 if the token is not plain. An incomplete character at the token's end counts as one. */
static size_t count_plain_characters(struct entry entry)
{
    size_t characters = 0;
    for (size_t at = 0; at < entry.length; characters++) {
        int32_t code;
        at += utf8_next(entry.bytes + at, entry.length - at, &code);
        if (code == UTF8_INVALID || (code >= 0 && code < 0x80 && !is_plain_ascii(code)))
            return 0;
    }
    return characters <= MAX_PLAIN_CHARACTERS ? characters : 0;
}

static int compare_entries(const void *left, const void *right)
{
    const struct entry *first = left;
    const struct entry *second = right;
    int order = memcmp(first->bytes, second->bytes, MIN(first->length, second->length));
    return order ? order : (int)first->length - (int)second->length;
}

/* Frees the entries. */
static void build_trie(struct trie *trie, struct entries *entries)
{
    if (entries->count > 1)
        qsort(entries->items, entries->count, sizeof *entries->items, compare_entries);
    uint32_t path[MAX_TOKEN_BYTES];
    uint32_t depth = 0;
    for (size_t i = 0; i <= entries->count; i++) {
        struct entry entry = i < entries->count ? entries->items[i] : (struct entry){0};
        uint32_t shared = 0;
        while (shared < depth && shared < entry.length &&
               trie->nodes.items[path[shared]].byte == (uint8_t)entry.bytes[shared])
            shared++;
        while (depth > shared)
            trie->nodes.items[path[--depth]].after = (uint32_t)trie->nodes.count;
        for (; depth < entry.length; depth++) {
            path[depth] = (uint32_t)trie->nodes.count;
            ARRAY_PUSH(&trie->nodes,
                       (struct trie_node){0, (uint32_t)i, (uint16_t)depth, (uint8_t)entry.bytes[depth]});
        }
        if (i < entries->count)
            ARRAY_PUSH(&trie->tokens, entry.token);
    }
    ARRAY_PUSH(&trie->nodes, (struct trie_node){.first_token = (uint32_t)entries->count});
    free(entries->items);
}

static void note_commas(struct vocabulary *vocabulary, struct entry entry)
{
    const char *comma = memchr(entry.bytes, ',', entry.length);
    if (!comma)
        return;
    int quotes = 0;
    for (const char *byte = comma; byte < entry.bytes + entry.length; byte++)
        quotes += *byte == '"';
    ARRAY_PUSH(&vocabulary->with_comma, entry.token);
    if (quotes >= 2)
        ARRAY_PUSH(&vocabulary->with_later_name, entry.token);
}

/* Searches the sibling nodes from `first` up to `end`. */
static uint32_t find_child(const struct trie *trie, uint32_t first, uint32_t end, uint8_t byte)
{
    while (first < end && trie->nodes.items[first].byte != byte)
        first = trie->nodes.items[first].after;
    return first < end ? first : NO_NODE;
}

void vocabulary_index(struct vocabulary *vocabulary, const struct tokenizer *tokenizer)
{
    spell_all(vocabulary, tokenizer);
    size_t words = vocabulary->mask_words = DIVIDE_UP((size_t)vocabulary->size, 32);
    uint32_t *masks = vocabulary->plain_masks = memory_new((MAX_PLAIN_CHARACTERS + 1) * words, sizeof *masks);
    struct entries plain = {0};
    struct entries others = {0};
    for (uint32_t token = 0; token < (uint32_t)vocabulary->size; token++) {
        uint32_t offset = vocabulary->offsets[token];
        struct entry entry = {buffer_text(&vocabulary->bytes) + offset,
                              vocabulary->offsets[token + 1] - offset, token};
        size_t characters = count_plain_characters(entry);
        if (characters > 0)
            mask_allow(masks + characters * words, token);
        if (entry.length > 0)
            ARRAY_PUSH(characters > 0 ? &plain : &others, entry);
        note_commas(vocabulary, entry);
    }
    for (size_t word = 0; word < MAX_PLAIN_CHARACTERS * words; word++)
        masks[word + words] |= masks[word];
    build_trie(&vocabulary->plain, &plain);
    build_trie(&vocabulary->others, &others);
    vocabulary->specials = find_child(&vocabulary->others, 0, (uint32_t)vocabulary->others.nodes.count - 1,
                                      (uint8_t)*SPECIAL_MARK);
}

size_t vocabulary_special_at(const struct vocabulary *vocabulary, const char *text, size_t length)
{
    const struct trie *trie = &vocabulary->others;
    size_t longest = 0;
    uint32_t node = vocabulary->specials;
    for (size_t read = 0; node != NO_NODE; read++) {
        uint32_t mark = find_child(trie, node + 1, trie->nodes.items[node].after, (uint8_t)*SPECIAL_MARK);
        longest = mark != NO_NODE ? read : longest;
        node = read < length ? find_child(trie, node + 1, trie->nodes.items[node].after, (uint8_t)text[read])
                             : NO_NODE;
    }
    return longest;
}

void vocabulary_free(struct vocabulary *vocabulary)
{
    free(vocabulary->end_tokens.items);
    buffer_free(&vocabulary->bytes);
    free(vocabulary->offsets);
    free(vocabulary->plain.nodes.items);
    free(vocabulary->plain.tokens.items);
    free(vocabulary->others.nodes.items);
    free(vocabulary->others.tokens.items);
    free(vocabulary->with_comma.items);
    free(vocabulary->with_later_name.items);
    free(vocabulary->plain_masks);
}
