#include "base/wait.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"

#define SPINS_BETWEEN_CHECKS 32
/* Most waits between threads that each have a core are shorter than this. */
#define SECONDS_OF_SPINNING 30e-6
#define SECONDS_BEFORE_SLEEP 0.002
/* A yield that takes this long gave a whole time slice to a busy thread. A sleeping thread gets its core back
 * sooner, so after such a yield the waiter sleeps instead, for a while. */
#define SLOW_YIELD_SECONDS 0.002
#define CROWDED_SECONDS 0.1

static _Thread_local double crowded_until;

static void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

uint32_t wait_for_change(struct wait_word *word, uint32_t old)
{
    for (double start = 0;;) {
        for (int spin = 0; spin < SPINS_BETWEEN_CHECKS; spin++) {
            uint32_t value = atomic_load_explicit(&word->value, memory_order_acquire);
            if (value != old)
                return value;
            relax();
        }
        double now = clock_seconds();
        start = start == 0 ? now : start;
        if (now - start < SECONDS_OF_SPINNING)
            continue;
        if (now - start < SECONDS_BEFORE_SLEEP && now > crowded_until) {
            sched_yield();
            if (clock_seconds() - now > SLOW_YIELD_SECONDS)
                crowded_until = now + CROWDED_SECONDS;
            continue;
        }
        atomic_fetch_add(&word->sleepers, 1);
        syscall(SYS_futex, &word->value, FUTEX_WAIT, old, NULL, NULL, 0);
        atomic_fetch_sub(&word->sleepers, 1);
        start = 0;
    }
}

void wait_wake(struct wait_word *word)
{
    if (atomic_load(&word->sleepers))
        syscall(SYS_futex, &word->value, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}
