#include "coordinator/schedule/pooling.h"

#include <stdlib.h>

static bool pools_only_the_last(const struct model_config *model)
{
    enum pooling poolings[TASK_MAX_POOLINGS];
    return task_poolings(&model->task, model->encoder, poolings) == 1 && poolings[0] == POOLING_LAST;
}

struct sequence_pooling *sequence_pooling_create(const struct model_config *model,
                                                 const struct pooling_request *request, const int32_t *prompt,
                                                 int32_t *length)
{
    struct sequence_pooling *pooling = memory_new(1, sizeof *pooling);
    *pooling = (struct sequence_pooling){
        .count = 1, .width = model->task.outputs, .second_type_from = request->second_type_from};
    if (task_takes_positions(&model->task)) {
        int32_t count = pooling->count = request->position_count;
        CHECK(count > 0 && request->positions[0] >= 0 && request->positions[count - 1] < *length);
        pooling->positions = memory_duplicate(request->positions, (size_t)count, sizeof(int32_t));
        *length = model->encoder ? *length : request->positions[count - 1] + 1;
    }
    /* transformers classifies by the last token that is not padding. */
    while (model->task.kind == TASK_CLASSIFY && !model->encoder && *length > 1 &&
           prompt[*length - 1] == model->pad_token)
        --*length;
    int32_t skipped = model->task.kind == TASK_EMBED ? request->skipped : 0;
    pooling->first = pools_only_the_last(model) ? *length - 1 : MIN(skipped, *length - 1);
    pooling->vectors = memory_new((size_t)pooling->count * (size_t)pooling->width, sizeof(float));
    return pooling;
}

void sequence_pooling_destroy(struct sequence_pooling *pooling)
{
    if (!pooling)
        return;
    free(pooling->positions);
    free(pooling->vectors);
    free(pooling);
}

int32_t sequence_pooling_start(const struct sequence_pooling *pooling, int32_t next)
{
    return pooling->positions ? pooling->positions[next] : pooling->first;
}

int32_t sequence_pooling_plan(const struct sequence_pooling *pooling, int32_t next, struct range positions,
                              bool ends, struct plan *plan)
{
    int32_t run = (int32_t)plan->runs.count;
    int32_t end = positions.first + positions.count;
    if (!pooling->positions) {
        int32_t first = MAX(positions.first, pooling->first);
        if (first < end)
            ARRAY_PUSH(&plan->pools,
                       (struct plan_pool){run, first, end - first, first - pooling->first, ends});
        return ends;
    }
    int32_t vector = next;
    for (; vector < pooling->count && pooling->positions[vector] < end; vector++)
        ARRAY_PUSH(&plan->pools, (struct plan_pool){run, pooling->positions[vector], 1, 0, true});
    return vector - next;
}
