#include "coordinator/schedule/step_cost.h"

#include <math.h>

#include "base/numbers.h"

/* Above 0, so that no row is free. Below 1, so that drafts that are nearly certain are always verified: their
 * steps correct a curve that has become too steep. */
#define LEAST_EXPONENT 0.02
#define MOST_EXPONENT 0.9
/* The share of an error that one pair of steps corrects, if one has twice the other's rows or more. */
#define LEARNING_RATE 0.1
/* In octaves of time. A larger error is mostly a step that another process has held up. */
#define LARGEST_ERROR 0.5

/* A device reads the weights once for all rows, so rows are cheap until its arithmetic sets the pace. */
static const struct step_cost first_guesses[] = {
    [STEP_COST_CPU] = {{0.1F, 0.25F, 0.55F, 0.8F, 0.9F, 0.9F, 0.9F, 0.9F, 0.9F, 0.9F}},
    [STEP_COST_GPU] = {{0.04F, 0.04F, 0.04F, 0.06F, 0.08F, 0.15F, 0.35F, 0.65F, 0.9F, 0.9F}},
    [STEP_COST_CPU_EXPERTS] = {{0.55F, 0.6F, 0.65F, 0.7F, 0.8F, 0.9F, 0.9F, 0.9F, 0.9F, 0.9F}},
    [STEP_COST_GPU_EXPERTS] = {{0.25F, 0.35F, 0.45F, 0.5F, 0.45F, 0.35F, 0.3F, 0.3F, 0.45F, 0.7F}},
};

struct step_cost step_cost_create(enum step_cost_kind kind)
{
    return first_guesses[kind];
}

/* How much of that octave lies below 2^`height` rows. */
static double part_below(double height, int32_t octave)
{
    double part = MAX(height - octave, 0);
    return octave == STEP_COST_OCTAVES - 1 ? part : MIN(part, 1);
}

static double log_cost(const struct step_cost *cost, double height)
{
    double sum = 0;
    for (int32_t octave = 0; octave < STEP_COST_OCTAVES; octave++)
        sum += cost->exponents[octave] * part_below(height, octave);
    return sum;
}

double step_cost_of(const struct step_cost *cost, int32_t rows)
{
    return exp2(log_cost(cost, log2(rows)));
}

/* One step of normalized least mean squares, on the exponents of the octaves between the two heights. */
static void learn(struct step_cost *cost, double before, double after, double log_ratio)
{
    double error = log_ratio - (log_cost(cost, after) - log_cost(cost, before));
    error = MAX(MIN(error, LARGEST_ERROR), -LARGEST_ERROR);
    for (int32_t octave = 0; octave < STEP_COST_OCTAVES; octave++) {
        double share =
            (part_below(after, octave) - part_below(before, octave)) / MAX(fabs(after - before), 1);
        double exponent = cost->exponents[octave] + LEARNING_RATE * error * share;
        cost->exponents[octave] = (float)MAX(MIN(exponent, MOST_EXPONENT), LEAST_EXPONENT);
    }
}

void step_cost_observe(struct step_cost *cost, int32_t rows, double seconds)
{
    rows = seconds > 0 ? rows : 0;
    if (rows > 0 && cost->last_rows > 0 && rows != cost->last_rows)
        learn(cost, log2(cost->last_rows), log2(rows), log2(seconds / cost->last_seconds));
    cost->last_rows = rows;
    cost->last_seconds = seconds;
}
