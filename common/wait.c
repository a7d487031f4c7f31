#include "common/wait.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/clock.h"

#define SPINS_BETWEEN_YIELDS 128
#define SECONDS_BEFORE_SLEEP 0.002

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
    for (double sleep_at = 0;;) {
        for (int spin = 0; spin < SPINS_BETWEEN_YIELDS; spin++) {
            uint32_t value = atomic_load_explicit(&word->value, memory_order_acquire);
            if (value != old)
                return value;
            relax();
        }
        double now = clock_seconds();
        if (sleep_at == 0)
            sleep_at = now + SECONDS_BEFORE_SLEEP;
        if (now < sleep_at) {
            sched_yield();
            continue;
        }
        atomic_fetch_add(&word->sleepers, 1);
        syscall(SYS_futex, &word->value, FUTEX_WAIT, old, NULL, NULL, 0);
        atomic_fetch_sub(&word->sleepers, 1);
        sleep_at = 0;
    }
}

void wait_wake(struct wait_word *word)
{
    if (atomic_load(&word->sleepers))
        syscall(SYS_futex, &word->value, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}
