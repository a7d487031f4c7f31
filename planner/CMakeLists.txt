trireme_library(planner SOURCES estimate.c hardware.c planner.c report.c speed.c LINKS trireme_shard)
target_sources(trireme_shard PRIVATE ${PROJECT_SOURCE_DIR}/shard/footprint.c)
