/* By default, Open MPI binds each rank of a one- or two-rank job to a single core, which all of that rank's
 * threads would share. */
#pragma once

#include <stdint.h>

/* Lets the calling thread run wherever mpirun may, unless the user chose a binding or a mapping. `ranks` is
 * the size of the job. For after MPI_Init. Collective, since only a rank on mpirun's own host may know. */
void binding_undo_default(int32_t ranks);
