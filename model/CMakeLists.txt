pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)

trireme_library(model
    SOURCES blocks/attention.c blocks/compressed.c blocks/experts.c blocks/indexer.c blocks/kind.c blocks/latent.c
            blocks/mlp.c blocks/recurrent.c blocks/sparse.c
            families/expert_readers.c families/layers.c families/readers.c families/rope_reader.c
            families/tower_reader.c
            families/bert.c families/deepseek.c families/deepseek_v4.c
            families/gemma.c families/gemma4.c families/glm.c families/gpt2.c families/gpt_oss.c
            families/granite.c families/idefics3.c families/llama.c families/llama4.c families/mimo.c
            families/minimax.c families/mistral.c families/nemotron.c families/olmo.c families/phi3.c
            families/qwen.c families/qwen_hybrid.c families/qwen_vision.c families/qwen_vl.c
            cache_groups.c cache_spec.c drafter.c drafter_config.c ending.c entry_pages.c generation_config.c
            generation_rules.c layout.c lister.c
            model_config.c partition.c quantization_config.c same_model.c rope_frequencies.c slice.c stack_spec.c tower.c
            tasks/detect.c tasks/pooler_flag.c tasks/sentence_modules.c tasks/settings.c tasks/traits.c
    LINKS trireme_base PkgConfig::PCRE2)
