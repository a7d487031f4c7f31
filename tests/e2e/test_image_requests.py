"""The ways in which a request may bring images, and those in which it may not."""

import base64
import json
import socket

import numpy as np
import pytest
import tritonclient.http as triton
from PIL import Image

import image_models
from image_models import chat, edge, encode, image_part, noise
from serving import Command, Server

CHAT = "/v1/chat/completions"
WIDE, TALL = noise(70, 30), noise(20, 50)
JPEG = encode(noise(64, 64), "JPEG")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return image_models.write_model(tmp_path_factory.mktemp("idefics3"))


@pytest.fixture(scope="module")
def viewer(model):
    limits = ("--limit-mm-per-prompt", '{"image": 6, "video": 0}', "--max-image-pixels", 50_000)
    with Server(model, *limits, "--served-model-name", "viewer") as running:
        yield running


def bare(picture):
    return base64.b64encode(encode(picture)).decode()


def url(picture):
    return image_part(picture)["image_url"]["url"]


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def answer(server, messages, **fields):
    body = {"messages": messages, "max_tokens": 8, "temperature": 0, "return_details": True}
    reply = server.post(CHAT, body | fields)
    return reply["prompt_token_ids"], reply["choices"][0]["message"]["content"], reply.get("images_size")


def test_openais_client_streams_an_answer(viewer):
    messages = chat([WIDE, "What is it?"])
    messages[0]["content"][0]["image_url"]["detail"] = "low"
    stream = viewer.client.chat.completions.create(
        model="viewer", messages=messages, max_tokens=8, temperature=0, stream=True
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == answer(viewer, messages)[1]


def test_every_spelling_is_the_same_image(viewer):
    expected = answer(viewer, chat([WIDE, "Hi"]))
    assert expected[2] == [[70, 30]]
    for part in [
        {"type": "image_url", "image_url": url(WIDE)},
        {"type": "image_url", "image_url": {"url": url(WIDE).replace("image/png", "IMAGE/JPEG;name=x")}},
        {"type": "image_url", "image_url": {"prompt_image_base64": bare(WIDE)}},
        {"type": "image", "image": base64.encodebytes(encode(WIDE)).decode()},
        {
            "type": "image",
            "url": base64.urlsafe_b64encode(encode(WIDE, "WEBP", lossless=True)).decode().rstrip("="),
        },
    ]:
        assert answer(viewer, user(part, {"type": "text", "text": "Hi"})) == expected


def test_agents_images_are_those_of_a_chat(viewer):
    def counts(picture):
        parts = [{"type": "input_text", "text": "What?"}, {"type": "input_image", "image_url": url(picture)}]
        source = {"type": "base64", "media_type": "image/png", "data": bare(picture)}
        blocks = [{"type": "text", "text": "What?"}, {"type": "image", "source": source}]
        greedy = {"max_tokens": 8, "temperature": 0}
        response = viewer.post("/v1/responses", {"input": user(*parts)} | greedy)
        message = viewer.post("/v1/messages", {"messages": user(*blocks)} | greedy)
        counted = viewer.post("/v1/messages/count_tokens", {"messages": user(*blocks)})
        assert response["usage"]["input_tokens"] == counted["input_tokens"]
        assert response["output"][0]["content"][0]["text"] == message["content"][0]["text"]
        return counted["input_tokens"], message["content"][0]["text"]

    for picture in WIDE, TALL:
        tokens, text, _ = answer(viewer, user({"type": "text", "text": "What?"}, image_part(picture)))
        assert counts(picture) == (len(tokens), text)


def test_ms_swifts_images_go_to_their_tags_or_first(viewer):
    expected = answer(viewer, chat([WIDE, "Hi"], ["Yes?"], ["And ", TALL, "?"]))
    assert expected[2] == [[70, 30], [20, 50]]
    for first in ("<image>Hi", "Hi"):
        turns = zip(("user", "assistant", "user"), (first, "Yes?", "And <image>?"), strict=True)
        request = {"messages": [{"role": role, "content": text} for role, text in turns]}
        request["images"] = [bare(WIDE), url(TALL)]
        assert answer(viewer, **request) == expected
    config = {"max_tokens": 8, "temperature": 0, "return_details": True}
    (reply,) = viewer.post("/infer/", {"infer_requests": [request], "request_config": config})
    assert (reply["choices"][0]["message"]["content"], reply["images_size"]) == expected[1:]


def test_sizes_are_upright_and_only_given_on_request(viewer):
    tags = Image.Exif()
    tags[0x0112] = 6
    turned = answer(viewer, chat([encode(WIDE, exif=tags)]))
    assert turned == answer(viewer, chat([WIDE.transpose(Image.Transpose.ROTATE_270)]))
    assert turned[2] == [[30, 70]]
    assert "images_size" not in viewer.post(CHAT, {"messages": chat([WIDE]), "max_tokens": 1})


def test_kserves_images_go_with_the_prompt(viewer):
    values = {
        "prompt": "And this?",
        "prompt_images": json.dumps([bare(TALL)]),
        "chat_history": json.dumps(chat([WIDE, "Hi"], ["Yes?"])),
    }
    tensors = [triton.InferInput(name, [1], "BYTES") for name in values]
    for tensor, value in zip(tensors, values.values(), strict=True):
        tensor.set_data_from_numpy(np.array([value], object))
    client = triton.InferenceServerClient(f"127.0.0.1:{viewer.port}")
    result = client.infer("viewer", tensors, parameters={"max_new_tokens": 8, "temperature": 0})
    client.close()
    expected = answer(viewer, chat([WIDE, "Hi"], ["Yes?"], [TALL, "And this?"]))
    assert result.as_numpy("text")[0, 0].decode() == expected[1]


def test_tokenize_gives_the_prompt_that_a_chat_gets(viewer):
    body = {"messages": chat([WIDE, "Hi"], ["It is"]), "mm_processor_kwargs": edge(60)}
    body["continue_final_message"] = True
    tokens = viewer.post("/tokenize", body)["tokens"]
    assert tokens == answer(viewer, **body)[0] and bytes(tokens[-5:]) == b"It is"
    assert tokens.count(image_models.IMAGE_TOKEN) == 3 * image_models.ROWS_PER_TILE


def test_a_template_for_text_gets_placeholders(model):
    with Server(model, "--chat-template", "{{ messages[0].content + '!' }}") as server:
        tokens = answer(server, chat(["A", WIDE]), mm_processor_kwargs=edge(44))[0]
        text = server.post("/detokenize", {"tokens": tokens})["prompt"]
    fence = "<fake_token_around_image>"
    assert text == f"A\n{fence}<global-img>{'<image>' * image_models.ROWS_PER_TILE}{fence}!"


def with_source(source):
    return {"messages": user({"type": "image_url", "image_url": {"url": source}})}


def refusal(server, body, path=CHAT):
    status, text = server.request("POST", path, body)
    assert status == 400, text
    return json.loads(text)["message"]


def test_no_url_is_fetched_and_no_file_opened(viewer, tmp_path):
    WIDE.save(path := tmp_path / "picture.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for source in (
            f"http://127.0.0.1:{listener.getsockname()[1]}/a.png",
            str(path),
            path.as_uri(),
            "",
            "abcd",
        ):
            assert "as a data URL" in refusal(viewer, with_source(source))
            assert "as a data URL" in refusal(viewer, {"messages": chat(["Hi"]), "images": [source]})
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def huge_jpeg():
    size = JPEG.index(b"\xff\xc0") + 5
    return JPEG[:size] + (60_000).to_bytes(2) * 2 + JPEG[size + 4 :]


HI = {"messages": chat([WIDE, "Hi"])}
BAD_REQUESTS = {
    "truncated": (
        {"messages": chat([WIDE, JPEG[:-200]])},
        "image 2 of 2: the JPEG file is broken or truncated",
    ),
    "no header": ({"messages": chat([encode(WIDE)[:20]])}, "messages[0]: the PNG file is broken"),
    "gif": ({"messages": chat([encode(WIDE, "GIF")])}, "not a JPEG, PNG or WebP"),
    "empty": (with_source("data:image/png;base64,"), "0 bytes"),
    "not base64": (with_source("data:image/png;base64,%%%"), "not valid base64"),
    "percent-encoded": (with_source("data:image/png,%89PNG"), "must be in base64"),
    "no string": (with_source(7), "must be a string"),
    "no source": ({"messages": user({"type": "image_url"})}, "must be a string"),
    "huge": ({"messages": chat([huge_jpeg()])}, "60000 x 60000"),
    "large together": ({"messages": chat([noise(200, 130)] * 2)}, "--max-image-pixels"),
    "too many": ({"messages": chat([TALL] * 7)}, "more than 6 images"),
    "too long": ({"messages": chat([JPEG] * 6)}, "maximum context length"),
    "both ways": (HI | {"images": [bare(TALL)]}, "both in images and in the messages"),
    "a tag too many": ({"messages": chat([WIDE, "<image>"])}, "<image> stands 2 times"),
    "cut": (HI | {"truncate_prompt_tokens": 40}, "truncate_prompt_tokens"),
    "video": ({"messages": user({"type": "video_url"})}, "only text and images"),
    "unknown setting": (HI | {"mm_processor_kwargs": {"fps": 2}}, "fps is not a setting"),
    "too fine": (HI | {"mm_processor_kwargs": edge(10**6)}, "longest_edge"),
    "other tiles": (HI | {"mm_processor_kwargs": {"max_image_size": {"longest_edge": 88}}}, "max_image_size"),
    "no deviation": (HI | {"mm_processor_kwargs": {"image_std": [1, 0, 1]}}, "image_std"),
}


@pytest.mark.parametrize("name", BAD_REQUESTS)
def test_a_bad_request_is_told_why(viewer, name):
    body, reason = BAD_REQUESTS[name]
    assert reason in refusal(viewer, body)
    assert answer(viewer, **HI)[2] == [[70, 30]]


def test_waiting_images_take_bounded_memory(model, tmp_path):
    room = ("--max-image-memory", 15 * 3 * image_models.TILE**2)
    request = {"messages": chat([JPEG]), "max_tokens": 2}  # ten tiles
    with Server(model, *room) as server:
        assert "--max-image-memory" in refusal(server, {"messages": chat([JPEG, JPEG])})
        first, second = server.post("/infer/", {"infer_requests": [request] * 2})
        assert first["choices"] and "try again" in second["message"]
        assert server.post(CHAT, request)["choices"]

    (tmp_path / "in").write_text((json.dumps(request) + "\n") * 12)
    Command(
        "run-batch", model, *room, "--device", "cpu", "-i", tmp_path / "in", "-o", tmp_path / "out"
    ).result()
    lines = (tmp_path / "out").read_text().splitlines()
    assert len(lines) == 12 and all('"choices"' in line for line in lines)


def test_only_a_chat_with_a_tower_takes_images(server, viewer):
    assert "takes only text" in refusal(server, HI)
    assert "takes only text" in refusal(server, {"messages": chat(["Hi"]), "images": [bare(WIDE)]})
    assert "/v1/chat/completions" in refusal(
        viewer, {"prompt": "Hi", "images": [bare(WIDE)]}, "/v1/completions"
    )


@pytest.mark.parametrize(
    ("changes", "options", "reason"),
    [
        ({}, ("--mm-processor-kwargs", '{"size": 512}'), "--mm-processor-kwargs: size must be an object"),
        ({}, ("--limit-mm-per-prompt", '{"image": -1}'), "--limit-mm-per-prompt"),
        ({"scale_factor": 4}, (), "scale_factor"),
        ({"scale_factor": 3}, (), "modality_projection.proj.weight has shape [96, 480]"),
    ],
)
def test_a_bad_start_is_told_why(tmp_path, changes, options, reason):
    folder = image_models.write_model(tmp_path, **changes)
    assert reason in Command("serve", folder, "--port", 0, "--device", "cpu", *options).refusal()
