#include "benchmarks/load/arrivals.h"

#include <math.h>

#include "base/numbers.h"

struct source {
    uint64_t key;
    uint64_t drawn;
};

/* Never 0 or 1. */
static double uniform(struct source *source)
{
    return ((double)(random_at(source->key, source->drawn++) >> 12) + 0.5) * 0x1p-52;
}

/* A gamma variate of scale 1, by Marsaglia and Tsang's rejection method. */
static double draw_gamma(struct source *source, double shape)
{
    if (shape < 1) {
        double larger = draw_gamma(source, shape + 1);
        return larger * pow(uniform(source), 1 / shape);
    }
    double centre = shape - 1.0 / 3;
    for (;;) {
        double radius = sqrt(-2 * log(uniform(source)));
        double normal = radius * cos(2 * M_PI * uniform(source));
        double cube = pow(1 + normal / sqrt(9 * centre), 3);
        if (cube > 0 && log(uniform(source)) < normal * normal / 2 + centre * (1 - cube + log(cube)))
            return centre * cube;
    }
}

static double rate_at(const struct bench_options *options, double progress)
{
    double first = options->ramp_start_rate;
    double last = options->ramp_end_rate;
    return options->ramp == BENCH_RAMP_LINEAR        ? first + (last - first) * progress
           : options->ramp == BENCH_RAMP_EXPONENTIAL ? first * pow(last / first, progress)
                                                     : options->request_rate;
}

void arrivals_schedule(const struct bench_options *options, struct run *run)
{
    struct source source = {random_at((uint64_t)options->seed, UINT32_MAX), 0};
    double shape = options->burstiness;
    double drawn = 0;
    double expected = 0;
    for (size_t i = 1; i < run->count; i++) {
        double mean_gap = 1 / rate_at(options, (double)i / (double)(run->count - 1));
        expected += mean_gap;
        drawn += isinf(shape) ? mean_gap : mean_gap * draw_gamma(&source, shape) / shape;
        run->requests[i].arrival = drawn;
    }
    /* The run as a whole has exactly the rate that was asked for, so that seeds can be compared. */
    for (size_t i = 1; i < run->count && drawn > 0; i++)
        run->requests[i].arrival *= expected / drawn;
}
