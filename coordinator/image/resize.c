/* A filter along one axis and then the other, with 8-bit pixels between the two and weights in fixed
 * point. A picture that shrinks widens the filter, so that every pixel counts. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "coordinator/image/picture.h"

enum {
    LOBES = 3,
    CUBIC_REACH = 2,
    FRACTION_BITS = 22,
    ONE_HALF = 1 << (FRACTION_BITS - 1),
};

struct filter {
    struct range *taps; /* [outputs] the inputs that each one reads */
    int32_t *weights;   /* [outputs, most_taps] */
    size_t most_taps;
};

static double sinc(double x)
{
    return x == 0 ? 1 : sin(x * M_PI) / (x * M_PI);
}

static double lanczos(double x)
{
    return x >= -LOBES && x < LOBES ? sinc(x) * sinc(x / LOBES) : 0;
}

/* Keys's cubic, with a slope of -1/2 at a distance of 1. */
static double cubic(double x)
{
    x = fabs(x);
    if (x < 1)
        return (1.5 * x - 2.5) * x * x + 1;
    return x < CUBIC_REACH ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

static struct filter filter_create(int32_t inputs, int32_t outputs, enum picture_filter kind)
{
    double (*weigh)(double) = kind == FILTER_LANCZOS ? lanczos : cubic;
    double step = (double)inputs / outputs;
    double reach = (kind == FILTER_LANCZOS ? LOBES : CUBIC_REACH) * MAX(step, 1);
    double squeeze = 1 / MAX(step, 1);
    size_t most_taps = 2 * (size_t)ceil(reach) + 1;
    struct filter filter = {memory_new((size_t)outputs, sizeof *filter.taps),
                            memory_new(outputs * most_taps, sizeof *filter.weights), most_taps};
    double *exact = memory_new(most_taps, sizeof *exact);
    for (int32_t output = 0; output < outputs; output++) {
        double centre = (output + 0.5) * step;
        int32_t first = MAX((int32_t)floor(centre - reach + 0.5), 0);
        int32_t count = MIN((int32_t)floor(centre + reach + 0.5), inputs) - first;
        double total = 0;
        for (int32_t tap = 0; tap < count; tap++)
            total += exact[tap] = weigh((first + tap - centre + 0.5) * squeeze);
        for (int32_t tap = 0; tap < count; tap++)
            filter.weights[output * most_taps + tap] =
                (int32_t)lround(ldexp(exact[tap] / total, FRACTION_BITS));
        filter.taps[output] = (struct range){first, count};
    }
    free(exact);
    return filter;
}

static uint8_t to_pixel(int32_t sum)
{
    return (uint8_t)MIN(MAX(sum + ONE_HALF, 0) >> FRACTION_BITS, UINT8_MAX);
}

static void filter_rows(const struct filter *filter, const struct picture *in, struct picture *out)
{
    uint8_t *target = out->pixels;
    for (int32_t y = 0; y < out->size.height; y++) {
        for (int32_t x = 0; x < out->size.width; x++) {
            const uint8_t *source = picture_at(in, filter->taps[x].first, y);
            const int32_t *weights = filter->weights + x * filter->most_taps;
            int32_t red = 0;
            int32_t green = 0;
            int32_t blue = 0;
            for (int32_t tap = 0; tap < filter->taps[x].count; tap++, source += PICTURE_CHANNELS) {
                red += source[0] * weights[tap];
                green += source[1] * weights[tap];
                blue += source[2] * weights[tap];
            }
            *target++ = to_pixel(red);
            *target++ = to_pixel(green);
            *target++ = to_pixel(blue);
        }
    }
}

static void filter_columns(const struct filter *filter, const struct picture *in, struct picture *out)
{
    size_t length = (size_t)out->size.width * PICTURE_CHANNELS;
    int32_t *restrict sums = memory_new(length, sizeof *sums);
    for (int32_t y = 0; y < out->size.height; y++) {
        memset(sums, 0, length * sizeof *sums);
        for (int32_t tap = 0; tap < filter->taps[y].count; tap++) {
            const uint8_t *source = picture_at(in, 0, filter->taps[y].first + tap);
            int32_t weight = filter->weights[y * filter->most_taps + tap];
            for (size_t i = 0; i < length; i++)
                sums[i] += source[i] * weight;
        }
        uint8_t *target = picture_at(out, 0, y);
        for (size_t i = 0; i < length; i++)
            target[i] = to_pixel(sums[i]);
    }
    free(sums);
}

/* `size` differs from the picture's along one axis at most. */
static void resize_axis(struct picture *picture, struct picture_size size, enum picture_filter kind)
{
    bool along_rows = size.width != picture->size.width;
    if (!along_rows && size.height == picture->size.height)
        return;
    struct filter filter = along_rows ? filter_create(picture->size.width, size.width, kind)
                                      : filter_create(picture->size.height, size.height, kind);
    struct picture resized = picture_create(size);
    (along_rows ? filter_rows : filter_columns)(&filter, picture, &resized);
    free(filter.taps);
    free(filter.weights);
    free(picture->pixels);
    picture->pixels = resized.pixels;
    picture->size = size;
}

/* The order of the two passes affects the rounding between them. This is Pillow 13's order. */
void picture_resize(struct picture *picture, struct picture_size size, enum picture_filter kind)
{
    struct picture_size old = picture->size;
    bool height_first = old.height - size.height > MAX(2 * (old.width - size.width), 0);
    resize_axis(picture,
                height_first ? (struct picture_size){old.width, size.height}
                             : (struct picture_size){size.width, old.height},
                kind);
    resize_axis(picture, size, kind);
}
