add_subdirectory(grammar)
add_subdirectory(jinja)
add_subdirectory(tokenizer)
add_subdirectory(tools)

trireme_library(text SOURCES bad_words.c stop.c LINKS trireme_base trireme_grammar trireme_jinja trireme_tokenizer trireme_tools)
