pkg_check_modules(CURL REQUIRED IMPORTED_TARGET libcurl)
pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)

trireme_library(hub
    SOURCES base.c cache.c client.c download.c draft.c environment.c hub.c listing.c pieces.c progress.c session.c
    LINKS trireme_base trireme_checkpoint PkgConfig::CURL PkgConfig::CRYPTO)
