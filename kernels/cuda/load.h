/* Finds and opens the CUDA plug-in. This is the program's side, so it needs no toolkit and no driver. */
#pragma once

#include <limits.h>

#include "kernels/cuda/plugin.h"

#define CUDA_PLUGIN_VARIABLE "TRIREME_CUDA_PLUGIN"

/* The file that the variable names, or else the one beside the executable. */
bool cuda_plugin_locate(char path[PATH_MAX], struct error *error);

/* Whether this host has an NVIDIA GPU, even one whose driver or libraries do not load. */
bool cuda_host_has_gpu(void);

/* Opens that file. It stays open. */
const struct cuda_plugin *cuda_plugin_load(struct error *error);

/* Loads the plug-in and probes the GPUs in a child process, so that the caller never holds CUDA. */
bool cuda_plugin_probe(struct cuda_devices *devices, struct error *error);
