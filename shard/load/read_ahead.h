/* Several threads read a list of items ahead of the calling thread, which takes them in order. An item keeps
 * one of a fixed number of places from the start of its reading until it has been taken, and that bounds the
 * memory. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

struct read_ahead {
    size_t items;
    int32_t readers; /* threads; with none, or if none can be made, the caller reads each item itself */
    int32_t places;
    /* Called on any thread. */
    bool (*read)(void *context, size_t item, int32_t place, struct error *error);
    /* Called on the caller's thread. Returning false ends the run, and `take` must then report the error
     * itself. */
    bool (*take)(void *context, size_t item, int32_t place);
    void *context;
};

/* Stops at the first item, in their order, that fails. No reader is left running. */
bool read_ahead_run(const struct read_ahead *work, struct error *error);
