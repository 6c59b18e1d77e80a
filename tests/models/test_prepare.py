"""Getting a GGUF file: from the hub or from disk, once, and never half of one."""

import json
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from fallback_ladder.models import ModelError, ModelSpec, prepare
from fallback_ladder.models.convert import convert
from fallback_ladder.models.header import read_header
from fallback_ladder.models.source import HubModel, locate
from support.checkpoints import edit_json, write_checkpoint

from .processes import is_gone, ladder_model, until


def stored(store):
    return [file for file in store.glob("*") if file.suffix != ".lock"]


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, fallback_ladder.models; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "gguf", "huggingface_hub", "xllamacpp"} & set(loaded)


def test_two_processes_download_and_convert_once_and_later_starts_call_nobody(hub, tmp_path, store, serve, capfd):
    hub.publish("acme/tiny", write_checkpoint(tmp_path / "tiny", shards=2))
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(prepare, [ModelSpec("acme/tiny")] * 2)
    assert stored(store) == [first] == [second]
    assert capfd.readouterr().err.count("Quantizing acme/tiny to q8_0") == 1
    assert sorted(hub.downloads()) == sorted(hub.repos["acme/tiny"])
    # With telemetry on, the hub's client adds the machine's libraries and tools after these.
    assert all(agent.split("; ")[-1].startswith("python/") for _, _, agent in hub.requests)

    hub.requests.clear()
    assert serve("acme/tiny").get("/v1/models").json()["data"][0]["id"] == "acme/tiny"
    assert hub.requests == []


def test_a_downloaded_checkpoint_converts_again_without_the_hub(hub, checkpoint):
    hub.publish("acme/tiny", checkpoint)
    path = prepare(ModelSpec("acme/tiny"))
    whole = path.read_bytes()
    path.write_bytes(whole[:-100])
    hub.shutdown()
    hub.server_close()
    assert prepare(ModelSpec("acme/tiny")).read_bytes() == whole
    with pytest.raises(ModelError, match=r"Cannot download acme/other: .*Check the connection"):
        prepare(ModelSpec("acme/other"))


def test_gguf_on_the_hub_is_picked_by_name_or_by_quantization(hub, tiny_gguf, serve):
    names = ["tiny-Q8_0.gguf", "tiny-Q4_0.gguf", "tiny-Q4_0_4_8.gguf", "mmproj-Q4_0.gguf", "more/tiny-Q5_K_M.gguf"]
    hub.repos["acme/tiny-GGUF"] = dict.fromkeys(names, tiny_gguf.read_bytes())
    assert prepare(ModelSpec("acme/tiny-GGUF", "q4_0")).read_bytes() == tiny_gguf.read_bytes()
    assert hub.downloads() == ["tiny-Q4_0.gguf"]

    name = "acme/tiny-GGUF/more/tiny-Q5_K_M.gguf"
    prepare(ModelSpec(name))
    hub.requests.clear()
    assert serve(name).get("/v1/models").json()["data"][0]["id"] == name
    assert hub.requests == []


@pytest.mark.parametrize(
    ("model", "files", "message"),
    [
        ("acme/absent", [], "no such repository.*HF_TOKEN"),
        ("acme/tiny/absent.gguf", [], "no such file"),
        ("acme/tiny", ["pytorch_model.bin"], "neither a safetensors checkpoint nor a GGUF"),
        ("acme/tiny", ["a-Q5_K_M.gguf"], "no q8_0 files.*acme/tiny/a-Q5_K_M.gguf"),
        ("acme/tiny", ["a-Q8_0.gguf", "b-Q8_0.gguf"], "several q8_0 files"),
        ("acme/tiny", ["a-Q8_0-00001-of-00002.gguf", "a-Q8_0-00002-of-00002.gguf"], "split model"),
        ("acme/tiny", ["a-Q8_0.gguf"], "not a GGUF file"),
    ],
)
def test_what_the_hub_cannot_supply_is_explained(hub, store, model, files, message):
    hub.repos["acme/tiny"] = dict.fromkeys(files, b"<html>")
    with pytest.raises(ModelError, match=message):
        prepare(ModelSpec(model))
    assert stored(store) == []


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub, tmp_path):
    hub.publish("acme/tiny", write_checkpoint(tmp_path / "tiny", architectures=["GPT2LMHeadModel"]))
    with pytest.raises(ModelError, match=r"GPT2LMHeadModel.*ready-made GGUF"):
        prepare(ModelSpec("acme/tiny"))
    assert hub.downloads() == ["config.json"]


def test_a_download_whose_parent_is_killed_ends_and_leaves_no_model(hub, checkpoint, store, tmp_path):
    hub.publish("acme/tiny", checkpoint)
    hub.stall = True
    with ladder_model("quantize", "acme/tiny") as command:
        assert hub.stalled.wait(120)
        (worker,) = psutil.Process(command.pid).children()
        command.kill()
        until(lambda: is_gone(worker))
    assert stored(store) == []
    assert not list(tmp_path.glob("hf/**/*.safetensors"))

    hub.stall = False
    read_header(prepare(ModelSpec("acme/tiny")))
    assert not list(tmp_path.glob("hf/**/*.incomplete"))


def test_a_killed_conversion_leaves_no_model(tmp_path, store):
    folder = write_checkpoint(tmp_path / "deep", num_hidden_layers=300)
    with ladder_model("quantize", folder) as command:
        (partial,) = until(lambda: stored(store))
        psutil.Process(command.pid).children()[0].kill()
        assert command.wait() == 1
        assert "signal 9" in command.stderr.read()
    assert not list(store.glob("*.gguf"))
    with pytest.raises(ModelError):
        read_header(partial)


def test_what_a_killed_conversion_left_is_removed_by_the_next(checkpoint, store):
    path = prepare(ModelSpec(str(checkpoint)))
    path.rename(f"{path}.0badf00d.partial")
    assert [prepare(ModelSpec(str(checkpoint)))] == stored(store)


def test_a_worker_that_has_replied_exits_quietly_when_told_to(checkpoint, tmp_path, monkeypatch, capfd):
    (tmp_path / "sitecustomize.py").write_text("import atexit, time; atexit.register(time.sleep, 0.5)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    prepare(ModelSpec(str(checkpoint)))
    assert capfd.readouterr().err == "Quantizing tiny to q8_0\n"


def test_a_conversion_that_runs_out_of_room_leaves_nothing(checkpoint, store):
    limit = (50_000, 50_000)
    with ladder_model(
        "quantize", checkpoint, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    ) as run:
        assert run.wait() == 1
        assert "Check that the disk has space" in run.stderr.read()
    assert stored(store) == []


def test_an_edited_checkpoint_converts_again(checkpoint):
    assert read_header(prepare(ModelSpec(str(checkpoint)))).context_tokens == 1024
    edit_json(checkpoint / "config.json", max_position_embeddings=512)
    assert read_header(prepare(ModelSpec(str(checkpoint)))).context_tokens == 512


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def tokenizer(**changes):
    return lambda folder: edit_json(folder / "tokenizer.json", **changes)


def tensor(name, values):
    return lambda folder: save_file(
        load_file(folder / "model.safetensors") | {name: values}, folder / "model.safetensors"
    )


def halve(name):
    return lambda folder: (folder / name).write_bytes((whole := (folder / name).read_bytes())[: len(whole) // 2])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (config(architectures=["Qwen2ForCausalLM"]), "architecture is Qwen2ForCausalLM"),
        (config(rope_scaling={"type": "yarn"}), "yarn rope scaling"),
        (config(hidden_act="gelu"), "activation is gelu"),
        (config(quantization_config={"bits": 4}), "sets quantization_config"),
        (config(num_key_value_heads=4), "k_proj.weight of shape"),
        (config(num_hidden_layers=3), "absent"),
        (config(hidden_size=None), "missing or bad value"),
        (config(vocab_size=100), "tokenizer has 259 tokens"),
        (tokenizer(pre_tokenizer={"type": "Metaspace"}), "its tokenizer is not"),
        (tokenizer(normalizer={"type": "NFC"}), "its tokenizer is not"),
        (tensor("model.layers.0.self_attn.q_proj.bias", np.zeros(128, np.float32)), "q_proj.bias"),
        (tensor("model.norm.weight", np.zeros(64, np.int8)), "stored as I8"),
        (tensor("model.norm.weight", np.full(64, np.nan, np.float32)), "NaN"),
        (halve("model.safetensors"), "model.safetensors is truncated"),
        (halve("tokenizer.json"), "tokenizer.json is damaged"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
    ],
)
def test_a_checkpoint_that_would_convert_wrongly_is_refused(checkpoint, tmp_path, spoil, message):
    spoil(checkpoint)
    with pytest.raises(ModelError, match=message):
        convert(checkpoint, tmp_path / "out.gguf", "tiny", "q8_0")


def test_rope_settings_are_read_from_newer_configs_too(checkpoint, tmp_path):
    convert(checkpoint, tmp_path / "old.gguf", "tiny", "q8_0")
    settings = json.loads((checkpoint / "config.json").read_bytes())
    settings["rope_parameters"] = {"rope_type": "default", "rope_theta": settings.pop("rope_theta")}
    (checkpoint / "config.json").write_text(json.dumps(settings))
    convert(checkpoint, tmp_path / "new.gguf", "tiny", "q8_0")
    assert (tmp_path / "new.gguf").read_bytes() == (tmp_path / "old.gguf").read_bytes()


def test_a_gguf_file_cut_anywhere_is_refused(tiny_gguf, tmp_path):
    path = shutil.copy(tiny_gguf, tmp_path / "cut.gguf")
    size = tiny_gguf.stat().st_size
    for length in sorted({size - 1, *range(0, size, 997), *range(40)}, reverse=True):
        with path.open("r+b") as file:
            file.truncate(length)
        with pytest.raises(ModelError, match="truncated" if length >= 4 else "not a GGUF file"):
            read_header(path)


@pytest.mark.parametrize("name", ["gpt2", "x.gguf", "models/x.gguf", "./a/b", "/a/b/c.gguf", "a/b/c", "https://a/b"])
def test_a_missing_path_is_not_taken_for_a_hub_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelError, match="no file or folder"):
        locate(name)


def test_a_folder_wins_over_a_repository_of_the_same_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert locate("acme/tiny") == HubModel("acme/tiny", None, "acme/tiny")
    (tmp_path / "acme/tiny").mkdir(parents=True)
    assert locate("acme/tiny").path.samefile(tmp_path / "acme/tiny")


@pytest.mark.parametrize("settings", [{"model": " "}, {"quantization": "q5"}, {"context_tokens": 0}, {"slots": 0}])
def test_a_bad_spec_is_refused(settings):
    with pytest.raises(ModelError):
        ModelSpec(**settings)
