#include "kernels/cpu/reference_lora.h"

#include "kernels/exact.h"

static double element(const struct adapted_rows *adapted, int32_t row, size_t matrix, size_t index)
{
    return dtype_load(lora_find(adapted->site, adapted->slots[row], matrix), adapted->site->dtype, index);
}

static double dot_over(struct range some, const struct adapted_rows *adapted, int32_t row, size_t matrix,
                       int32_t line)
{
    size_t inputs = (size_t)adapted->site->inputs;
    double sum = 0;
    for (int32_t i = some.first; i < some.first + some.count; i++)
        sum += adapted->in[row * inputs + i] * element(adapted, row, matrix, line * inputs + i);
    return sum;
}

void reference_shrink(const struct adapted_rows *adapted, int32_t rows)
{
    const struct lora_site *site = adapted->site;
    struct range all = {0, site->inputs};
    for (int32_t row = 0; row < rows; row++) {
        for (int32_t part = 0; part < site->part_count; part++) {
            struct lora_state state = lora_state_of(site, adapted->slots[row], part);
            for (int32_t line = 0; line < state.rank; line++)
                adapted->lows[host_lows_index(adapted->host, row, part) + line] =
                    (float)(state.scale * dot_over(all, adapted, row, site->parts[part].a, line));
        }
    }
}

bool reference_shrink_exactly(const struct adapted_rows *adapted, int32_t rows, int32_t outputs, float *out)
{
    const struct lora_site *site = adapted->site;
    double *units = host_clear_low_units(adapted->host, rows, outputs);
    for (int32_t row = 0; row < rows; row++, units += adapted->host->options.max_lora_rank) {
        struct lora_state state = lora_state_of(site, adapted->slots[row], 0);
        for (int32_t first = 0; first < site->inputs; first += site->block) {
            struct range block = {first, MIN(site->block, site->inputs - first)};
            for (int32_t line = 0; line < state.rank; line++)
                units[line] += exact_grid_units(
                    (float)(state.scale * dot_over(block, adapted, row, site->parts[0].a, line)));
        }
    }
    return host_sum_with_lows(adapted->host, rows, outputs, out, adapted->lows);
}

double reference_expand(const struct adapted_rows *adapted, int32_t row, int32_t output, double product)
{
    const struct lora_site *site = adapted->site;
    int32_t slot = adapted->slots[row];
    int32_t index = site->part_count - 1;
    while (output < site->parts[index].outputs.first)
        index--;
    const struct lora_part *part = &site->parts[index];
    struct lora_state state = lora_state_of(site, slot, index);
    output -= part->outputs.first;
    if (state.has_whole && adapted->in)
        product = dot_over((struct range){0, site->inputs}, adapted, row, part->whole, output);
    for (int32_t line = 0; line < state.rank; line++)
        product += adapted->lows[host_lows_index(adapted->host, row, index) + line] *
                   element(adapted, row, part->b, (size_t)line * part->outputs.count + output);
    if (state.has_factors)
        product *= ((const float *)lora_find(site, slot, part->factors))[output];
    return state.has_shifts ? product + ((const float *)lora_find(site, slot, part->shifts))[output]
                            : product;
}
