/* Sums that come out the same in any order. Each term is rounded to whole units of a fixed grid, and float64
 * adds those without error while the sum stays below 2^53 units: 134 million, far above any activation. */
#pragma once

#define EXACT_GRID 0x1p-26F

static inline double exact_grid_units(float term)
{
    return __builtin_rintf(term * (1 / EXACT_GRID));
}
