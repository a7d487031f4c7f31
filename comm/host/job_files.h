/* The files of an Open MPI job: its session folder, and a segment of shared memory for each rank. Open MPI
 * removes them when the job ends in good order. The ranks need them only to start, so they remove them then,
 * and no later kill can leave any behind. */
#pragma once

/* The name prefix of a folder that the launcher made for one job's files. The folder is removed with them. */
#define JOB_FOLDER_PREFIX "trireme-job-"

/* For every rank, once all ranks of its host have returned from MPI_Init. */
void job_files_remove(void);

/* Removes a folder and all that it holds. It follows no link. */
void job_files_remove_folder(const char *path);
