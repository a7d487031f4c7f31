#include "shard/serve/pooling.h"

#include <stdlib.h>

#include "model/ending.h"

struct pooling_input pooling_input_create(const struct model_config *config, int32_t max_rows)
{
    size_t rows = ending_of(config).pooling_count > 0 ? (size_t)max_rows : 0;
    return (struct pooling_input){config,
                                  (int32_t)rows,
                                  memory_new(rows, sizeof(struct batch_pool)),
                                  memory_new(rows, sizeof(int32_t)),
                                  memory_new(rows, sizeof(int32_t)),
                                  memory_new(rows, sizeof(int32_t))};
}

void pooling_input_free(struct pooling_input *input)
{
    free(input->pools);
    free(input->positions);
    free(input->adapters);
    free(input->token_types);
}

/* Sets an encoder's positions and token types. Where positions start past the padding token's, as in RoBERTa,
 * a padding token always gets that position and does not advance the count. A model with one token type gives
 * type 0 to a pair's second text too. */
static void number_rows(const struct pooling_input *input, const struct batch *batch,
                        const struct batch_run *run, int32_t second_type_from)
{
    const struct model_config *config = input->config;
    int32_t padding = config->embedding.first_position - 1;
    int32_t next = config->embedding.first_position;
    CHECK(run->first_position == 0 && run->row_count <= config->max_context);
    for (int32_t i = 0, row = run->first_row; i < run->row_count; i++, row++) {
        input->positions[row] = batch->tokens[row] == padding ? padding : next++;
        input->token_types[row] =
            config->embedding.token_types > 1 && second_type_from > 0 && i >= second_type_from;
    }
}

void pooling_input_apply(const struct pooling_input *input, const struct plan *plan, struct batch *batch)
{
    CHECK(plan->pools.count <= (size_t)input->max_rows);
    batch->pools = input->pools;
    for (const struct plan_pool *pool = plan->pools.items; (size_t)batch->pool_count < plan->pools.count;
         pool++) {
        CHECK(pool->run >= 0 && pool->run < batch->run_count);
        const struct batch_run *run = &batch->runs[pool->run];
        int32_t before = pool->first_position - run->first_position;
        CHECK(before >= 0 && pool->row_count > 0 && pool->row_count <= run->row_count - before);
        if (batch->adapters) {
            input->adapters[batch->vector_count] = batch->adapters[run->first_row];
            batch->draw_adapters = input->adapters;
        }
        input->pools[batch->pool_count++] =
            (struct batch_pool){.first_row = run->first_row + before,
                                .row_count = pool->row_count,
                                .first_position = pool->first_position,
                                .earlier = pool->earlier,
                                .slot = plan->runs.items[pool->run].slot,
                                .vector = pool->completes ? batch->vector_count++ : -1};
    }
    if (!input->config->encoder)
        return;
    CHECK(plan->second_types.count == (size_t)batch->run_count);
    for (int32_t i = 0; i < batch->run_count; i++)
        number_rows(input, batch, &batch->runs[i], plan->second_types.items[i]);
    batch->positions = input->positions;
    batch->token_types = input->token_types;
}
