/* Finds and opens the CUDA plug-in. This is the program's side, so it needs no toolkit and no driver. */
#pragma once

#include "kernels/cuda/plugin.h"

/* Opens the file that TRIREME_CUDA_PLUGIN names, or else the one beside the executable. It stays open. */
const struct cuda_plugin *cuda_plugin_load(struct error *error);

/* Loads the plug-in and probes the GPUs in a child process, so that the caller never holds CUDA. */
bool cuda_plugin_probe(struct cuda_devices *devices, struct error *error);
