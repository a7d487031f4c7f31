trireme_library(http SOURCES exchange.c record.c server.c LINKS trireme_common PkgConfig::LIBEVENT)
