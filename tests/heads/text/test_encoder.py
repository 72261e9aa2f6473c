"""Loading encoders, and encoding in chunks."""

import json
import shutil
import sys
from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pytest
import torch

from kgtrain import KgtrainError
from kgtrain.heads.text import encoder as chunks
from kgtrain.heads.text.encoder import Encoder, Tuner, encoded
from tests.heads.text.support import WORDS


def texts_of(count):
    random = np.random.default_rng(0)
    return pa.array([" ".join(random.choice(WORDS, random.integers(1, 9))) for _ in range(count)])


def tuned(folder, has_dropout=False):
    encoder = Encoder.named(str(folder))
    encoder.model.double().train(has_dropout)
    for weight in encoder.tunable():
        weight.requires_grad_()
    return encoder


def loss_of(features):
    return torch.nn.functional.cross_entropy(features[:5] @ features[5:].T / 8, torch.arange(5))


def gradients_of(encoder):
    return torch.cat([each.grad.ravel() for each in encoder.tunable() if each.grad is not None])


def chunked(encoder, size, count=11):
    tuner = Tuner(encoder, size, False, lambda: None)
    loss_of(
        tuner.features(encoder.tokens(texts_of(count), 16), np.random.default_rng(0))
    ).backward()
    tuner.backward()
    return gradients_of(encoder)


@pytest.mark.parametrize("size", [0, 1, 4, 50])
def test_chunks_give_the_gradients_of_one_pass(encoder, size):
    whole = tuned(encoder)
    loss_of(whole.features(whole.tokens(texts_of(11), 16))).backward()
    assert gradients_of(whole).abs().max() > 1e-3
    torch.testing.assert_close(
        chunked(tuned(encoder), size), gradients_of(whole), atol=1e-12, rtol=0
    )


def test_dropout_is_replayed(encoder, monkeypatch):
    state = torch.get_rng_state()
    replayed = chunked(tuned(encoder, has_dropout=True), 4)
    assert torch.equal(state, torch.get_rng_state())
    assert not torch.allclose(replayed, chunked(tuned(encoder), 4), atol=1e-4)
    by_length, seeded, calls = chunks.by_length, chunks._seeded, iter(range(99))
    monkeypatch.setattr(chunks, "by_length", lambda tokens, _, place: by_length(tokens, 4, place))
    kept = chunked(tuned(encoder, has_dropout=True), 0)  # the same chunks, with their graphs
    torch.testing.assert_close(replayed, kept, atol=1e-12, rtol=0)
    monkeypatch.setattr(
        chunks, "_seeded", lambda *a: seeded(*a) if next(calls) < 3 else nullcontext()
    )
    assert not torch.allclose(chunked(tuned(encoder, has_dropout=True), 4), kept, atol=1e-4)


def test_the_activations_that_are_held_do_not_grow_with_the_batch(encoder):
    def peak(size, count):
        held = [0]

        class Saved:
            def __init__(self, tensor):
                self.tensor = tensor.detach()
                held.append(held[-1] + tensor.nbytes)

            def __del__(self):
                held.append(held[-1] - self.tensor.nbytes)

        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            chunked(tuned(encoder), size, count)
        return max(held)

    assert peak(8, 256) < 1.2 * peak(8, 32) < peak(0, 256) / 10


def test_a_text_has_the_same_features_beside_any_others(encoder):
    own = Encoder.named(str(encoder))
    tokens = own.tokens(pa.array([*texts_of(9).to_pylist(), "", "鍵 🔑", "key " * 10**6]), 16)
    alone = torch.cat([own.features(row[None]) for row in tokens])
    torch.testing.assert_close(encoded(own, tokens, bfloat16=False), alone)
    assert (tokens[-1] >= 0).all()


def test_batch_normalisation_is_refused(encoder):
    own = Encoder.named(str(encoder))
    own.model.pooler.activation = torch.nn.BatchNorm1d(4)
    with pytest.raises(KgtrainError, match="batch normalisation"):
        own.tunable()


def edited(encoder, folder, **values):
    shutil.copytree(encoder, folder)
    for name in ("config.json", "tokenizer_config.json"):
        config = json.loads((folder / name).read_text())
        (folder / name).write_text(json.dumps(config | values))
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    return str(folder)


def test_no_code_of_a_model_is_run(encoder, tmp_path):
    classes = {
        "AutoConfig": "own.Config",
        "AutoModel": "own.Model",
        "AutoTokenizer": ["own.T", None],
    }
    known = Encoder.named(edited(encoder, tmp_path / "a", auto_map=classes))
    assert type(known.model).__name__ == "BertModel"
    with pytest.raises(KgtrainError, match="own code is never run"):
        Encoder.named(edited(encoder, tmp_path / "b", auto_map=classes, model_type="own"))
    assert not [*tmp_path.glob("*/ran")]


@pytest.mark.parametrize("name", ["pytorch_model.bin", "adapter_model.bin"])
def test_no_pickle_is_read(encoder, tmp_path, name):
    named = {"transformers_weights": name} if name.startswith("adapter") else {}
    folder = edited(encoder, tmp_path / "a", **named)
    torch.save(Encoder.named(str(encoder)).model.state_dict(), f"{folder}/{name}")
    (tmp_path / "a/model.safetensors").unlink()
    with pytest.raises(KgtrainError, match=r"model\.safetensors"):
        Encoder.named(folder)


@pytest.mark.parametrize(
    ("lost", "cause"),
    [("config.json", "no config.json"), ("tokenizer*", "tokenizer"), ("model.*", "safetensors")],
)
def test_a_folder_that_lacks_a_part_says_so(encoder, tmp_path, lost, cause):
    shutil.copytree(encoder, tmp_path / "a", ignore=shutil.ignore_patterns(lost))
    with pytest.raises(KgtrainError, match=f"cannot load the encoder .*{cause}.*Give --encoder"):
        Encoder.named(str(tmp_path / "a"))


def test_a_missing_extra_or_model_says_what_to_do(cli, train, monkeypatch):
    line = f"{train} --objective retrieval --output run"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "Give --encoder the name" in cli.refusal(line, "--encoder", "nobody/nothing")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install transformers" in cli.refusal(line)
