trireme_library(link SOURCES link.c plan.c socket.c LINKS trireme_common)
