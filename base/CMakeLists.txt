pkg_check_modules(CJSON REQUIRED IMPORTED_TARGET libcjson)

trireme_library(base
    SOURCES activity.c base64.c buffer.c error.c file.c host.c json.c json_write.c log.c log_format.c
            log_queue.c machine.c memory.c progress.c types/collectives.c types/dtype.c utf8.c wait.c
    LINKS PkgConfig::CJSON Threads::Threads m)
set_source_files_properties(types/dtype.c PROPERTIES COMPILE_OPTIONS -ftree-vectorize)
