trireme_library(schedule SOURCES page_pool.c scheduler.c LINKS trireme_common trireme_link)
