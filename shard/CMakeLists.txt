add_subdirectory(adapters)
add_subdirectory(load)
add_subdirectory(models)
add_subdirectory(serve)
