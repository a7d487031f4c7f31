pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)

trireme_library(model
    SOURCES blocks/attention.c blocks/experts.c blocks/kind.c blocks/mlp.c
            families/bert.c families/gemma.c families/gpt2.c families/granite.c families/idefics3.c families/layers.c
            families/llama.c families/mistral.c families/phi3.c families/qwen.c families/readers.c
            families/rope_reader.c
            cache_groups.c cache_spec.c ending.c generation_config.c generation_rules.c layout.c lister.c
            model_config.c partition.c quantization_config.c rope_frequencies.c slice.c stack_spec.c tower.c
            tasks/detect.c tasks/pooler_flag.c tasks/sentence_modules.c tasks/settings.c tasks/traits.c
    LINKS trireme_base PkgConfig::PCRE2)
