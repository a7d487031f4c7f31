pkg_check_modules(ONIGURUMA REQUIRED IMPORTED_TARGET oniguruma)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)

trireme_library(tokenizer
    SOURCES added_tokens.c bpe.c characters.c charsmap.c chunks.c class_steps.c classes.c component.c
            detokenizer.c framing.c kimi.c normalizer.c older_files.c pair_map.c post_processor.c
            pre_tokenizer.c rank_file.c settings.c text_pattern.c token_table.c tokenizer.c unigram.c
            word_model.c wordpiece.c
    LINKS trireme_base PkgConfig::ONIGURUMA PkgConfig::UTF8PROC)
