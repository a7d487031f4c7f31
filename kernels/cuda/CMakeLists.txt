trireme_library(cuda_load SOURCES load.c LINKS trireme_base ${CMAKE_DL_LIBS})

if(NOT TRIREME_HAS_CUDA)
    return()
endif()

# The C side is compiled once, for the plug-in and for the host harness alike.
trireme_library(cuda_backend OPEN
    SOURCES attention.c attention_plan.c backend.c exchange.c exchange_check.c graphs.c head_operations.c latent.c
            linear.c linear_blas.c linear_plans.c linear_quantized.c lora.c measure.c memory.c moves.c mixture.c operations.c
            plugin.c recurrence.c rounding_check.c sampling.c sparse.c start_check.c start_check_wanted.c status.c
            step_input.c steps.c team.c variants.c weights.c
    LINKS trireme_check trireme_base trireme_nccl)

set(attention_kernels attention_decode.cu attention_general.cu attention_merge.cu attention_prefill.cu
    attention_whole.cu indexer_scores.cu indexer_select.cu latent_absorbed.cu latent_expanded.cu latent_products.cu
    sparse_attention.cu team_exchange.cu)
set(recurrence_kernels recurrence_chunked.cu recurrence_factors.cu recurrence_finish.cu recurrence_stepwise.cu)
set(kernels ${attention_kernels} ${recurrence_kernels} check_kernels.cu eight_bit.cu expert_linear.cu expert_routing.cu
    expert_rows.cu heads.cu latent_rows.cu lora.cu ordered.cu page_copy.cu pipelined_linear.cu pooling.cu quantize.cu
    rope.cu row_scaling.cu rows.cu sampling_choose.cu sampling_summarize.cu thin_linear.cu
    entry_rows.cu streams.cu)
set(TRIREME_CUDA_KERNELS ${kernels} PARENT_SCOPE)
set(TRIREME_CUDA_LINK_OPTIONS LINKER:--undefined=trireme_cuda_plugin,--exclude-libs=libcudart_static.a)
set(TRIREME_CUDA_LINK_OPTIONS ${TRIREME_CUDA_LINK_OPTIONS} PARENT_SCOPE)

if(NOT TRIREME_HAS_CUDA_PLUGIN)
    return()
endif()

add_library(trireme_cuda MODULE ${kernels} $<TARGET_OBJECTS:trireme_nccl>)
target_link_libraries(trireme_cuda PRIVATE trireme_cuda_backend CUDA::cublasLt NCCL::nccl)
target_link_options(trireme_cuda PRIVATE ${TRIREME_CUDA_LINK_OPTIONS} LINKER:--no-undefined)
target_compile_options(trireme_cuda PRIVATE -lineinfo)
set_target_properties(trireme_cuda PROPERTIES
    CUDA_STANDARD 17
    CUDA_VISIBILITY_PRESET hidden
    CUDA_RUNTIME_LIBRARY Static
    EXPORT_COMPILE_COMMANDS OFF # clang-tidy reads the kernels as the host harness compiles them
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

set_source_files_properties(quantize.cu PROPERTIES COMPILE_OPTIONS --fmad=false)

# A register spill, or an array that falls to local memory, would cost attention much of its speed.
set_source_files_properties(${attention_kernels} PROPERTIES
    COMPILE_OPTIONS "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage")
if(TRIREME_WERROR)
    target_compile_options(trireme_cuda PRIVATE -Werror=all-warnings -Xptxas=--warning-as-error)
endif()
