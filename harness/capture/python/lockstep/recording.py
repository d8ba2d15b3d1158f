"""Chooses the recorder for a model."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from lockstep.dump import Dump, PathLike

# By the package of a class that the model derives from.
_RECORDERS = {"torch": "torch_model", "mlx": "mlx_model", "onnxruntime": "onnx_session"}


@contextmanager
def record(
    model: Any,
    folder: PathLike,
    skip: Collection[str] = (),
    *,
    source: PathLike | None = None,
    compiled: bool = False,
) -> Iterator[Path]:
    """Makes each forward call of a causal language model a step in `folder`, which must be empty.

    The model is a PyTorch or MLX module or an ONNX Runtime session, and computes what it would
    without this. The sites and modules in `skip` are left out. `source` is the folder that it was
    loaded from, if it does not know that itself. `compiled` says that `generate` will compile it.
    The dump is unfinished until the block ends without an exception.
    """
    packages = [kind.__module__.partition(".")[0] for kind in type(model).__mro__]
    name = next((_RECORDERS[one] for one in packages if one in _RECORDERS), None)
    if name is None or not any(hasattr(model, one) for one in ("named_modules", "get_providers")):
        raise TypeError(
            "lockstep.record takes a PyTorch or MLX module or an ONNX Runtime session, "
            f"not a {type(model).__name__}"
        )
    dump = Dump(folder, source or getattr(model, "name_or_path", None), skip)
    options = {"compiled": compiled} if name == "torch_model" else {}
    with ExitStack() as undo:
        import_module(f"lockstep.recorders.{name}").attach(model, dump, undo, **options)
        dump.save_meta()
        yield dump.folder
    dump.finish()
