/* The files of an Open MPI job: its session folder, and a segment of shared memory for each rank. Open MPI
 * removes them when the job ends in good order. The ranks need them only to start, so they remove them then,
 * and no later kill can leave any behind. */
#pragma once

/* How the name of a folder begins that the launcher made to hold one job's files. It goes with them. */
#define JOB_FOLDER_PREFIX "trireme-job-"

/* For every rank, once all ranks of its host have returned from MPI_Init. */
void job_files_remove(void);

/* Removes a folder and all that it holds. It follows no link. */
void job_files_remove_folder(const char *path);
