pkg_check_modules(CJSON REQUIRED IMPORTED_TARGET libcjson)

trireme_library(common
    SOURCES buffer.c collectives.c dtype.c error.c file.c json.c json_write.c log.c memory.c utf8.c
    LINKS PkgConfig::CJSON Threads::Threads m)
