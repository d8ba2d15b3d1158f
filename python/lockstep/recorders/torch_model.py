"""Records any PyTorch model, as it really runs: eagerly or compiled."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from inspect import signature
from typing import Any
from unittest.mock import patch

import torch

from lockstep.dump import Dump
from lockstep.module_sites import layers_of
from lockstep.recorders.torch_calls import PlainCalls, TransformersCalls, about_transformers
from lockstep.recorders.torch_taps import as_array, precision_of, tensors_among, tensors_in
from lockstep.recorders.whole_calls import finish_call

_MORE_COMPILATIONS = 16  # the taps make the compiler start again


def _unwrapped(module: Any) -> Any:
    """torch.compile and PEFT each put a module around the model."""
    module = getattr(module, "_orig_mod", module)
    return module.get_base_model() if hasattr(type(module), "get_base_model") else module


def _is_compiled(module: Any) -> bool:
    return (
        hasattr(module, "_orig_mod")
        or module._compiled_call_impl is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
        or isinstance(module, torch.jit.ScriptModule)
    )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _refuse_to_run_eagerly(*_: Any, **_named: Any) -> None:
    raise ValueError(
        "the model is being compiled; give lockstep.record the compiled module, "
        "or compiled=True if generate compiles it"
    )


class _Steps:
    """Makes the outermost call of the model, by whichever way in, a step."""

    def __init__(self, model: Any, dump: Dump, calls: Any) -> None:
        self.model, self.dump, self.calls = model, dump, calls
        self.depth = 0
        self.turn = threading.Lock()  # threads that call the same model make one step each
        self.thread: int | None = None
        self.of_layers: dict[str, Any] = {}
        self.rival: Any = None  # the recorder that takes over if the first call has more than text

    def enter(self, module: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            if self.depth == 0:
                _refuse_to_run_eagerly()
            return
        names = list(signature(_unwrapped(module).forward).parameters)
        given = dict(zip([*names, *map(str, range(len(arguments)))], arguments, strict=False))
        given |= {name: named[name] for name in (*names, *named) if name in named}
        if self.rival and not self.dump.is_of_calls and self.rival.wants(given):
            self.rival.begin()
        if self.dump.is_of_calls:
            return
        if self.thread != threading.get_ident():
            self.turn.acquire()
            self.thread = threading.get_ident()
        self.depth += 1
        if self.depth == 1:
            self.dump.meta["precision"] = precision_of(self.model, self.dump.meta["precision"])
            self.calls.start(given)

    def finish(self, module: Any, _arguments: Any, result: Any) -> None:
        if torch.compiler.is_compiling() or self.depth != 1:
            return
        for name, tensor in self.of_layers.items():
            self.calls.keep_of_layer(name, tensor)
        self.of_layers.clear()
        if self.calls.is_whole:
            return finish_call(self.dump, map(as_array, tensors_among(result)))
        if module not in self.calls.headless and "logits" not in self.dump.skip:
            logits = getattr(result, "logits", result)
            logits = logits.get("logits", logits) if isinstance(logits, dict) else logits
            found = [one for _, one in tensors_in("", logits) if one.ndim > 0]
            if not found:
                raise ValueError("lockstep.record needs a model that returns its logits")
            self.calls.batch.save_logits(as_array(found[0]))
        self.calls.finish(result)
        self.dump.finish_step()

    def leave(self, *_: Any) -> None:
        if torch.compiler.is_compiling() or self.thread != threading.get_ident():
            return
        self.depth -= 1
        if self.depth == 0:
            self.end_turn()

    def end_turn(self) -> None:
        if self.thread is not None:
            self.thread = None
            self.turn.release()

    def around(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """For a compiled call that has the model's hooks inside it."""

        def recorded(*arguments: Any, **named: Any) -> Any:
            try:
                self.enter(self.model, arguments, named)
                result = call(*arguments, **named)
                self.finish(self.model, arguments, result)
                return result
            finally:
                self.leave()

        return recorded

    def tap_layer(self, layer: Any, index: int, undo: ExitStack) -> None:
        """The compiler turns a store in a dictionary into one more result of its graph. It notices
        a new `forward`, but not a new hook."""
        entry = "forward" if layer._compiled_call_impl is None else "_compiled_call_impl"
        forward, site = getattr(layer, entry), f"layers.{index}.layer_out"
        takes_embedding = index == 0 and "embed" not in self.dump.skip

        @wraps(forward)
        def tapped(*arguments: Any, **named: Any) -> Any:
            if takes_embedding and arguments:
                self.of_layers["embed"] = arguments[0].clone()
            result = forward(*arguments, **named)
            for name, tensor in tensors_in(site, result):
                self.of_layers[name] = tensor.clone()
            return result

        undo.enter_context(patch.object(layer, entry, tapped))


def attach(given: Any, dump: Dump, undo: ExitStack, compiled: bool) -> None:
    model = _unwrapped(given)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("lockstep.record needs a TorchScript model inside a torch.nn.Module")
    is_compiled = compiled or any(map(_is_compiled, given.modules()))
    device = next((weight.device for weight in model.parameters()), "cpu")
    dump.meta |= {"device": f"{device}, compiled" if is_compiled else str(device)}
    dump.meta["precision"] = precision_of(model)
    is_transformers = hasattr(model, "config") and hasattr(model, "get_output_embeddings")
    if not is_transformers:
        _attach_steps(given, dump, undo, PlainCalls(model, dump, undo), is_compiled)
        return
    from lockstep.recorders.transformers_calls import CallRecorder, is_a_causal_decoder

    dump.meta |= about_transformers(model)
    if not is_a_causal_decoder(model):
        if is_compiled:
            raise ValueError(
                "lockstep.record takes a compiled model only if it is a decoder of text"
            )
        return CallRecorder(model, dump, undo).attach(None)
    of_tokens = undo.enter_context(ExitStack())
    steps = _attach_steps(
        given, dump, of_tokens, TransformersCalls(model, dump, of_tokens), is_compiled
    )
    if not is_compiled:
        steps.rival = CallRecorder(model, dump, undo)
        steps.rival.attach(of_tokens.close)


def _attach_steps(given: Any, dump: Dump, undo: ExitStack, calls: Any, is_compiled: bool) -> _Steps:
    model = _unwrapped(given)
    steps = _Steps(model, dump, calls)
    undo.callback(steps.end_turn)  # which an interrupt skips
    keep = undo.enter_context

    entries = {given, model, *(() if is_compiled else calls.headless)}
    for entry in entries:
        keep(entry.register_forward_pre_hook(steps.enter, with_kwargs=True))
    if not is_compiled:
        calls.tap_every_module(undo, lambda: steps.depth > 0)
    else:
        # Past its limit the compiler would go on eagerly, and only warn.
        limit = torch._dynamo.config.recompile_limit + _MORE_COMPILATIONS
        keep(torch._dynamo.config.patch(recompile_limit=limit, fail_on_recompile_limit_hit=True))
        for index, layer in enumerate(() if "layer_out" in dump.skip else layers_of(model)[1]):
            if not isinstance(layer, torch.jit.ScriptModule):
                steps.tap_layer(layer, index, undo)
    for entry in entries:
        keep(entry.register_forward_hook(steps.finish))
        keep(entry.register_forward_hook(steps.leave, always_call=True))

    if model._compiled_call_impl is not None:
        keep(patch.object(model, "_compiled_call_impl", steps.around(model._compiled_call_impl)))
    if compile_call := getattr(model, "get_compiled_call", None):

        def compile_and_record(*arguments: Any, **named: Any) -> Any:
            if not is_compiled:
                _refuse_to_run_eagerly()
            return steps.around(compile_call(*arguments, **named))

        keep(patch.object(model, "get_compiled_call", compile_and_record))
    return steps
