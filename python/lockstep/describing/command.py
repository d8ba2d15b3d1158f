"""Usage: FOLDER TOKENS within|past trusted|untrusted QUANTISED OUTPUT.

The lockstep program runs this. With "within", the model's own context bounds TOKENS. QUANTISED is
a JSON file of the matrices that the folder stores in parts. On failure OUTPUT holds one line that
says why, and the exit status is 2.
"""

import hashlib
import json
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_LOWEST_TRANSFORMERS = "5.8.1"  # as in pyproject.toml


def _stamp(file: Path) -> str:
    """A copy may keep the time of a file's last edit, but any write moves its ctime."""
    return f"{file.stat().st_size} {file.stat().st_ctime_ns}" if file.exists() else ""


def _cache_file(folder: Path, trusted: bool, settings: list[str]) -> Path:
    """Named by all that a graph depends on, but for imported code, which the entry lists."""
    # The first place on the path is this program's own, which is new each time.
    digest = hashlib.sha256(json.dumps([sys.executable, sys.path[1:], *settings]).encode())
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    for file in [*sources, folder / "config.json"]:
        digest.update(file.read_bytes())
    # The folder's own code may read any small file beside it.
    own_files = sorted(folder.rglob("*") if trusted else ())
    for file in own_files:
        if file.is_file() and file.stat().st_size < 2**20 and file.suffix != ".pyc":
            digest.update(f"{file.relative_to(folder)} ".encode() + file.read_bytes())
    for file in sorted(folder.glob("*.safetensors")):
        with file.open("rb") as opened:
            header = int.from_bytes(opened.read(8), "little")
            digest.update(opened.read(min(header, 10**8)))
    for package in ("torch", "transformers"):
        spec = find_spec(package)
        if spec is None:
            raise ModuleNotFoundError(name=package)
        digest.update(f"{spec.origin} {_stamp(Path(str(spec.origin)))}".encode())
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    own = Path(os.environ.get("LOCKSTEP_CACHE") or shared / "lockstep")
    return own / "graphs" / f"{digest.hexdigest()[:32]}.json"


def start_transformers() -> Path:
    """Quietly and offline. Returns the folder that the program has put this package in."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)  # of the libraries that it imports
    # transformers copies a folder's own code, and must not run an older copy.
    scratch = Path(__file__).parents[2]
    os.environ |= {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
    os.environ["HF_MODULES_CACHE"] = str(scratch / "modules")
    import transformers
    from packaging.version import Version

    from lockstep.describing.views import CannotDescribe

    if Version(transformers.__version__) < Version(_LOWEST_TRANSFORMERS):
        raise CannotDescribe(
            f"transformers {transformers.__version__} is too old; run: "
            f"{sys.executable} -m pip install 'transformers>={_LOWEST_TRANSFORMERS}'"
        )
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    return scratch


def _describe(
    folder: Path, tokens: int, past: bool, trusted: bool, quantised: str
) -> dict[str, Any]:
    scratch = start_transformers()
    from lockstep.describing.model import describe

    graph = describe(folder, tokens, past, trusted, json.loads(quantised))
    # Its own code may import anything.
    loaded = [
        module
        for name, module in sys.modules.items()
        if name.startswith("transformers") or graph["own_code"]
    ]
    paths = {getattr(module, "__dict__", {}).get("__file__") for module in loaded}
    files = {
        Path(one) for one in paths if isinstance(one, str) and scratch not in Path(one).parents
    }
    return {"graph": graph, "code": {str(file): _stamp(file) for file in files}}


def graph_for(folder: Path, tokens: int, past: bool, trusted: bool, quantised: str) -> Any:
    file = _cache_file(folder, trusted, [str(tokens), str(past), str(trusted), quantised])
    with suppress(OSError, ValueError, KeyError):
        entry = json.loads(file.read_bytes())
        if all(_stamp(Path(name)) == stamp for name, stamp in entry["code"].items()):
            return entry["graph"]
    entry = _describe(folder, tokens, past, trusted, quantised)
    with suppress(OSError):  # the cache only saves time
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=file.parent, delete=False) as pending:
            json.dump(entry, pending)
        Path(pending.name).replace(file)
    return entry["graph"]


def _explain(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name in ("torch", "transformers"):
        return f"{sys.executable} lacks {error.name}; run: pip install torch transformers"
    if isinstance(error, ModuleNotFoundError) and error.name in ("PIL", "soundfile", "soxr"):
        return f"{sys.executable} lacks {error.name}; run: pip install pillow soundfile soxr"
    text = " ".join(str(error).split())[:300]
    is_ours = type(error).__name__ == "CannotDescribe"
    return text if is_ours else f"transformers failed with {type(error).__name__}: {text}"


def answer(output: str, work: Callable[[], Any]) -> None:
    """Writes the work's result as JSON, or else why it failed."""
    try:
        result = work()
    except Exception as error:
        Path(output).write_text(_explain(error), encoding="utf-8")
        sys.exit(2)
    Path(output).write_text(json.dumps(result, separators=(",", ":")) + "\n", encoding="utf-8")


def main() -> None:
    folder, tokens, reach, trust, quantised, output = sys.argv[1:]
    listed = Path(quantised).read_text(encoding="utf-8")
    answer(
        output,
        lambda: graph_for(Path(folder), int(tokens), reach == "past", trust == "trusted", listed),
    )
