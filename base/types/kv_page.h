/* The unit in which the coordinator hands out KV memory and back ends lay it out. */
#pragma once

#include <stdint.h>

enum {
    KV_PAGE_TOKENS = 16
};

struct page_copy {
    int32_t source;
    int32_t target;
};
