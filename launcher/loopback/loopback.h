/* Keeps the sockets of an mpirun on loopback. */
#pragma once

#include <stdbool.h>

/* For a process that is about to execute mpirun. False, with errno set, on failure. */
bool loopback_confine_mpirun(void);
