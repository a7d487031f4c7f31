# What `cmake --install` and `cpack` lay out. Every path is relative, so the tree works under any prefix.

# The program looks for the plug-in beside itself, so both lie in a private folder, and bin/ has a link.
install(TARGETS trireme DESTINATION lib/trireme)
file(CREATE_LINK ../lib/trireme/trireme ${CMAKE_CURRENT_BINARY_DIR}/trireme SYMBOLIC)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/trireme DESTINATION bin)
# Libraries from outside the system's folders, such as a cluster's own MPI, are found where the build found them.
set_target_properties(trireme PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
if(TARGET trireme_cuda)
    install(TARGETS trireme_cuda DESTINATION lib/trireme)
    set_target_properties(trireme_cuda PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()

if(NOT CMAKE_CROSSCOMPILING)
    add_custom_command(OUTPUT trireme.1.gz
        COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/write-manual.sh $<TARGET_FILE:trireme> trireme.1.gz
        DEPENDS trireme write-manual.sh trireme.1.in)
    add_custom_target(manual ALL DEPENDS trireme.1.gz)
    install(FILES ${CMAKE_CURRENT_BINARY_DIR}/trireme.1.gz DESTINATION share/man/man1)
endif()
install(FILES completion.sh DESTINATION share/bash-completion/completions RENAME trireme)
install(FILES trireme.service DESTINATION lib/systemd/system)
install(FILES ../README.md ../CHANGELOG.md DESTINATION share/doc/trireme)
install(DIRECTORY ../docs DESTINATION share/doc/trireme)

set(CPACK_GENERATOR DEB TXZ)
set(CPACK_SOURCE_GENERATOR "")
set(CPACK_PACKAGE_FILE_NAME trireme-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT "The Trireme maintainers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "LLM inference server that splits a model over any number of devices")
set(CPACK_PACKAGE_DESCRIPTION "Serves Hugging Face models over HTTP, on CPUs or NVIDIA GPUs, on one host or many.
GPUs need NVIDIA's driver, cuBLASLt and NCCL, which are not included.")
set(CPACK_STRIP_FILES ON)
set(CPACK_THREADS 0)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_COMPRESSION_TYPE xz)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA
    ${CMAKE_CURRENT_SOURCE_DIR}/debian/postinst ${CMAKE_CURRENT_SOURCE_DIR}/debian/prerm)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
set(CPACK_TRIREME_PROGRAM ${PROJECT_BINARY_DIR}/trireme)
set(CPACK_PROJECT_CONFIG_FILE ${CMAKE_CURRENT_SOURCE_DIR}/Dependencies.cmake)
set(CPACK_VERBATIM_VARIABLES ON)
include(CPack)
