# Run as a script: writes OUTPUT, a C file in which NAME is the bytes of FILE and NAME_size is their number.

file(READ ${FILE} bytes HEX)
string(REPEAT "0x..," 24 row)
string(REGEX REPLACE "(..)" "0x\\1," bytes "${bytes}")
string(REGEX REPLACE "(${row})" "\\1\n" bytes "${bytes}")
file(WRITE ${OUTPUT} "#include <stddef.h>\n\nconst unsigned char ${NAME}[] = {\n${bytes}};\n"
                     "const size_t ${NAME}_size = sizeof ${NAME};\n")
