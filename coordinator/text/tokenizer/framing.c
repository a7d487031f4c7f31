/* Cuts one or two encoded texts to a limit and puts the special tokens around them, as the library's
 * `longest_first` truncation and its post-processor do. */
#include "base/numbers.h"
#include "coordinator/text/tokenizer/internal.h"

/* The shorter text stays whole if it takes at most half of the room; otherwise each gets half. */
static void share_room(size_t room, size_t kept[2])
{
    if (kept[0] + kept[1] <= room)
        return;
    size_t shorter = kept[0] > kept[1];
    kept[shorter] = MIN(kept[shorter], room / 2);
    kept[!shorter] = room - kept[shorter];
}

static void append_kept(struct framed *out, const struct token_list *text, size_t kept, bool cuts_left)
{
    out->dropped += text->count - kept;
    for (size_t i = 0; i < kept; i++)
        ARRAY_PUSH(&out->tokens, text->items[cuts_left ? text->count - kept + i : i]);
}

bool tokenizer_frame(const struct tokenizer *tokenizer, const struct token_list *first,
                     const struct token_list *second, struct framing framing, struct framed *out,
                     struct error *error)
{
    const struct post_processor *processor = &tokenizer->post_processor;
    const struct pair_layout *pair = &processor->pair;
    if (second && pair->unsupported)
        return FAIL(error,
                    "the tokenizer's template for pairs is not supported; it must have A before B, and "
                    "token types that rise from 0 to 1 between them, or stay 0");
    struct token_list gaps[3] = {0};
    if (framing.add_special_tokens) {
        gaps[0] = second ? pair->gaps[0] : processor->before;
        gaps[1] = second ? pair->gaps[1] : gaps[1];
        gaps[2] = second ? pair->gaps[2] : processor->after;
    }
    size_t added = gaps[0].count + gaps[1].count + gaps[2].count;
    if (added > framing.limit)
        return FAIL(error, "the special tokens alone are %zu, and the limit is %zu; raise it", added,
                    framing.limit);
    size_t kept[2] = {first->count, second ? second->count : 0};
    share_room(framing.limit - added, kept);

    *out = (struct framed){0};
    token_list_append(&out->tokens, &gaps[0]);
    append_kept(out, first, kept[0], framing.cuts_left);
    size_t second_type_from = out->tokens.count + MIN(pair->first_type_between, gaps[1].count);
    token_list_append(&out->tokens, &gaps[1]);
    if (second)
        append_kept(out, second, kept[1], framing.cuts_left);
    token_list_append(&out->tokens, &gaps[2]);
    out->second_type_from = second && !pair->untyped ? second_type_from : out->tokens.count;
    return true;
}
