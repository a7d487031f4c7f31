pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)

trireme_library(checkpoint
    SOURCES adapter_config.c checkpoint.c fingerprint.c module_formats.c quantized_module.c quantized_nf4.c
            quantized_read.c quantized_scales.c quantized_stack.c quantized_tensor.c safetensors.c
    LINKS trireme_base trireme_model PkgConfig::PCRE2)
set_source_files_properties(fingerprint.c PROPERTIES COMPILE_OPTIONS -O3)
