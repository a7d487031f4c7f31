/* The unit in which the coordinator hands out KV memory and back ends lay it out. */
#pragma once

enum {
    KV_PAGE_TOKENS = 16
};
