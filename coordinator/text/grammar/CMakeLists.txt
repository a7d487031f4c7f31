pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)

trireme_library(grammar
    SOURCES call_rules.c charset.c clause.c clause_read.c clause_values.c compiler.c dfa.c dfa_texts.c
            ebnf.c ebnf_recursion.c ebnf_terminals.c interner.c json_arguments.c json_array.c json_object.c
            json_rules.c machine.c matcher.c negation.c network.c numerals.c pattern_rules.c
            regex.c regex_parse.c repeats.c reply_rules.c
            scalars.c spelling.c vocabulary.c written_names.c
    LINKS trireme_base trireme_tokenizer trireme_tools PkgConfig::UTF8PROC)
