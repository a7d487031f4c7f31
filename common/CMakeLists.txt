pkg_check_modules(CJSON REQUIRED IMPORTED_TARGET libcjson)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)

trireme_library(common
    SOURCES activity.c buffer.c collectives.c dtype.c error.c file.c generation_config.c json.c json_write.c
            layout.c log.c log_queue.c machine.c memory.c model_config.c progress.c quantization_config.c utf8.c wait.c
            families/bert.c families/idefics3.c
            families/gemma.c families/gpt2.c families/llama.c families/mistral.c families/phi3.c families/qwen.c
            families/readers.c families/rope_reader.c
            adapter_config.c base64.c fingerprint.c safetensors.c
            tasks/detect.c tasks/pooler_flag.c tasks/sentence_modules.c tasks/settings.c
    LINKS PkgConfig::PCRE2 PkgConfig::CJSON Threads::Threads m)
set_source_files_properties(dtype.c PROPERTIES COMPILE_OPTIONS -ftree-vectorize)
set_source_files_properties(fingerprint.c PROPERTIES COMPILE_OPTIONS -O3)
