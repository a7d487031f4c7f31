trireme_library(api
    SOURCES api.c call.c chat_message.c fields.c huggingface.c kserve.c kserve_status.c kserve_tensors.c
        openai.c openai_logprobs.c openai_reply.c output_format.c prompt.c report.c request.c routes.c status.c
        task.c tgi_tokens.c tokens.c
        adapter_routes.c model_choice.c openpipe.c
    LINKS trireme_common trireme_engine trireme_http trireme_telemetry trireme_text)
