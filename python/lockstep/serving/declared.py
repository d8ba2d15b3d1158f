"""What a server's dump says of the run, so that judging it needs no option."""

from pathlib import Path
from typing import Any

from lockstep.recorders.torch_taps import precision_of

_CACHE_TYPES = {
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    **dict.fromkeys(["fp8", "fp8_e4m3", "float8_e4m3fn"], "fp8"),
    **dict.fromkeys(["fp8_e5m2", "float8_e5m2"], "fp8_e5m2"),
}


def local_folder(name: str, file: str = "config.json", revision: str | None = None) -> str:
    """Of a model or an adapter, which a server may know by its id in the Hugging Face cache."""
    from huggingface_hub import try_to_load_from_cache

    if Path(name).exists() or Path(name).is_absolute():
        return str(Path(name).resolve())
    cached = try_to_load_from_cache(name, file, revision=revision)
    return str(Path(cached).parent) if isinstance(cached, str) else name


def declared(
    engine: str, version: str, model: Any, is_compiled: bool, cache: Any, overrides: dict[str, Any]
) -> dict[str, Any]:
    device = next(model.parameters()).device
    meta = {
        "backend": engine,
        "engine": f"{engine} {version}",
        "device": f"{device}, compiled" if is_compiled else str(device),
        "precision": precision_of(model),
    }
    if (kind := str(cache).removeprefix("torch.")) != "auto":
        if kind not in _CACHE_TYPES:
            raise ValueError(f"Lockstep cannot reproduce a cache of the type {kind}")
        meta |= {"kv": _CACHE_TYPES[kind]} if _CACHE_TYPES[kind] != meta["precision"] else {}
    return meta | ({"overrides": overrides} if overrides else {})
