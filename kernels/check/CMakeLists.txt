trireme_library(check SOURCES attention.c latent.c mixture.c recurrence.c rows.c trial.c weights.c LINKS trireme_cpu)
