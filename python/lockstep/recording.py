"""Chooses the recorder for a model."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from lockstep.dump import Dump, PathLike
from lockstep.judging import CouldNotJudge
from lockstep.serving.control import has_started_in_part, joined

# By the package of a class that the model derives from.
_RECORDERS = {"torch": "torch_model", "mlx": "mlx_model", "onnxruntime": "onnx_session"}
_SERVERS = {"vllm": "vllm_worker", "sglang": "sglang_plugin"}


@contextmanager
def record(
    model: Any,
    folder: PathLike,
    skip: Collection[str] = (),
    *,
    source: PathLike | None = None,
    compiled: bool = False,
    **options: Any,
) -> Iterator[Path]:
    """Makes each forward call of a model a step in `folder`, which must be empty.

    The model is a PyTorch or MLX module, an ONNX Runtime session, a vllm.LLM or an sglang.Engine,
    and computes what it would without this. The sites and modules in `skip` are left out. `source`
    is the folder that it was loaded from, if it does not know that itself. `compiled` says that
    `generate` will compile it. `options` are a server's: requests, matching, max_bytes and
    layers_only. The dump is unfinished until the block ends without an exception.
    """
    packages = [kind.__module__.partition(".")[0] for kind in type(model).__mro__]
    server = next((_SERVERS[one] for one in packages if one in _SERVERS), None)
    if server is not None and hasattr(model, "generate"):
        send = partial(import_module(f"lockstep.recorders.{server}").send_to, model)
        options |= {"skip": list(skip), "source": str(Path(source).resolve()) if source else ""}
        with _recording_by(send, Path(folder).resolve(), options):
            yield Path(folder)
        return
    name = next((_RECORDERS[one] for one in packages if one in _RECORDERS), None)
    if name is None or not any(hasattr(model, one) for one in ("named_modules", "get_providers")):
        raise TypeError(
            "lockstep.record takes a PyTorch or MLX module, an ONNX Runtime session, a vllm.LLM or "
            f"an sglang.Engine, not a {type(model).__name__}"
        )
    if options:
        raise TypeError(f"lockstep.record has no option '{min(options)}' for such a model")
    dump = Dump(folder, source or getattr(model, "name_or_path", None), skip)
    options = {"compiled": compiled} if name == "torch_model" else {}
    with ExitStack() as undo:
        import_module(f"lockstep.recorders.{name}").attach(model, dump, undo, **options)
        dump.save_meta()
        yield dump.folder
    dump.finish()


@contextmanager
def _recording_by(send: Any, folder: Path, options: dict[str, Any]) -> Iterator[None]:
    """A server records in its workers, which send(command, arguments) reaches."""
    reports = send("lockstep_start", options | {"folder": str(folder)})
    if error := joined(reports).get("error"):
        if has_started_in_part(reports):
            send("lockstep_stop", {"reason": error})
        raise ValueError(error)
    try:
        yield
    except BaseException:
        send("lockstep_stop", {"reason": "the recorded block ended with an exception"})
        raise
    if error := joined(send("lockstep_stop", {})).get("error"):
        raise CouldNotJudge(f"the recording stopped early: {error}")
