/* Strings that something else owns, such as the values of one flag. */
#pragma once

#include <stdint.h>

struct name_list {
    const char *const *items;
    int32_t count;
};
