# Named mpirun, in a folder of its own, so that `trireme serve` starts it when that folder leads PATH.
add_executable(idle_shard idle_shard.c)
target_link_libraries(idle_shard PRIVATE trireme_link)
set_target_properties(idle_shard PROPERTIES
    OUTPUT_NAME mpirun RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/benchmarks/idle_shard)
