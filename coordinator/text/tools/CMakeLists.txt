trireme_library(tools SOURCES parser.c syntax.c LINKS trireme_common trireme_jinja trireme_tokenizer)
