#include "coordinator/schedule/sequence.h"

#include <string.h>

int32_t sequence_next_vector(const struct sequence *sequence)
{
    return sequence->request.pooling->count - 1 -
           (sequence->progress.scores_left - sequence->progress.scores_in_flight);
}

int32_t sequence_first_draw(const struct sequence *sequence)
{
    if (sequence->request.pooling)
        return sequence_pooling_start(sequence->request.pooling, sequence_next_vector(sequence));
    return sequence_length(sequence) - 1 -
           (sequence->progress.scores_left - sequence->progress.scores_in_flight);
}

int32_t sequence_sharable_blocks(const struct sequence *sequence)
{
    return sequence_first_draw(sequence) / KV_PAGE_TOKENS;
}

void sequence_copy_tokens(const struct sequence *sequence, struct range positions, int32_t *out)
{
    int32_t of_prompt = MIN(MAX(sequence->request.prompt_length - positions.first, 0), positions.count);
    if (of_prompt > 0)
        memcpy(out, sequence->request.prompt + positions.first, of_prompt * sizeof *out);
    if (of_prompt < positions.count)
        memcpy(out + of_prompt,
               sequence->progress.output.items +
                   (positions.first + of_prompt - sequence->request.prompt_length),
               (positions.count - of_prompt) * sizeof *out);
}

int32_t sequence_common_tokens(const struct sequence *one, const struct sequence *other, int32_t most)
{
    int32_t shared = one->request.prompt == other->request.prompt
                         ? MIN(one->request.prompt_length, other->request.prompt_length)
                         : 0;
    int32_t common = MIN(shared, most);
    while (common < most && sequence_token(one, common) == sequence_token(other, common))
        common++;
    return common;
}

void sequence_list_insert(struct sequence_list *list, struct sequence *sequence, struct sequence *near)
{
    struct sequence *last = TAILQ_LAST(list, sequence_list);
    if (!last || sequence_precedes(sequence, TAILQ_FIRST(list))) {
        TAILQ_INSERT_HEAD(list, sequence, placement.queue);
        return;
    }
    struct sequence *before = near && sequence_precedes(sequence, last) ? near : last;
    while (sequence_precedes(sequence, before))
        before = TAILQ_PREV(before, sequence_list, placement.queue);
    while (before != last && !sequence_precedes(sequence, TAILQ_NEXT(before, placement.queue)))
        before = TAILQ_NEXT(before, placement.queue);
    TAILQ_INSERT_AFTER(list, before, sequence, placement.queue);
}
