pkg_check_modules(SSL REQUIRED IMPORTED_TARGET openssl)

trireme_library(http
    SOURCES access.c budget.c channel.c connection.c connection_output.c dispatch.c exchange.c handshakers.c
            listener.c page_rules.c record.c request.c senders.c server.c turns.c
    LINKS trireme_base PkgConfig::LIBEVENT PkgConfig::SSL)
