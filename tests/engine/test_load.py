import json
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import httpx
import pytest
import tiny
import torch
import transformers
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from transformer_lens.model_bridge import TransformerBridge

import mechplan as mp
from mechplan.engine.models import devices
from mechplan.loading import Footprint


def test_a_multimodal_model_loads_without_installing_anything(tiny_folder, installs):
    model = mp.load(tiny_folder("gemma3-multimodal"))
    assert type(model.original_model).__name__ == "Gemma3ForConditionalGeneration" and not installs


def test_the_dtype_passes_through(tiny_folder):
    for dtype, expected in ((None, torch.float32), ("bfloat16", torch.bfloat16), (torch.float16, torch.float16)):
        assert next(mp.load(tiny_folder("llama"), device="cpu", dtype=dtype).parameters()).dtype == expected


@pytest.mark.parametrize(
    ("cuda", "mps", "version", "expected"),
    [
        (True, True, "2.9.0", "cuda"),
        (False, True, "2.10.0", "mps"),
        (False, True, "2.8.0", "cpu"),
        (False, False, "2.9.0", "cpu"),
    ],
)
def test_the_default_device(cuda, mps, version, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)
    assert devices.choose_device(None).type == expected


@pytest.mark.parametrize(
    ("device", "native", "layers", "expected"),
    [
        ("cuda", True, 12, torch.float32),
        ("cuda", True, 200, torch.bfloat16),
        ("cuda", False, 200, torch.float32),
        ("mps", True, 200, torch.bfloat16),
        ("mps", False, 200, torch.float32),
        ("cpu", True, 200, torch.float32),
    ],
)
def test_only_a_large_model_defaults_to_bfloat16(device, native, layers, expected, monkeypatch):
    """GPT-2 has 0.12B parameters, and 1.46B with 200 layers."""
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native or including_emulation)
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_: native)
    assert devices.default_dtype(transformers.GPT2Config(n_layer=layers), torch.device(device)) == expected


@pytest.mark.parametrize(("limit", "expected"), [(10**9, torch.float32), (1000, torch.bfloat16)])
def test_loading_and_the_forecast_take_the_same_default(limit, expected, tiny_folder, monkeypatch):
    monkeypatch.setattr(devices, "_has_bfloat16", lambda _: True)
    monkeypatch.setattr(devices, "SMALL_MODEL", limit)
    folder = str(tiny_folder("gemma3-multimodal"))
    assert next(mp.load(folder, device="cpu").parameters()).dtype == Footprint.read(folder, "cpu").dtype == expected


def test_a_device_map_passes_through(tiny_folder):
    model = mp.load(tiny_folder("llama"), device_map={"": "cpu"})
    assert mp.patch_heads(model, tiny.pairs()).provenance["executor"] == "fast"


def hub_error(kind, status):
    return kind("refused", response=httpx.Response(status, request=httpx.Request("GET", "http://localhost")))


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        (hub_error(GatedRepoError, 403), "it is gated"),
        (hub_error(RepositoryNotFoundError, 401), "no such model"),
        (hub_error(RevisionNotFoundError, 404), "no such revision"),
        (httpx.ConnectError("no route"), "can't be reached"),
    ],
)
def test_hub_failures_say_which_and_what_to_do(cause, message, monkeypatch):
    def fail(*args, **options):
        raise OSError("failed") from cause

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", fail)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(mp.InputError, match=message):
        mp.load("owner/name")


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder("llama"), tmp_path / "model")


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps({**json.loads((folder / "config.json").read_text()), **changes}))


def test_remote_code_is_never_run(folder):
    (folder / "own.py").write_text("raise SystemExit('ran')")
    change_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(mp.InputError, match="its own code"):
        mp.load(folder)


def test_a_quantised_model_is_refused(folder):
    change_config(folder, quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(mp.InputError, match="quantised"):
        mp.load(folder)


def pickled(folder, **more):
    weights = tiny.reference(folder).state_dict()
    torch.save(weights | more, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return weights


def test_pickled_weights_are_read_only_on_request(folder):
    weights = pickled(folder)
    with pytest.raises(mp.InputError, match="pickled.*trust_pickle=True.*--trust-pickle"):
        mp.load(folder)
    assert mp.load(folder, trust_pickle=True).unembed.original_component.weight.equal(weights["lm_head.weight"])


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_trusted_pickle_still_runs_no_code(folder, monkeypatch):
    pickled(folder, more=Touch(folder / "ran"))
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(mp.InputError, match="more than weights"):
        mp.load(folder, trust_pickle=True)
    assert not (folder / "ran").exists()


def test_a_checkpoint_that_lacks_weights_is_refused_and_not_filled_at_random(folder):
    transformers.AutoModel.from_pretrained(folder).save_pretrained(folder)
    with pytest.raises(mp.InputError, match="lm_head.weight, which would be random"):
        mp.load(folder)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", None, "has no weights"),
        ("model.safetensors", "half", "damaged"),
        ("tokenizer.json", "{", "fault is in its tokenizer"),
        ("config.json", "{", "not a valid JSON"),
    ],
)
def test_a_missing_or_damaged_file_is_explained(file, content, message, folder):
    (folder / file).unlink() if content is None else (folder / file).write_text(content)
    with pytest.raises(mp.InputError, match=message):
        mp.load(folder)


def test_a_folder_without_a_tokenizer_takes_one(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(mp.InputError, match="tokenizer.json"):
        mp.Run(mp.load(folder), ["When John"])
    assert mp.Run(mp.load(folder, tokenizer=tiny.tokenizer()), ["When John"]).examples[0].words[1:] == ["When", " John"]


def test_short_names_of_dtypes():
    names = {"bf16": torch.bfloat16, "FP16": torch.half, "half": torch.half, "fp32": torch.float, "float": torch.float}
    assert {name: devices.checked_dtype(name, torch.device("cpu")) for name in names} == names


@pytest.fixture
def gpus(monkeypatch):
    def install(*gigabytes):
        sizes = [SimpleNamespace(total_memory=size * 1e9) for size in gigabytes]
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(sizes))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: sizes[gpu if type(gpu) is int else 0])

    return install


@pytest.mark.parametrize(
    ("sizes", "advice"),
    [
        ([4], ['"bfloat16"', '"cpu"']),
        ([2], ['"cpu"']),
        ([4, 4], ['"bfloat16"', '"auto"', '"cpu"']),
        ([2, 2], ['"bfloat16"', '"auto"', '"cpu"']),
        ([1, 1], ['"cpu"']),
    ],
)
def test_a_model_too_large_gets_only_advice_that_would_make_room(sizes, advice, gpus):
    """With 200 layers, GPT-2 takes 5.8 GB in float32."""
    gpus(*sizes)
    with pytest.raises(mp.InputError, match="5.8 GB in float32") as refusal:
        devices.check_room(transformers.GPT2Config(n_layer=200), torch.float32, torch.device("cuda"))
    assert re.findall(r'"\w+"', str(refusal.value)) == advice


def test_a_model_that_fits_when_spread_is_let_through(gpus):
    gpus(4, 4)
    config, cuda = transformers.GPT2Config(n_layer=200), torch.device("cuda")
    assert devices.check_room(config, torch.float32, cuda, "auto") is None
    with pytest.raises(mp.InputError, match="11.7 GB in float64"):
        devices.check_room(config, torch.float64, cuda, "auto")


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), ValueError("Realized hf_device_map")])
def test_with_one_gpu_running_out_does_not_advise_spreading(error, gpus, folder, monkeypatch):
    gpus(16)
    monkeypatch.setattr(TransformerBridge, "boot_transformers", mock.Mock(side_effect=error))
    with pytest.raises(mp.InputError, match="doesn't fit in memory.*bfloat16.*cpu") as refusal:
        mp.load(folder, device="cpu")
    assert "auto" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("./nowhere", {}, "not a model folder"),
        ("organism:nothing", {}, "Choose among"),
        ("./nowhere", {"dtype": "int4"}, "dtype is one of"),
        ("./nowhere", {"device": "cuda:99"}, "not available"),
        ("./nowhere", {"device": "meta"}, "not available"),
        ("./nowhere", {"device_map": {"transformer": 0, "lm_head": "cpu"}}, "partly off its GPUs"),
        ("./nowhere", {"tokenizer": "gpt2"}, "AutoTokenizer"),
        ("./nowhere", {"n_ctx": 0}, "1 or more"),
        (".", {"revision": "step1000"}, 'no revision "step1000"'),
        ("organism:reasoner", {"revision": "step1000"}, 'no revision "step1000"'),
    ],
)
def test_bad_arguments(name, options, message):
    with pytest.raises(mp.InputError, match=message):
        mp.load(name, **options)


FRESH = """
import sys
def refuse(event, arguments):
    if event == "subprocess.Popen" and "install" in arguments[1]:
        print("tried to install")
        raise PermissionError
sys.addaudithook(refuse)
import transformers, mechplan as mp
print([mp.load(folder).cfg.n_layers for folder in sys.argv[1:]])
"""


def test_nothing_is_installed_in_a_fresh_process_either(tiny_folder):
    """Whether the processor is reached depends on what was imported before."""
    command = [sys.executable, "-c", FRESH, tiny_folder("gpt2"), tiny_folder("gemma3-multimodal")]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip() == "[3, 3]"
