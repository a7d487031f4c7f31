/* Waiting for a word to change, between threads or through shared memory. A waiter spins while the change is
 * likely to be microseconds away, then yields its core, and finally sleeps. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

struct wait_word {
    _Alignas(64) _Atomic uint32_t value;
    _Atomic uint32_t sleepers;
};

/* Returns the new value. */
uint32_t wait_for_change(struct wait_word *word, uint32_t old);

/* Call after changing `value` with a sequentially consistent write. */
void wait_wake(struct wait_word *word);
