trireme_library(tools SOURCES parser.c reasoning.c syntax.c thinking_budget.c
    LINKS trireme_base trireme_jinja trireme_tokenizer)
