/* Starts one of Open MPI's programs as a child. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "coordinator/cluster/job.h"

/* Runs in the child, and returns only on failure, with errno set. `ended` becomes readable when the child has
 * ended. */
typedef void (*child_function)(const void *context, int ended);

/* The child leads its own process group, and gets SIGTERM when this process ends. It belongs to no job that
 * this process may be a task of. False, with errno set, unless `execute` has executed a program. */
bool child_start(child_function execute, const void *context, struct job_process *process);

/* For a `child_function`: adds a library, given by its bytes, to LD_PRELOAD. Such libraries are embedded in
 * the program, so a copy or an upgrade cannot separate the two. False with errno set. */
bool child_preload(const unsigned char *library, size_t size);
/* For a `child_function`: removes the variables whose names start so. */
void child_forget_variables(const char *start);
