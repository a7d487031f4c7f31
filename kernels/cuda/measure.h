/* The members of `struct cuda_plugin` that only `trireme doctor` and the benchmarks call. */
#pragma once

#include "kernels/cuda/plugin.h"

struct backend *cuda_create_without(const struct backend_options *options, const char *names,
                                    struct error *error);
void cuda_write_versions(char *text, size_t size);
void cuda_write_topology(struct backend *backend, char *text, size_t size);
const struct cuda_checks *cuda_list_checks(struct backend *backend);
double cuda_copy_bandwidth(struct backend *backend, void *target, const void *source, size_t bytes);
bool cuda_time_sum(struct backend *backend, size_t count, double *seconds, struct error *error);
