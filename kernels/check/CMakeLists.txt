trireme_library(check SOURCES attention.c latent.c mixture.c recurrence.c rows.c sparse.c streams.c trial.c weights.c
    LINKS trireme_cpu)
