#include "coordinator/cluster/job.h"

#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"

#define SECONDS_BEFORE_ASKING 0.5
#define SECONDS_BEFORE_FORCE 1.0

struct job {
    struct job_process process;
    struct event *on_exit;
    struct event *patience;
    struct event *force;
    bool asked; /* SIGTERM has been sent; a second would keep mpirun from cleaning up */
    void (*on_end)(void *context);
    void *context;
};

static void on_exit_of(evutil_socket_t unused, short events, void *argument)
{
    (void)unused, (void)events;
    const struct job *job = argument;
    job->on_end(job->context);
}

static void use_force(evutil_socket_t unused, short events, void *job)
{
    (void)unused, (void)events;
    kill(-((const struct job *)job)->process.pid, SIGKILL);
}

static void lose_patience(evutil_socket_t unused, short events, void *job)
{
    (void)unused, (void)events;
    job_end(job);
}

struct job *job_watch(struct event_base *loop, struct job_process process, void (*on_end)(void *context),
                      void *context)
{
    struct job *job = memory_new(1, sizeof *job);
    *job = (struct job){.process = process,
                        .on_exit = event_new(loop, process.exit_descriptor, EV_READ, on_exit_of, job),
                        .patience = evtimer_new(loop, lose_patience, job),
                        .force = evtimer_new(loop, use_force, job),
                        .on_end = on_end,
                        .context = context};
    CHECK(job->on_exit && job->patience && job->force && event_add(job->on_exit, NULL) == 0);
    return job;
}

void job_end(struct job *job)
{
    if (job->asked)
        return;
    job->asked = true;
    kill(job->process.pid, SIGTERM);
    struct timeval wait = clock_timeval(SECONDS_BEFORE_FORCE);
    event_add(job->force, &wait);
}

void job_await_end(struct job *job)
{
    struct timeval wait = clock_timeval(SECONDS_BEFORE_ASKING);
    event_add(job->patience, &wait);
}

static bool ends_within(const struct job *job, double seconds)
{
    return poll(&(struct pollfd){.fd = job->process.exit_descriptor, .events = POLLIN}, 1,
                (int)(1000 * seconds)) > 0;
}

void job_destroy(struct job *job, double seconds)
{
    if (!ends_within(job, seconds)) {
        job_end(job);
        ends_within(job, SECONDS_BEFORE_FORCE);
    }
    /* Until the process is waited for, its pid cannot be reused. Its process group may still hold an ssh. */
    use_force(-1, 0, job);
    waitpid(job->process.pid, NULL, 0);
    event_free(job->on_exit);
    event_free(job->patience);
    event_free(job->force);
    close(job->process.exit_descriptor);
    free(job);
}
