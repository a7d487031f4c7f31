/* A list of borrowed strings, such as the values of one flag. */
#pragma once

#include <stdint.h>

struct name_list {
    const char *const *items;
    int32_t count;
};
