trireme_library(tools
    SOURCES argument_types.c awaited.c call_writer.c derive.c detect.c formats.c literal.c parser.c pattern.c
        reasoning.c reply_items.c sample_turn.c syntax.c tagged_value.c thinking_budget.c
    LINKS trireme_base trireme_jinja trireme_tokenizer)
