/* The error that quantizing leaves, against what plain rounding would. */
#include "tests/unit/unit.h"

#include "base/types/quantize.h"

/* Bell-shaped, as weights are, and from 1e-12 to 1e12 in size. */
static void random_group(uint64_t seed, float *values)
{
    for (int i = 0; i < QUANTIZE_GROUP; i++) {
        values[i] = 0;
        for (int term = 0; term < 6; term++)
            values[i] += (float)(random_at(random_at(0, seed), (uint64_t)i * 6 + term) >> 40) * 0x1p-23F - 1;
        values[i] = ldexpf(values[i], (int)(seed % 80) - 40);
    }
}

static float restored(enum weight_format format, const struct quantized_group *group, int i)
{
    return quantize_value(format, group->codes[i], group->scale, group->zero_steps);
}

UNIT_TEST(int8_is_within_half_a_step)
{
    for (uint64_t seed = 0; seed < 500; seed++) {
        float values[QUANTIZE_GROUP];
        float peak = 0;
        random_group(seed, values);
        struct quantized_group group = quantize_group(WEIGHT_INT8, values);
        for (int i = 0; i < QUANTIZE_GROUP; i++) {
            peak = fmaxf(peak, fabsf(values[i]));
            assert_true(fabsf(restored(WEIGHT_INT8, &group, i) - values[i]) <= group.scale * 0.5001F);
        }
        assert_true(group.scale <= peak / 127 * (1 + 0x1p-7F));
    }
}

UNIT_TEST(int4_beats_even_steps_from_the_least_to_the_largest)
{
    double ours = 0;
    double plain = 0;
    for (uint64_t seed = 0; seed < 500; seed++) {
        float values[QUANTIZE_GROUP];
        float low = INFINITY;
        float high = -INFINITY;
        random_group(seed, values);
        for (int i = 0; i < QUANTIZE_GROUP; i++) {
            low = fminf(low, values[i]);
            high = fmaxf(high, values[i]);
        }
        struct quantized_group group = quantize_group(WEIGHT_INT4, values);
        double step = ((double)high - low) / 15;
        for (int i = 0; i < QUANTIZE_GROUP; i++) {
            assert_in_range(group.codes[i], 0, 15);
            ours += pow((restored(WEIGHT_INT4, &group, i) - values[i]) / step, 2);
            plain += pow(remainder((values[i] - low) / step, 1), 2);
        }
    }
    assert_true(ours < plain * 0.95);
}

UNIT_TEST(constant_groups_are_kept_and_damage_stays_visible)
{
    for (enum weight_format format = WEIGHT_INT8; format <= WEIGHT_INT4; format++) {
        float values[QUANTIZE_GROUP];
        for (int constant = -3; constant <= 3; constant += 3) {
            for (int i = 0; i < QUANTIZE_GROUP; i++)
                values[i] = (float)constant;
            struct quantized_group group = quantize_group(format, values);
            assert_true(fabsf(restored(format, &group, 5) - values[5]) <= fabsf(values[5]) / 100);
        }
        values[7] = NAN;
        assert_true(isnan(quantize_group(format, values).scale));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(int8_is_within_half_a_step),
        cmocka_unit_test(int4_beats_even_steps_from_the_least_to_the_largest),
        cmocka_unit_test(constant_groups_are_kept_and_damage_stays_visible),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
