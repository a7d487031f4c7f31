add_executable(gpu_kernels kernel_times.c kernel_values.c layer_inputs.c layer_times.c layer_work.c sparse_work.c)
target_link_libraries(gpu_kernels PRIVATE trireme_cpu trireme_cuda_load)

add_executable(gpu_paths path_model.c path_times.c)
target_link_libraries(gpu_paths PRIVATE trireme_cuda_load trireme_host)
