trireme_library(planner
    SOURCES attention.c estimate.c gpu_fit.c hardware.c planner.c report.c speed.c
    LINKS trireme_cuda_load trireme_shard_memory)
