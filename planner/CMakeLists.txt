trireme_library(planner
    SOURCES estimate.c footprint.c gpu_fit.c hardware.c planner.c report.c speed.c
    LINKS trireme_model trireme_shard_serve)
