#include "comm/nccl/watchdog.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"

#define TICK_SECONDS 0.25

static _Atomic uint64_t calls; /* odd while an NCCL call is under way */
static const char *_Atomic current_call;
static _Atomic double allowed_seconds;

/* The watchdog counts its own ticks instead of reading the clock, so that time in which the process was
 * stopped does not count against NCCL. */
static void *watch(void *unused)
{
    uint64_t seen = 0;
    double waited = 0;
    for (;;) {
        usleep((useconds_t)(TICK_SECONDS * 1e6));
        uint64_t now = calls;
        waited = now == seen && now % 2 ? waited + TICK_SECONDS : 0;
        seen = now;
        if (waited <= allowed_seconds)
            continue;
        char host[72] = "";
        gethostname(host, sizeof host - 1);
        log_error("NCCL did not finish %s within %g s on %s; check that the shards can reach each other "
                  "(NCCL_SOCKET_IFNAME) and that /dev/shm is large enough",
                  current_call, allowed_seconds, host);
        _exit(EXIT_FAILURE);
    }
    return unused;
}

static void start_thread(void)
{
    sigset_t all;
    sigset_t before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    CHECK(pthread_create(&thread, NULL, watch, NULL) == 0 && pthread_detach(thread) == 0);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void watchdog_arm(const char *what, double seconds)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_thread);
    current_call = what;
    allowed_seconds = seconds;
    calls++;
}

void watchdog_disarm(void)
{
    calls++;
}
