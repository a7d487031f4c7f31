add_executable(kernel_bench kernel_bench.c attention_cases.c latent_cases.c sparse_cases.c limits.c mixture_cases.c
    recurrence_cases.c row_cases.c)
target_link_libraries(kernel_bench PRIVATE trireme_shard_serve)

add_executable(all_reduce_bench all_reduce_bench.c)
target_link_libraries(all_reduce_bench PRIVATE trireme_host)

add_executable(perplexity perplexity.c)
target_link_libraries(perplexity PRIVATE trireme_launcher)

set_target_properties(kernel_bench all_reduce_bench perplexity PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/benchmarks)
