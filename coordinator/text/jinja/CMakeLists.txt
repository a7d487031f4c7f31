pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)

foreach(name deepseek_common deepseek_v32 deepseek_v4)
    set(source ${CMAKE_CURRENT_SOURCE_DIR}/templates/${name}.jinja)
    set(embedded ${CMAKE_CURRENT_BINARY_DIR}/template_${name}.c)
    add_custom_command(OUTPUT ${embedded}
        COMMAND ${CMAKE_COMMAND} -DFILE=${source} -DNAME=template_${name} -DOUTPUT=${embedded}
                -P ${PROJECT_SOURCE_DIR}/cmake/EmbedFile.cmake
        DEPENDS ${source} ${PROJECT_SOURCE_DIR}/cmake/EmbedFile.cmake)
    list(APPEND embedded_templates ${embedded})
endforeach()

trireme_library(jinja
    SOURCES ${embedded_templates} built_in_templates.c
            access.c analyze.c builtin.c case.c chat_template.c context.c evaluate.c execute.c
            filters_scalar.c filters_sequence.c format.c globals.c jinja.c kimi_tools.c lexer.c loop.c
            methods.c operators.c parse_expression.c parse_statement.c predicates.c print.c text.c value.c
    LINKS trireme_base trireme_tokenizer PkgConfig::UTF8PROC)
