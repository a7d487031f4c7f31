pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)

trireme_library(jinja
    SOURCES access.c analyze.c builtin.c case.c chat_template.c context.c evaluate.c execute.c
            filters_scalar.c filters_sequence.c format.c globals.c jinja.c kimi_tools.c lexer.c loop.c
            methods.c operators.c parse_expression.c parse_statement.c predicates.c print.c text.c value.c
    LINKS trireme_base trireme_tokenizer PkgConfig::UTF8PROC)
