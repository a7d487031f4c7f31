# CPack reads this before each package. Its own search for the .deb's dependencies would add those of the CUDA
# plug-in, and the package must install without them.

if(CPACK_GENERATOR STREQUAL "DEB")
    set(scratch ${CPACK_PACKAGE_DIRECTORY}/_CPack_Packages/dependencies)
    file(WRITE ${scratch}/debian/control "")
    execute_process(COMMAND dpkg-shlibdeps -O --warnings=0 --ignore-missing-info ${CPACK_TRIREME_PROGRAM}
        WORKING_DIRECTORY ${scratch} OUTPUT_VARIABLE libraries OUTPUT_STRIP_TRAILING_WHITESPACE
        ERROR_VARIABLE complaint RESULT_VARIABLE status)
    if(NOT status EQUAL 0)
        message(FATAL_ERROR "A .deb needs dpkg-shlibdeps, which failed (${status}): ${complaint}"
                            "`cpack -G TXZ` makes only the tarball.")
    endif()
    string(REPLACE "shlibs:Depends=" "" libraries "${libraries}")
    set(CPACK_DEBIAN_PACKAGE_DEPENDS "${libraries}, openmpi-bin, ca-certificates")
endif()
