trireme_library(planner SOURCES estimate.c hardware.c planner.c report.c speed.c LINKS trireme_shard)
