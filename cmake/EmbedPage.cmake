# Run as a script: writes OUTPUT, a C file with the status page's markup, style and script. Each is the FILES of
# one suffix, joined in their order.

string(REPEAT "0x..," 24 row)
set(code "#include \"coordinator/telemetry/page.h\"\n")
foreach(suffix html css js)
    set(bytes "")
    foreach(source IN LISTS FILES)
        if(source MATCHES "\\.${suffix}$")
            file(READ ${source} part HEX)
            string(APPEND bytes ${part})
        endif()
    endforeach()
    string(REGEX REPLACE "(..)" "0x\\1," bytes "${bytes}")
    string(REGEX REPLACE "(${row})" "\\1\n" bytes "${bytes}")
    string(APPEND code "\nconst unsigned char page_${suffix}[] = {\n${bytes}0};\n")
endforeach()
file(WRITE ${OUTPUT} "${code}")
