trireme_library(api
    SOURCES api.c openai.c openai_reply.c openai_request.c prompt.c status.c tokens.c
    LINKS trireme_common trireme_engine trireme_http trireme_text)
