pkg_check_modules(ONIGURUMA REQUIRED IMPORTED_TARGET oniguruma)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)

# Debian's Oniguruma exports its own regcomp and regexec, whose flags and structures differ from the C library's.
# Unless the C library is loaded first, UCX and other plug-ins of MPI would call those.
set_property(TARGET PkgConfig::ONIGURUMA PROPERTY INTERFACE_LINK_LIBRARIES c ${ONIGURUMA_LINK_LIBRARIES})

trireme_library(tokenizer
    SOURCES added_tokens.c bpe.c characters.c charsmap.c chunks.c class_steps.c classes.c component.c
            detokenizer.c framing.c kimi.c normalizer.c older_files.c pair_map.c post_processor.c
            pre_tokenizer.c rank_file.c settings.c text_pattern.c token_table.c tokenizer.c unigram.c
            word_model.c wordpiece.c
    LINKS trireme_base PkgConfig::ONIGURUMA PkgConfig::UTF8PROC)
