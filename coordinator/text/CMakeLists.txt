add_subdirectory(jinja)
add_subdirectory(tokenizer)

trireme_library(text SOURCES stop.c LINKS trireme_common trireme_jinja trireme_tokenizer)
