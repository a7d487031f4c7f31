#include "coordinator/schedule/stretches.h"

void stretches_plan(struct plan *plan, struct span_list spans, struct range positions, int32_t first_row)
{
    int32_t end = positions.first + positions.count;
    int32_t to_row = first_row - positions.first;
    int32_t next = positions.first; /* the first position that has no stretch yet */
    int32_t lag = 0;                /* of the text's coordinates behind its positions */
    for (int32_t i = 0; i <= spans.count && next < end; i++) {
        const struct span *span = i < spans.count ? &spans.items[i] : NULL;
        if (span && span->attachment->columns == 0)
            continue;
        int32_t text = (span ? MIN(span->first_position, end) : end) - next;
        if (text > 0 && lag > 0)
            ARRAY_PUSH(&plan->stretches, (struct plan_stretch){{next + to_row, text}, .origin = next - lag});
        next += MAX(text, 0);
        if (!span)
            return;
        const struct attachment *image = span->attachment;
        int32_t tokens = MIN(span_end(span), end) - next;
        if (tokens > 0)
            ARRAY_PUSH(&plan->stretches, (struct plan_stretch){{next + to_row, tokens},
                                                               span->first_position - lag,
                                                               image->columns,
                                                               next - span->first_position});
        next += MAX(tokens, 0);
        lag += image->rows - MAX(image->columns, image->rows / image->columns);
    }
}
