/* Ids are given as the library gives them, whatever the file says: a token that the vocabulary has keeps that
 * id, and the others count up from the size of the vocabulary. */
#include "coordinator/text/tokenizer/added_tokens.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "coordinator/text/tokenizer/component.h"

static bool read_flags(struct added_token *token, const cJSON *json, struct error *error)
{
    if (!json_read_bool(json, "special", &token->special, error))
        return false;
    token->normalized = !token->special;
    return json_read_bool(json, "normalized", &token->normalized, error) &&
           json_read_bool(json, "single_word", &token->single_word, error) &&
           json_read_bool(json, "lstrip", &token->strip_left, error) &&
           json_read_bool(json, "rstrip", &token->strip_right, error);
}

static void add_token(struct added_tokens *added, struct added_token token, struct slice content,
                      const struct token_table *vocabulary, int32_t *next_id)
{
    token.id = token_table_find(&added->contents, content);
    if (token.id < 0)
        token.id = token_table_find(vocabulary, content);
    if (token.id < 0)
        token.id = (*next_id)++;
    token_table_add(&added->contents, content, token.id);

    struct pair_slot *position = pair_map_insert(&added->positions, token.id, 0);
    if (position->first >= 0) {
        token.special |= added->tokens.items[position->first].special;
        added->tokens.items[position->first] = token;
    } else {
        position->first = (int32_t)added->tokens.count;
        ARRAY_PUSH(&added->tokens, token);
    }
}

static bool read_tokens(struct added_tokens *added, const cJSON *list, const struct token_table *vocabulary,
                        int32_t next_id, struct error *error)
{
    struct buffer content = {0};
    const cJSON *json = list->child;
    for (size_t index = 0; json; json = json->next, index++) {
        struct added_token token = {0};
        buffer_truncate(&content, 0);
        if (!component_read_text(json, "content", NULL, &content, error) ||
            !read_flags(&token, json, error)) {
            error_prefix(error, "added_tokens[%zu]", index);
            break;
        }
        if (content.length > 0)
            add_token(added, token, slice_of(&content), vocabulary, &next_id);
    }
    buffer_free(&content);
    return !json;
}

static bool build_tries(struct added_tokens *added, const struct normalizer *normalizer, struct error *error)
{
    struct normalizer_scratch scratch = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < added->tokens.count; i++) {
        const struct added_token *token = &added->tokens.items[i];
        struct passage spelling = {0};
        CHECK(token_table_spelling(&added->contents, token->id, &spelling.text));
        ok = !token->normalized || normalizer_apply(normalizer, &spelling, &scratch, error);
        token_table_add(&added->spellings, spelling.text, token->id);
        pair_map_add_string(&added->tries[token->normalized], spelling.text, (int32_t)i);
    }
    normalizer_scratch_free(&scratch);
    return ok;
}

bool added_tokens_read(struct added_tokens *added, const cJSON *root, const struct token_table *vocabulary,
                       int32_t next_id, const struct normalizer *normalizer, struct error *error)
{
    const cJSON *list = json_get(root, "added_tokens");
    if (!list)
        return true;
    if (!cJSON_IsArray(list))
        return FAIL(error, "added_tokens must be a list");
    return read_tokens(added, list, vocabulary, next_id, error) && build_tries(added, normalizer, error);
}

void added_tokens_free(struct added_tokens *added)
{
    free(added->tokens.items);
    token_table_free(&added->contents);
    token_table_free(&added->spellings);
    free(added->positions.slots);
    free(added->tries[0].slots);
    free(added->tries[1].slots);
}

const struct added_token *added_tokens_find(const struct added_tokens *added, int32_t id)
{
    const struct pair_slot *position = id >= 0 ? pair_map_find(&added->positions, id, 0) : NULL;
    return position ? &added->tokens.items[position->first] : NULL;
}

static bool stands_alone(struct slice text, size_t start, size_t end)
{
    return (start == 0 || !character_is_word(slice_previous(text, &start))) &&
           (end == text.length || !character_is_word(slice_next(text, &end)));
}

int32_t added_search_next(struct added_search *search)
{
    const struct pair_map *trie = &search->added->tries[search->normalized];
    struct slice text = search->text;
    while (trie->count > 0 && search->at < text.length) {
        size_t start = search->at;
        size_t length = 0;
        int32_t node = 0;
        int32_t position = -1;
        while (pair_map_next_prefix(trie, slice_part(text, start, text.length), &node, &length, &position))
            continue;
        search->at += MAX(length, 1);
        if (position < 0)
            continue;
        const struct added_token *token = &search->added->tokens.items[position];
        if (token->single_word && !stands_alone(text, start, search->at))
            continue;

        /* As in the library, a token that is itself white space is found even inside what the last one
         * took. */
        search->start = token->strip_left ? slice_skip_spaces_back(text, start, search->end) : start;
        if (token->strip_right && search->spaces_end < search->at)
            search->spaces_end = slice_skip_spaces(text, search->at);
        search->end = token->strip_right ? search->spaces_end : search->at;
        return token->id;
    }
    return -1;
}
