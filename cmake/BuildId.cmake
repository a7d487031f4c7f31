# Run as a script: writes OUTPUT, a C file whose `link_build_id` is a hash of the files listed in SOURCES_FILE.
# Two hosts that build the same sources get the same id, whatever their folders and compilers.

file(STRINGS ${SOURCES_FILE} sources)
set(hashes "")
foreach(source IN LISTS sources)
    file(SHA256 ${source} hash)
    string(APPEND hashes ${hash})
endforeach()
string(SHA256 hash "${hashes}")
string(SUBSTRING ${hash} 0 15 id)
file(WRITE ${OUTPUT} "#include \"comm/link/link.h\"\n\nconst char link_build_id[LINK_BUILD_ID_BYTES] = \"${id}\";\n")
