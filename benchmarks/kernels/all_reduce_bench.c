/* The host all-reduce, which is all that `sum_over_shards` does on a CPU, over MPI and in shared memory,
 * beside a plain copy of the same bytes. Run it under mpirun. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "comm/host/group.h"

#define TRIES 5
#define FLOATS_PER_TRY ((size_t)1 << 22)

/* One, 8, 32 and 512 rows of SmolLM2-135M. */
static const size_t counts[] = {576, 4608, 18432, 294912};

static void copy(struct collectives *unused, float *values, size_t count)
{
    (void)unused;
    memcpy(values + count, values, count * sizeof *values);
}

static void measure(struct collectives *collectives, const char *name,
                    void (*operation)(struct collectives *, float *, size_t))
{
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        float *values = memory_new(2 * counts[i], sizeof *values);
        size_t calls = MIN(FLOATS_PER_TRY / counts[i], (size_t)500);
        double best = 1e9;
        for (int attempt = 0; attempt < TRIES; attempt++) {
            collectives->all_reduce(collectives, values, 2 * counts[i]);
            double start = clock_seconds();
            for (size_t call = 0; call < calls; call++)
                operation(collectives, values, counts[i]);
            double seconds = (clock_seconds() - start) / (double)calls;
            best = MIN(best, seconds);
        }
        if (collectives->rank == 0)
            printf("| %-14s | %7zu | %8.2f | %6.2f |\n", name, counts[i], best * 1e6,
                   (double)(counts[i] * sizeof *values) / best * 1e-9);
        free(values);
    }
}

int main(void)
{
    struct collectives *collectives = group_join();
    if (collectives->rank == 0)
        printf("| %d ranks | floats | us | GB/s |\n|---|--:|--:|--:|\n", collectives->count);
    measure(collectives, "local copy", copy);
    if (collectives->count > 1)
        measure(collectives, "MPI", collectives->all_reduce);
    if (group_use_shared_memory(collectives))
        measure(collectives, "shared memory", collectives->all_reduce);
    group_leave(collectives);
    return EXIT_SUCCESS;
}
