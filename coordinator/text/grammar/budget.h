/* The limit on the work, and so on the memory, that one compilation may take. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

/* A unit is a few nanoseconds, or a few bytes kept. */
struct budget {
    int64_t left;
    struct error *error; /* where every stage of the compilation reports */
};

/* Once this fails, it always does. */
static inline bool budget_spend(struct budget *budget, size_t units)
{
    budget->left -= (int64_t)units;
    return budget->left >= 0 ||
           FAIL(budget->error, "it is too large or too intricate to compile; use fewer alternatives, smaller "
                               "repeat counts or simpler patterns");
}
