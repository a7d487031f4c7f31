/* `trireme doctor --report`: copies standard output into a file, including what the ranks print through
 * mpirun. */
#pragma once

#include <pthread.h>
#include <stdio.h>

#include "base/error.h"

struct doctor_report {
    const char *path;
    FILE *file;
    int terminal; /* what standard output was */
    int pipe;
    pthread_t copier;
};

bool doctor_report_start(struct doctor_report *report, const char *path, struct error *error);
/* Returns once every process that shares standard output has closed it. */
bool doctor_report_finish(struct doctor_report *report, struct error *error);
