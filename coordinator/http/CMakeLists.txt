trireme_library(http SOURCES exchange.c server.c LINKS trireme_common PkgConfig::LIBEVENT)
