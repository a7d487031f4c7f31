pkg_check_modules(YAML REQUIRED IMPORTED_TARGET yaml-0.1)

add_subdirectory(preloaded)

trireme_library(launcher
    SOURCES batch.c batch_adapters.c batch_identity.c batch_input.c batch_line.c batch_output.c batch_resume.c
            bench.c bench_options.c config_file.c doctor.c doctor_checks.c doctor_report.c hostfile.c
            job_folders.c keys.c mpirun.c option_parser.c options.c own_server.c plan.c program.c serve.c
            server_description.c vllm_flags.c
            child.c nodes/agent.c nodes/daemon.c nodes/node.c nodes/node_options.c
    LINKS trireme_coordinator trireme_load trireme_planner trireme_preloaded trireme_shard_serve PkgConfig::YAML)

add_executable(trireme main.c)
target_link_libraries(trireme PRIVATE trireme_launcher)
set_target_properties(trireme PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
