/* Unasked, Open MPI binds each of one or two ranks to a single core, which all its threads would share. */
#pragma once

#include <stdint.h>

/* Lets the calling thread run wherever mpirun may, unless the user chose a binding or a mapping. `ranks` is
 * the size of the job. For after MPI_Init. */
void binding_undo_default(int32_t ranks);
