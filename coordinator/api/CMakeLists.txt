pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)

trireme_library(api
    SOURCES api.c call.c chat_message.c fields.c huggingface.c kserve.c kserve_status.c kserve_tensors.c
        openai.c openai_logprobs.c openai_reply.c output_format.c prediction.c prompt.c report.c request.c routes.c status.c
        chat_fit.c chat_probe.c chat_prompt.c chat_rewrites.c
        answer_form.c conversation.c history_rewrites.c infill.c item_stream.c openai_chat.c
        anthropic.c anthropic_chat.c anthropic_reply.c
        response_store.c responses.c responses_input.c responses_reply.c responses_tools.c
        image_rules.c message_content.c prompt_images.c
        inference.c tgi_tokens.c token_generate.c tokens.c
        admin_control.c admin_info.c admin_query.c admin_weights.c
        adapter_routes.c model_choice.c openpipe.c
        ability.c pooled/fields.c pooled/inputs.c pooled/outputs.c pooled/pipelines.c pooled/scores.c
        pooled/swift.c pooled/vectors.c
    LINKS PkgConfig::CRYPTO trireme_base trireme_engine trireme_http trireme_image trireme_telemetry trireme_text)
