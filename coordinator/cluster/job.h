/* A process (an mpirun) that the coordinator started to run a group of shards. It leads its own process
 * group. */
#pragma once

#include <event2/event.h>
#include <sys/types.h>

struct job_process {
    pid_t pid;
    int exit_descriptor; /* becomes readable when the process has ended */
};

struct job;

/* `on_end` runs once, from the loop, and may destroy the job. */
struct job *job_watch(struct event_base *loop, struct job_process process, void (*on_end)(void *context),
                      void *context);
/* Asks the process to end, and kills it soon after. */
void job_end(struct job *job);
/* Like `job_end`, after a short wait for the process to end by itself. An mpirun that has lost a rank does
 * so, and a signal meanwhile can crash it before it has removed its shared memory. */
void job_await_end(struct job *job);
/* Returns once the process has ended. It gets `seconds` to do so before it is signalled. */
void job_destroy(struct job *job, double seconds);
