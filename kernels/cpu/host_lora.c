#include "kernels/cpu/host_lora.h"

#include "kernels/exact.h"

double *host_clear_low_units(struct host_backend *host, int32_t rows, int32_t outputs)
{
    return memset(host->grid_units + (size_t)rows * outputs, 0,
                  sizeof(double) * rows * host->options.max_lora_rank);
}

bool host_sum_with_lows(struct host_backend *host, int32_t rows, int32_t outputs, float *out, float *lows)
{
    size_t count = (size_t)rows * outputs;
    size_t rank = (size_t)host->options.max_lora_rank;
    host_backend_sum_exactly(host, count, rows * rank, out);
    for (int32_t row = 0; row < rows; row++)
        for (size_t i = 0; i < rank; i++)
            lows[host_lows_index(host, row, 0) + i] =
                (float)(host->grid_units[count + row * rank + i] * EXACT_GRID);
    return host->options.collectives->rank == 0;
}

bool host_shrink_token(const struct host_backend *host, const struct lora_site *site, int32_t slot,
                       int32_t token, float *embedded, float *lows)
{
    const struct lora_part *part = &site->parts[0];
    struct lora_state state = lora_state_of(site, slot, 0);
    int32_t entry = host_backend_embedding_row(host, token);
    size_t hidden = (size_t)part->outputs.count;
    if (entry < 0)
        return false;
    if (state.has_whole)
        dtype_convert(embedded, DTYPE_FLOAT32,
                      lora_find(site, slot, part->whole + entry * hidden * dtype_size(site->dtype)),
                      site->dtype, hidden);
    for (int32_t line = 0; line < state.rank; line++)
        lows[line] = state.scale * dtype_load(lora_find(site, slot, part->a), site->dtype,
                                              (size_t)line * site->inputs + entry);
    return true;
}
