/* A limit on the work, and so on the memory, of compiling one grammar. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

/* One unit is a few nanoseconds of work, or a few bytes of memory. */
struct budget {
    int64_t left;
    struct error *error; /* where every stage of the compilation reports its errors */
};

/* After one failure, every later call fails too. */
static inline bool budget_spend(struct budget *budget, size_t units)
{
    budget->left -= (int64_t)units;
    return budget->left >= 0 ||
           FAIL(budget->error, "it is too large or too intricate to compile; use fewer alternatives, smaller "
                               "repeat counts or simpler patterns");
}
