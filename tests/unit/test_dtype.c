/* 8-bit and 16-bit conversions, over every value. */
#include "tests/unit/unit.h"

#include <math.h>

#include "base/types/dtype.h"
#include "base/types/fp8.h"

static uint16_t narrow(enum dtype dtype, float value)
{
    uint16_t bits;
    dtype_store(&bits, dtype, 0, value);
    return bits;
}

static void check_rounding(enum dtype dtype, uint16_t infinity)
{
    for (uint16_t bits = 0; bits + 1 < infinity; bits++) {
        uint16_t above = bits + 1;
        float value = dtype_load(&bits, dtype, 0);
        float middle = value + (dtype_load(&above, dtype, 0) - value) / 2;
        assert_int_equal(narrow(dtype, -value), bits | 0x8000);
        assert_int_equal(narrow(dtype, nextafterf(middle, 0)), bits);
        assert_int_equal(narrow(dtype, middle), bits % 2 ? above : bits);
        assert_int_equal(narrow(dtype, nextafterf(middle, INFINITY)), above);
    }
    uint16_t not_a_number = narrow(dtype, NAN);
    assert_true(isnan(dtype_load(&not_a_number, dtype, 0)));
    assert_int_equal(narrow(dtype, INFINITY), infinity);
}

UNIT_TEST(stores_round_to_the_nearest_even)
{
    check_rounding(DTYPE_FLOAT16, 0x7C00);
    check_rounding(DTYPE_BFLOAT16, 0x7F80);
    assert_int_equal(narrow(DTYPE_FLOAT16, 1), 0x3C00);
    assert_int_equal(narrow(DTYPE_FLOAT16, 0x1p-24F), 1);
    assert_int_equal(narrow(DTYPE_FLOAT16, 65520), 0x7C00);
    assert_int_equal(narrow(DTYPE_BFLOAT16, 1), 0x3F80);
}

UNIT_TEST(fp8_rounds_to_the_nearest_even_and_saturates)
{
    for (uint32_t code = 0; code < FP8_NAN - 1; code++) {
        float value = ldexpf((float)(code < 8 ? code : 8 + code % 8), (int)MAX(code / 8, 1U) - 10);
        float middle = (value + fp8_to_float(code + 1)) / 2;
        assert_true(fp8_to_float(code) == value && fp8_to_float(code | 0x80) == -value);
        assert_int_equal(fp8_from_float(-value), code | 0x80);
        assert_int_equal(fp8_from_float(nextafterf(middle, 0)), code);
        assert_int_equal(fp8_from_float(middle), code + code % 2);
        assert_int_equal(fp8_from_float(nextafterf(middle, INFINITY)), code + 1);
    }
    assert_true(fp8_to_float(fp8_from_float(INFINITY)) == 448 && fp8_to_float(fp8_from_float(-470)) == -448);
    assert_true(isnan(fp8_to_float(fp8_from_float(NAN))));
    assert_true(fp8_scale_for(float_to_bits(448)) == 1 && fp8_scale_for(float_to_bits(449)) == 2);
    assert_true(fp8_scale_for(0) > 0 && isnan(fp8_scale_for(float_to_bits(INFINITY))));
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(stores_round_to_the_nearest_even),
                                       cmocka_unit_test(fp8_rounds_to_the_nearest_even_and_saturates)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
