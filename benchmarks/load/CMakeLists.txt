pkg_check_modules(CURL REQUIRED IMPORTED_TARGET libcurl)

trireme_library(load
    SOURCES arrivals.c bench.c conditions.c dataset.c driver.c report_html.c report_json.c report_text.c
            settings.c stream.c summary.c target.c words.c workload.c
    LINKS trireme_base PkgConfig::CURL)
