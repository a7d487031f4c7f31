pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)
pkg_check_modules(CURL REQUIRED IMPORTED_TARGET libcurl)

set(page_files page.html page.css format.js server.js plot.js figures.js shards.js modes.js chat.js main.js)
list(TRANSFORM page_files PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/page/)
add_custom_command(OUTPUT page_text.c
    COMMAND ${CMAKE_COMMAND} "-DFILES=${page_files}" -DOUTPUT=page_text.c -P ${PROJECT_SOURCE_DIR}/cmake/EmbedPage.cmake
    DEPENDS ${page_files} ${PROJECT_SOURCE_DIR}/cmake/EmbedPage.cmake
    VERBATIM)

trireme_library(telemetry
    SOURCES exposition.c metrics.c page.c statistics.c summary_log.c telemetry.c
            traces/context.c traces/exporter.c traces/otlp.c traces/settings.c traces/tracer.c
            ${CMAKE_CURRENT_BINARY_DIR}/page_text.c
    LINKS trireme_base trireme_engine trireme_http PkgConfig::CRYPTO PkgConfig::CURL)
