"""Finds and loads libllama, and declares the functions that the recorder calls."""

import ctypes
import os
import shutil
import sys
from ctypes import c_bool, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lockstep_llama import Refusal
from lockstep_llama.structs import Batch, Params, TensorFields

_FILES = "libllama.so", "libllama.so.[0-9]*", "libllama.dylib", "libllama.[0-9]*.dylib"
# From a program's folder: a build tree or a release archive, a prefix, and Debian's layout.
_FOLDERS = ".", "../lib", "../lib64", "lib", "bin", "../lib/*-*", "../lib/*-*/llama"

_LogCallback = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)
_LOG_ERROR = 4

# The result's type, and then those of the arguments.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "ggml_backend_buffer_get_usage": (c_int32, c_void_p),
    "ggml_backend_buffer_is_host": (c_bool, c_void_p),
    "ggml_backend_dev_count": (c_size_t,),
    "ggml_backend_dev_description": (c_char_p, c_void_p),
    "ggml_backend_dev_get": (c_void_p, c_size_t),
    "ggml_backend_dev_name": (c_char_p, c_void_p),
    "ggml_backend_dev_type": (c_int32, c_void_p),
    "ggml_backend_load_all_from_path": (None, c_char_p),
    "ggml_backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_blck_size": (c_int64, c_int32),
    "ggml_commit": (c_char_p,),
    "ggml_get_name": (c_void_p, c_void_p),
    "ggml_nbytes": (c_size_t, c_void_p),
    "ggml_op_desc": (c_char_p, c_void_p),
    "ggml_op_name": (c_char_p, c_int32),
    "ggml_type_name": (c_char_p, c_int32),
    "ggml_type_size": (c_size_t, c_int32),
    "ggml_version": (c_char_p,),
    "llama_context_default_params": (Params,),
    "llama_free": (None, c_void_p),
    "llama_get_embeddings": (ctypes.POINTER(ctypes.c_float), c_void_p),
    "llama_get_embeddings_seq": (ctypes.POINTER(ctypes.c_float), c_void_p, c_int32),
    "llama_get_logits": (ctypes.POINTER(ctypes.c_float), c_void_p),
    "llama_get_memory": (c_void_p, c_void_p),
    "llama_init_from_model": (c_void_p, c_void_p, Params),
    "llama_log_set": (None, _LogCallback, c_void_p),
    "llama_memory_clear": (None, c_void_p, c_bool),
    "llama_memory_seq_cp": (None, c_void_p, c_int32, c_int32, c_int32, c_int32),
    "llama_memory_seq_rm": (c_bool, c_void_p, c_int32, c_int32, c_int32),
    "llama_model_default_params": (Params,),
    "llama_model_get_vocab": (c_void_p, c_void_p),
    "llama_model_has_encoder": (c_bool, c_void_p),
    "llama_model_is_diffusion": (c_bool, c_void_p),
    "llama_model_load_from_file": (c_void_p, c_char_p, Params),
    "llama_model_meta_val_str": (c_int32, c_void_p, c_char_p, c_char_p, c_size_t),
    "llama_model_n_embd": (c_int32, c_void_p),
    "llama_model_n_head": (c_int32, c_void_p),
    "llama_model_n_head_kv": (c_int32, c_void_p),
    "llama_set_n_threads": (None, c_void_p, c_int32, c_int32),
    "llama_tokenize": (c_int32, c_void_p, c_char_p, c_int32, c_void_p, c_int32, c_bool, c_bool),
    "llama_vocab_n_tokens": (c_int32, c_void_p),
}
# Version 1.0 brought these in place of llama_decode.
_BATCH_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "llama_batch_ext_add_token": (c_int32, c_void_p, c_int32, c_int32),
    "llama_batch_ext_free": (None, c_void_p),
    "llama_batch_ext_init": (c_void_p, c_void_p),
    "llama_batch_ext_set_output_logits": (c_bool, c_void_p, c_int32, c_bool),
    "llama_batch_ext_set_pos": (c_bool, c_void_p, c_int32, ctypes.POINTER(c_int32)),
    "llama_process": (c_int32, c_void_p, c_int32, c_void_p),
}
_DECODE_FUNCTION: dict[str, tuple[Any, ...]] = {"llama_decode": (c_int32, c_void_p, Batch)}


def _library_near(folder: Path) -> Path | None:
    patterns = (f"{place}/{name}" for place in _FOLDERS for name in _FILES)
    return next((file for pattern in patterns for file in sorted(folder.glob(pattern))), None)


def find_library(named: Path | None) -> Path:
    if named is not None:
        found = named if named.is_file() else _library_near(named)
        if found is None:
            raise Refusal(f"there is no libllama at '{named}'")
        return found.resolve()
    # This Python's environment need not be active.
    folders = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    if server := shutil.which("llama-server", path=folders):
        # To go on to llama-cpp-python would judge another engine than the one that the user runs.
        found = _library_near(Path(server).resolve().parent)
        if found is None:
            raise Refusal(
                f"there is no libllama beside {server}. If that is a static build, build again "
                "with -DBUILD_SHARED_LIBS=ON; otherwise name the library with --library"
            )
        return found.resolve()
    package = find_spec("llama_cpp")
    if package and package.origin and (found := _library_near(Path(package.origin).parent)):
        return found.resolve()
    raise Refusal(
        "libllama was not found: name it with --library, put llama-server on PATH, or install "
        "llama-cpp-python"
    )


class Library:
    """`call` has its functions, and those of the ggml libraries that it needs."""

    def __init__(self, file: Path) -> None:
        self.file = file
        try:
            self.call = ctypes.CDLL(str(file))
        except OSError as error:
            raise Refusal(f"cannot load libllama: {error}") from error
        self.has_process = hasattr(self.call, "llama_process")
        # Since this function came, a graph may hold branches that are not computed.
        self.marks_computed_nodes = hasattr(self.call, "ggml_build_forward_select")
        feeding = _BATCH_FUNCTIONS if self.has_process else _DECODE_FUNCTION
        self.declare(self.call, _FUNCTIONS | feeding)
        # The name follows all the other fields that are read, so it moves if any of them does.
        tensor = TensorFields()
        start = ctypes.addressof(tensor)
        if self.call.ggml_get_name(start) != start + TensorFields.name.offset:
            raise self.not_understood("its tensors have other fields")

        self.log: list[str] = []
        self.on_log = _LogCallback(self._keep_message)
        self.call.llama_log_set(self.on_log, None)
        self._load_backends()

    def declare(self, library: ctypes.CDLL, functions: dict[str, tuple[Any, ...]]) -> None:
        for name, (result, *arguments) in functions.items():
            function = getattr(library, name, None)
            if function is None:
                raise self.not_understood(f"it has no function {name}")
            function.restype, function.argtypes = result, arguments

    def not_understood(self, reason: str) -> Refusal:
        return Refusal(
            f"{self.file} is no libllama that lockstep-llama understands: {reason}. "
            "docs/llama-cpp.md lists the builds that it takes"
        )

    @property
    def version(self) -> str:
        return f"ggml {self.call.ggml_version().decode()} ({self.call.ggml_commit().decode()})"

    def _keep_message(self, level: int, text: bytes, _: int) -> None:
        self.log.append(text.decode(errors="replace"))
        if level == _LOG_ERROR:
            sys.stderr.write(self.log[-1])

    def _load_backends(self) -> None:
        """A build may keep them as plug-ins, which ggml would look for beside Python's program."""
        for folder in (self.file.parent, self.file.parent.parent / "bin", None):
            if self.call.ggml_backend_dev_count() == 0:
                self.call.ggml_backend_load_all_from_path(folder and bytes(folder))
