/* Numbers the tiles of a batch's runs without a list: those of run r count from first_row / tile_rows + r. A
 * few numbers then stand for no tile. */
#pragma once

#include "kernels/ops.h"

struct run_tile {
    struct range run;  /* rows of the batch */
    struct range rows; /* likewise; a count of 0 or less where there is no tile */
};

SHARED_INLINE int32_t run_tile_count(int32_t rows, int32_t runs, int32_t tile_rows)
{
    return runs > 0 ? rows / tile_rows + runs : 0;
}

SHARED_INLINE struct run_tile run_tile_at(const struct batch_run *runs, int32_t run_count, int32_t tile_rows,
                                          int32_t number)
{
    int32_t low = 0;
    for (int32_t high = run_count - 1; low < high;) {
        int32_t middle = (low + high + 1) / 2;
        if (runs[middle].first_row / tile_rows + middle <= number)
            low = middle;
        else
            high = middle - 1;
    }
    struct range run = {runs[low].first_row, runs[low].row_count};
    int32_t before = (number - run.first / tile_rows - low) * tile_rows;
    struct run_tile tile = {run, {run.first + before, MIN(run.count - before, tile_rows)}};
    return tile;
}
