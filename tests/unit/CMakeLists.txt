pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

# trireme_unit_test(NAME library...) builds test_NAME.c and registers it with CTest.
function(trireme_unit_test name)
    add_executable(test_${name} test_${name}.c)
    target_link_libraries(test_${name} PRIVATE PkgConfig::CMOCKA ${ARGN})
    add_test(NAME ${name} COMMAND test_${name})
endfunction()

add_subdirectory(conformance)

trireme_unit_test(dtype trireme_common)
trireme_unit_test(generation trireme_engine trireme_shard)
trireme_unit_test(json trireme_common)
trireme_unit_test(partition trireme_shard)
trireme_unit_test(quantize trireme_common)
trireme_unit_test(reply_parser trireme_tools)
trireme_unit_test(scheduler trireme_schedule trireme_shard)
trireme_unit_test(stop trireme_text)
trireme_unit_test(tokenizer trireme_tokenizer)

add_executable(run_grammar run_grammar.c)
target_link_libraries(run_grammar PRIVATE trireme_grammar)
add_executable(run_tokenizer run_tokenizer.c)
target_link_libraries(run_tokenizer PRIVATE trireme_tokenizer)
trireme_unit_test(jinja trireme_jinja)
target_compile_definitions(test_jinja PRIVATE JINJA_GOLDEN="${PROJECT_SOURCE_DIR}/tests/reference/golden/jinja.jsonl")
add_executable(render_template render_template.c)
target_link_libraries(render_template PRIVATE trireme_jinja)
