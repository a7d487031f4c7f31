# Plug-ins with one fault planted in each, for the tests to catch. Each is the harness
# plug-in with one source file of kernels/cuda/ compiled again, after one replacement in that file or a header.

function(plant_fault name unit changed sound faulty)
    set(sources ${PROJECT_SOURCE_DIR}/kernels/cuda)
    set(folder ${CMAKE_CURRENT_BINARY_DIR}/faults/${name})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources}/${changed})
    file(READ ${sources}/${changed} text)
    string(FIND "${text}" "${sound}" place)
    if(place EQUAL -1)
        message(FATAL_ERROR "The planted fault ${name} needs \"${sound}\" in ${changed}; update faults.cmake")
    endif()
    string(REPLACE "${sound}" "${faulty}" text "${text}")
    file(WRITE ${folder}/changed.txt "${text}")
    configure_file(${folder}/changed.txt ${folder}/kernels/cuda/${changed} COPYONLY)
    if(NOT unit STREQUAL changed)
        configure_file(${sources}/${unit} ${folder}/kernels/cuda/${unit} COPYONLY)
    endif()

    harness_plugin(fault_${name} ${folder}/kernels/cuda/${unit})
    target_include_directories(fault_${name} BEFORE PRIVATE ${folder})
    if(unit MATCHES "\\.cu$")
        compile_kernels_for_host(fault_${name} ${folder}/kernels/cuda/${unit})
    endif()
endfunction()

plant_fault(missing_barrier rows.cu device.cuh
    "__syncthreads(); /* every warp's value is there */" "")
plant_fault(wrong_fragment thin_linear.cu thin_linear.cu
    "{top[i].x, bottom[i].x, top[i].y, bottom[i].y}" "{top[i].x, top[i].y, bottom[i].x, bottom[i].y}")
plant_fault(overrun sampling.c sampling.c
    "cuda_scratch(cuda, slots, sizeof(int32_t))" "cuda_scratch(cuda, slots - 1, sizeof(int32_t))")
plant_fault(stale_pointer graphs.c graphs.c
    "    cuda->graphs.forward(cuda->graphs.model"
    "    cudaMemcpyAsync(cuda->step_input, cuda->buffers[0].input, 16, cudaMemcpyHostToDevice, cuda->stream);\n    cuda->graphs.forward(cuda->graphs.model")
plant_fault(skipped_collective exchange.c exchange.c
    "shards->count == 1 || count == 0" "shards->count == 1 || count == 0 || shards->rank == 1")

# These give wrong values and break no rule, so only the start-up check stands between them and a user.
plant_fault(decode_attention attention_decode.cu attention_decode.cu
    "total += weight * shared.total[warp][query];" "total += shared.total[warp][query];")
plant_fault(split_attention attention_merge.cu attention_merge.cu
    "return top + log2f(warp_reduce<WARP>(total, add()));" "return top + log2f(total);")
plant_fault(prefill_attention attention_prefill.cu attention_prefill.cu
    "= last_key_of(call.held, position);" "= last_key_of(call.held, position + 1);")
plant_fault(pipelined_product pipelined_linear.cu pipelined_tile.cuh
    "group > 0 && group * 8 >= rows" "group > 0 && group * 8 >= MIN(rows, 16)")
plant_fault(fused_rounding rows.cu rows.cu
    "round_row<WIDTH>(call.rounded, call.out, call.dtype, row" "round_row<WIDTH>(call.rounded, call.in, call.dtype, row")
plant_fault(chunked_recurrence recurrence_factors.cu recurrence_factors.cu
    "likeness[i] * decay * mine.strengths[later];" "likeness[i] * mine.strengths[later];")
plant_fault(latent_attention latent_absorbed.cu latent_absorbed.cu
    "(row < 8 ? last_seen[0] : last_seen[1])" "(row < 8 ? last_seen[1] : last_seen[0])")
plant_fault(head_product latent_products.cu latent_products.cu
    "head * product.head_lines + product.lines.first" "head * product.head_lines")
plant_fault(expanded_latents latent_expanded.cu latent_expanded.cu "if (piece.keys.first > 0)" "if (piece.keys.first < 0)")
plant_fault(rope rope.cu rope.cu "second * cosine + first * sine" "second * cosine - first * sine")
plant_fault(indexer_scores indexer_scores.cu indexer_scores.cu "weights[i / 4][i % 2]" "weights[i / 4][0]")
plant_fault(sparse_attention sparse_attention.cu sparse_attention.cu "first_key + key >= count" "first_key + key > count")
