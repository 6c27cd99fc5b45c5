"""Which device a model goes on, and in which dtype."""

from __future__ import annotations

from typing import Any

import torch

from mechplan.core.errors import InputError, brief

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}
SHORT_NAMES = {
    **dict.fromkeys(("fp32", "f32", "float", "single"), "float32"),
    **dict.fromkeys(("bf16", "bfloat"), "bfloat16"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
}
# Up to this many weights, float32 takes 4 GB. Rounding to bfloat16 can flip the sign of an effect.
SMALL_MODEL = 1_000_000_000
SPREADS = ("auto", "balanced", "balanced_low_0", "sequential")


def choose_device(device: str | int | torch.device | None) -> torch.device:
    """By default CUDA, else Apple's MPS, else the CPU."""
    try:
        place = torch.device(_best_device() if device in (None, "") else device)  # type: ignore[arg-type]
        torch.empty(0, device=place)
    except (RuntimeError, AssertionError, ImportError, TypeError):
        place = None
    if place is None or place.type == "meta":
        raise InputError(f'The device "{device}" is not available here. Use "cpu", or leave it out.')
    return place


def _best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    # TransformerLens records silently wrong results on MPS under earlier versions.
    if torch.backends.mps.is_available() and torch.__version__ >= "2.9":
        return "mps"
    return "cpu"


def main_device(device_map: str | dict[str, Any]) -> torch.device:
    """The device that decides the dtype of a model that is spread: its first accelerator, if it has one."""
    if isinstance(device_map, dict):
        accelerators = [place for place in device_map.values() if str(place) not in ("cpu", "disk")]
        if 0 < len(accelerators) < len(device_map):
            raise InputError(f"TransformerLens can't run a model that is partly off its GPUs. {ways_to_fit()}")
        return choose_device(accelerators[0] if accelerators else "cpu")
    return choose_device(None if device_map in SPREADS else device_map)


def dtype_name(dtype: str | torch.dtype) -> str:
    name = str(dtype).strip().lower().removeprefix("torch.")
    return SHORT_NAMES.get(name, name)


def checked_dtype(dtype: str | torch.dtype, device: torch.device) -> torch.dtype:
    name = dtype_name(dtype)
    if name not in DTYPES:
        raise InputError(f"The dtype is one of {', '.join(DTYPES)}: found {brief(dtype)}.")
    try:
        torch.empty(0, dtype=DTYPES[name], device=device)
    except (TypeError, RuntimeError):
        raise InputError(f'The device "{device}" has no {name}. Use float32, or the device "cpu".') from None
    return DTYPES[name]


def default_dtype(config: Any, device: torch.device) -> torch.dtype:
    """bfloat16 for a large model where that is native, and else float32. Never float16, which Gemma overflows."""
    if not _has_bfloat16(device):
        return torch.float32
    weights = count_weights(config)
    small = weights is not None and weights <= SMALL_MODEL
    return torch.float32 if small else torch.bfloat16


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "mps" and torch.backends.mps.is_macos_or_newer(14, 0)


def count_weights(config: Any) -> int | None:
    """From a Hugging Face configuration alone. None where it is not a causal language model's."""
    from transformers import AutoModelForCausalLM

    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except ValueError:
        return None
    return sum(weight.numel() for weight in model.parameters())


def check_room(config: Any, dtype: torch.dtype, device: torch.device, device_map: Any = None) -> None:
    """Refuse a model whose weights alone are more than its GPUs hold, before they are downloaded."""
    if device.type != "cuda" or getattr(config, "quantization_config", None):
        return
    is_spread = isinstance(device_map, dict) or device_map in SPREADS
    room = sum(map(_memory, range(torch.cuda.device_count()))) if is_spread else _memory(device)
    needed = (count_weights(config) or 0) * dtype.itemsize
    if needed > room:
        raise InputError(
            f"The model's weights take {needed / 1e9:.1f} GB in {dtype_name(dtype)}, and there is "
            f"{room / 1e9:.1f} GB of GPU memory. {ways_to_fit(needed, dtype)}"
        )


def ways_to_fit(needed: int = 0, dtype: torch.dtype = torch.float32) -> str:
    """Advice on a model that is too large. Given the bytes that its weights take, only what would make room."""
    rooms = [_memory(index) for index in range(torch.cuda.device_count())]
    halved = needed * 2 // dtype.itemsize
    half = 'dtype="bfloat16" (--dtype bfloat16)'
    spread = 'device="auto" (--device auto), to spread it over the GPUs'
    ways = []
    if dtype.itemsize > 2 and halved <= max(rooms, default=0):
        ways.append(half)
    if len(rooms) > 1 and halved <= sum(rooms):
        ways.append(spread if needed <= sum(rooms) else f"{half} with {spread}")
    if rooms:
        ways.append('device="cpu" (--device cpu), which is slow')
    return f"Use {'; or '.join([*ways, 'a smaller model'])}."


def _memory(gpu: int | torch.device) -> int:
    return int(torch.cuda.get_device_properties(gpu).total_memory)
