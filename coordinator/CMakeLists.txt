pkg_check_modules(LIBEVENT REQUIRED IMPORTED_TARGET libevent)

add_subdirectory(api)
add_subdirectory(cluster)
add_subdirectory(engine)
add_subdirectory(http)
add_subdirectory(image)
add_subdirectory(schedule)
add_subdirectory(telemetry)
add_subdirectory(text)

trireme_library(coordinator
    SOURCES adapters.c announce.c coordinator.c offload_settings.c drafter_choice.c
            speculative_config.c task_text.c
    LINKS trireme_api trireme_hub)
