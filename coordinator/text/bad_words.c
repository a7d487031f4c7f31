#include "coordinator/text/bad_words.h"

#include <stdlib.h>

#include "base/numbers.h"

#define MAX_WORD_BYTES 1024

/* Takes ownership of the form. One that the model could not write needs no barring. */
static void keep(struct bad_words *words, struct token_list form, int32_t vocabulary_size)
{
    if (form.count == 0 || form.items[form.count - 1] >= vocabulary_size) {
        free(form.items);
        return;
    }
    ARRAY_PUSH(&words->forms, form);
    words->longest = MAX(words->longest, form.count);
}

bool bad_words_add(struct bad_words *words, const struct tokenizer *tokenizer, int32_t vocabulary_size,
                   const char *word, size_t length, struct error *error)
{
    for (; length > 0 && *word == ' '; length--)
        word++;
    if (++words->word_count > BAD_WORDS_MAX_COUNT || length == 0 || length > MAX_WORD_BYTES)
        return FAIL(error, "bad_words takes up to %d words, each of 1 to %d bytes", BAD_WORDS_MAX_COUNT,
                    MAX_WORD_BYTES);
    struct buffer spaced = {0};
    buffer_append_byte(&spaced, ' ');
    buffer_append(&spaced, word, length);
    bool ok = true;
    for (size_t skipped = 0; ok && skipped < 2; skipped++) {
        struct token_list form = {0};
        ok = tokenizer_encode(tokenizer, spaced.data + skipped, spaced.length - skipped, false, &form,
                              error) &&
             (form.count <= BAD_WORD_MAX_TOKENS ||
              FAIL(error, "bad_words has a word of %zu tokens; the limit is %d", form.count,
                   BAD_WORD_MAX_TOKENS));
        keep(words, form, vocabulary_size);
    }
    buffer_free(&spaced);
    return ok;
}

void bad_words_free(struct bad_words *words)
{
    for (size_t i = 0; i < words->forms.count; i++)
        free(words->forms.items[i].items);
    free(words->forms.items);
}

void bad_words_accept(struct bad_words_cursor *cursor, int32_t token)
{
    if (cursor->count == BAD_WORD_MAX_TOKENS)
        memmove(cursor->recent, cursor->recent + 1, --cursor->count * sizeof token);
    cursor->recent[cursor->count++] = token;
}

void bad_words_narrow(const struct bad_words_cursor *cursor, uint32_t *mask, int32_t mask_words)
{
    if (!cursor->words)
        return;
    int32_t barred[2 * BAD_WORDS_MAX_COUNT];
    size_t count = 0;
    for (size_t i = 0; i < cursor->words->forms.count; i++) {
        const struct token_list *form = &cursor->words->forms.items[i];
        size_t before = form->count - 1;
        int32_t last = form->items[before];
        if (before <= cursor->count && mask[last / 32] >> last % 32 & 1 &&
            memcmp(cursor->recent + cursor->count - before, form->items, before * sizeof last) == 0) {
            mask[last / 32] &= ~(1U << last % 32);
            barred[count++] = last;
        }
    }
    for (int32_t word = 0; word < mask_words; word++)
        if (mask[word])
            return;
    while (count-- > 0)
        mask[barred[count] / 32] |= 1U << barred[count] % 32;
}
