trireme_library(check SOURCES attention.c rows.c trial.c weights.c LINKS trireme_cpu)
