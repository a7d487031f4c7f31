/* Private folders for the files of an mpirun on this host. Its ranks remove them as soon as they have started
 * (comm/host/job_files.h). Until then a process stands by to do so, should the job be killed first. */
#pragma once

/* For a process that is about to execute mpirun: makes the folders, and names them in its environment.
 * `job_ended` becomes readable when that process has ended. Where a folder cannot be made, Open MPI uses its
 * usual place. */
void job_folders_prepare(int job_ended);
