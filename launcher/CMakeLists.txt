trireme_library(launcher
    SOURCES batch.c batch_input.c batch_output.c bench.c bench_options.c doctor.c hostfile.c mpirun.c
            option_parser.c options.c own_server.c plan.c serve.c
    LINKS trireme_coordinator trireme_load trireme_planner trireme_shard)

add_executable(trireme main.c)
target_link_libraries(trireme PRIVATE trireme_launcher)
set_target_properties(trireme PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
