/* A process that the coordinator started to run a group of shards. It leads a process group of its own. */
#pragma once

#include <event2/event.h>
#include <sys/types.h>

struct job_process {
    pid_t pid;
    int exit_descriptor; /* readable once it has ended */
};

struct job;

/* `on_end` runs once, from the loop, and may destroy the job. */
struct job *job_watch(struct event_base *loop, struct job_process process, void (*on_end)(void *context),
                      void *context);
/* Asks it to end, and soon after uses force. */
void job_end(struct job *job);
/* The same, unless it ends by itself soon. An mpirun that has lost a rank does, and a signal meanwhile can
 * crash it before it has removed its shared memory. */
void job_await_end(struct job *job);
/* Returns once it has ended. It gets `seconds` to do so unasked. */
void job_destroy(struct job *job, double seconds);
