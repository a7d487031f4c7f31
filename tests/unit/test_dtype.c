/* 16-bit conversions, over every value. */
#include "tests/unit/unit.h"

#include <math.h>

#include "common/dtype.h"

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

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(stores_round_to_the_nearest_even)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
