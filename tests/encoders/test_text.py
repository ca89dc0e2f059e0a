"""Tests of a tiny text tower against torch, and of the real tower against recorded values."""

import hashlib
import json
import logging
from dataclasses import replace

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save

from handful.encoders import text, towers
from handful.encoders.text import SIGLIP2_TEXT, TextEncoder
from handful.encoders.text_tokens import TextTooLong, Vocabulary
from handful.encoders.weights import get_manual_weights_path
from handful.utils.errors import InputError
from handful.zero_shot.text_embedding import embed_descriptions

WIDTH = 128
DEPTH = 2
WORDS = ["<pad>", "<eos>", "?", "a", "red", "hat", "<"]
SPECIAL = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
TOKENIZER = json.dumps(
    {
        "version": "1.0",
        "added_tokens": [{"id": 1, "content": "<eos>", "special": True, **SPECIAL}],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": "WordLevel",
            "vocab": {word: index for index, word in enumerate(WORDS)},
            "unk_token": "?",
        },
    }
).encode()


def create_tower_weights():
    """Return random weights under SigLIP's parameter names, without the `text_model.` prefix."""
    shapes = {"final_layer_norm": (WIDTH,), "head": (WIDTH, WIDTH)}
    for index in range(DEPTH):
        block = {
            "layer_norm1": (WIDTH,),
            "layer_norm2": (WIDTH,),
            "mlp.fc1": (256, WIDTH),
            "mlp.fc2": (WIDTH, 256),
            **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")},
        }
        shapes |= {f"encoder.layers.{index}.{name}": shape for name, shape in block.items()}
    generator = np.random.default_rng(0)
    arrays = {
        "embeddings.token_embedding.weight": generator.normal(size=(len(WORDS), WIDTH)),
        "embeddings.position_embedding.weight": generator.normal(size=(64, WIDTH)),
    }
    for name, shape in shapes.items():
        arrays[f"{name}.weight"] = generator.normal(1 if "norm" in name else 0, 0.1, shape)
        arrays[f"{name}.bias"] = generator.normal(0, 0.1, shape[0])
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def run_torch_reference(token_ids):
    """Return the embeddings that torch's layers compute with `create_tower_weights()`."""
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    weights = {name: torch.from_numpy(array) for name, array in create_tower_weights().items()}
    layer_names = {
        "norm1": "layer_norm1",
        "norm2": "layer_norm2",
        "linear1": "mlp.fc1",
        "linear2": "mlp.fc2",
        "self_attn.out_proj": "self_attn.out_proj",
    }
    options = {"layer_norm_eps": 1e-6, "batch_first": True, "norm_first": True}
    block = torch.nn.TransformerEncoderLayer(WIDTH, 2, 256, 0, torch.nn.GELU("tanh"), **options)
    x = weights["embeddings.token_embedding.weight"][torch.from_numpy(token_ids)]
    x = x + weights["embeddings.position_embedding.weight"]
    for index in range(DEPTH):
        prefix = f"encoder.layers.{index}"
        state = {}
        for parameter in ("weight", "bias"):
            for torch_name, name in layer_names.items():
                state[f"{torch_name}.{parameter}"] = weights[f"{prefix}.{name}.{parameter}"]
            state[f"self_attn.in_proj_{parameter}"] = torch.cat(
                [weights[f"{prefix}.self_attn.{name}_proj.{parameter}"] for name in "qkv"]
            )
        block.load_state_dict(state)
        x = block(x).detach()
    gain = weights["final_layer_norm.weight"]
    x = functional.layer_norm(x[:, -1], (WIDTH,), gain, weights["final_layer_norm.bias"], 1e-6)
    return functional.normalize(functional.linear(x, weights["head.weight"], weights["head.bias"]))


@pytest.fixture
def text_encoder(hub):
    """A tiny text encoder, with its weights on disk and its vocabulary on the mock Hub."""
    content = save({f"text_model.{name}": array for name, array in create_tower_weights().items()})
    prefixes = ("text_model.",)
    header, start, stop = towers._locate_tower(lambda start, stop: [content[start:stop]], prefixes)
    digest = hashlib.sha256(header + content[start:stop]).hexdigest()
    tower = towers.Tower("the tower", "maker/model", "c" * 40, prefixes, len(content), digest)
    get_manual_weights_path("model").parent.mkdir()
    get_manual_weights_path("model").write_bytes(content)
    hub.content = TOKENIZER
    vocabulary = Vocabulary(tower, len(TOKENIZER), hashlib.sha256(TOKENIZER).hexdigest())
    return TextEncoder(vocabulary, WIDTH, DEPTH)


def test_text_tower_matches_torch_reference(text_encoder):
    ids = np.zeros((3, 64), np.int64)
    ids[0, :3] = [3, 4, 5]
    ids[1, 0] = 5
    ids[2] = 4
    actual = text_encoder.encode(["A  RED hat", "hat", "red " * 64])
    np.testing.assert_allclose(actual, run_torch_reference(ids), atol=1e-5)


def test_text_embeddings_do_not_depend_on_batch(text_encoder):
    texts = ["a " * count + "hat" for count in range(40)]
    np.testing.assert_allclose(
        text_encoder.encode(texts)[[39, 0]],
        text_encoder.encode([texts[39], texts[0]], use_cache=False),
        atol=1e-5,
    )


def test_non_utf8_text_is_encoded_with_replacement_characters(text_encoder):
    name = b"red h\xe4t".decode(errors="surrogateescape")
    np.testing.assert_equal(
        text_encoder.encode([name]), text_encoder.encode(["red h?t"], use_cache=False)
    )


def test_special_token_in_text_is_not_parsed(text_encoder):
    assert WORDS.index("<eos>") not in text_encoder.vocabulary.tokenize_texts(["a <eos> hat"])


def test_cached_texts_do_not_load_tower(text_encoder, hub):
    first = text_encoder.encode(["a hat", "red"])
    get_manual_weights_path("model").write_bytes(b"gone")
    np.testing.assert_equal(text_encoder.encode(["red", "a hat", "red"]), first[[1, 0, 1]])
    with pytest.raises(InputError, match="is damaged"):
        text_encoder.encode(["red"], use_cache=False)


def test_overlong_text_is_rejected_before_tower_download(text_encoder, hub, monkeypatch):
    text_encoder.encode(["hat"])
    get_manual_weights_path("model").unlink()
    with pytest.raises(TextTooLong) as error_info:
        text_encoder.encode(["hat", "red", "red " * 65])
    assert error_info.value.index == 2
    monkeypatch.setattr(text, "SIGLIP2_TEXT", text_encoder)
    with pytest.raises(InputError, match="description of 'scarf' is too long"):
        embed_descriptions({"hat": "", "scarf": "red " * 100, "tie": ""})
    assert not any(path.endswith(".safetensors") for path in hub.paths)


def test_vocabulary_is_downloaded_once_from_pinned_revision(text_encoder, hub, caplog):
    with caplog.at_level(logging.INFO, "handful"):
        for words in ("hat", "red"):
            text_encoder.encode([words])
    assert caplog.text.count(" MB), once.") == 1
    assert set(hub.paths) == {f"/maker/model/resolve/{'c' * 40}/tokenizer.json"}


def test_offline_error_names_manual_vocabulary_path(text_encoder, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"resolve/c+/tokenizer\.json\nelsewhere") as error_info:
        text_encoder.encode(["hat"])
    manual_path = get_manual_weights_path("model").with_name("model.tokenizer.json")
    assert str(error_info.value).endswith(str(manual_path))
    manual_path.write_bytes(TOKENIZER)
    assert text_encoder.encode(["hat"]).shape == (1, WIDTH)


def test_vocabulary_with_wrong_checksum_is_rejected(text_encoder):
    with pytest.raises(InputError, match="its checksum differs"):
        replace(text_encoder.vocabulary, sha256="0" * 64).tokenize_texts(["hat"])


def test_real_text_tower_matches_transformers(real_data):
    """Compare the first values of each vector with `SiglipTextModel` of transformers 5.27."""
    expected = {
        "this is a photo of mountain lion.": [-0.00596, 0.01689, 0.01296, -0.02112],
        "Ein Foto von Schuhen": [-0.00744, 0.01220, -0.00303, -0.00932],
        "一顶帽子": [0.01842, -0.01764, 0.02059, -0.01545],
    }
    actual = SIGLIP2_TEXT.encode(list(expected))[:, :4]
    np.testing.assert_allclose(actual, list(expected.values()), atol=2e-5)
