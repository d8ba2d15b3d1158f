"""llama.cpp's structs, for any build and without its headers.

Tensors and batches have kept their layout. The parameters of a model and of a context change every
few weeks, so their fields are found by the pattern of their default values.
"""

import ctypes
import re
import struct
from ctypes import c_char, c_double, c_int32, c_int64, c_size_t, c_uint64, c_void_p


class TensorFields(ctypes.Structure):
    _fields_ = (
        ("type", c_int32),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int32),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
        ("name", c_char * 64),
    )


class Batch(ctypes.Structure):
    _fields_ = (
        ("n_tokens", c_int32),
        *((name, c_void_p) for name in ("token", "embd", "pos", "n_seq_id", "seq_id", "logits")),
    )


class Override(ctypes.Structure):
    """A list of them ends with an empty key."""

    REAL = 1
    _fields_ = (
        ("tag", c_int32),
        ("key", c_char * 128),
        ("value", c_double),
        ("rest_of_union", c_char * 120),
    )


class Params(ctypes.Structure):
    """Room for either struct of parameters. A callee reads and writes only its own size of it."""

    _fields_ = (("words", c_uint64 * 128),)


# A field is its name, its format for `struct` and its default, or else a pattern for what lies
# between the fields.
Layout = tuple[tuple[str, str, int] | bytes, ...]

MODEL: Layout = (
    ("devices", "P", 0),
    ("tensor_buft_overrides", "P", 0),
    ("n_gpu_layers", "i", -1),
    rb"\x01\0{3}(?:.{8}){1,8}?\0{24}",
    ("kv_overrides", "P", 0),
    rb"\0{0,7}\x01",  # the first flags, one of which is set
)

CONTEXT: Layout = (
    ("n_ctx", "I", 512),
    ("n_batch", "I", 2048),
    ("n_ubatch", "I", 512),
    ("n_seq_max", "I", 1),
    rb"(?:.{4}){2,16}?\xff{12}",  # then RoPE's scaling, pooling and attention: all unspecified
    ("flash_attn_type", "i", -1),
    rb"\0{8}(?:.{4}){4,16}?",  # RoPE's base and scale, and YaRN's settings
    ("cb_eval", "P", 0),
    ("cb_eval_user_data", "P", 0),
    ("type_k", "i", 1),
    ("type_v", "i", 1),
    rb"(?:.{8}){0,8}?\0{16}",  # up to the callback that aborts, and its data
    ("embeddings", "?", False),
    ("offload_kqv", "?", True),
    ("no_perf", "?", True),
    ("op_offload", "?", True),
    ("swa_full", "?", True),
    ("kv_unified", "?", False),
)

PROJECTOR: Layout = (
    ("use_gpu", "?", True),
    rb".{7}(?:.{8}){2,6}?",
    ("flash_attn_type", "i", -1),
    ("warmup", "?", True),
    rb".{3}\xff{8}",  # the least and the most tokens of an image: unspecified
    ("cb_eval", "P", 0),
)


class Text(ctypes.Structure):
    """Before version 1.0 two flags lay in place of the length. They concern only text tokens."""

    _fields_ = (("text", ctypes.c_char_p), ("length", c_size_t), ("flags", c_uint64))


def with_fields(defaults: Params, layout: Layout, **values: int) -> Params | None:
    """None if the defaults do not fit the layout."""
    pattern, formats = b"", {}
    for part in layout:
        if isinstance(part, bytes):
            pattern += part
        else:
            name, formats[name], default = part
            pattern += b"(?P<%s>%s)" % (name.encode(), re.escape(struct.pack(part[1], default)))
    found = re.match(pattern, bytes(defaults), re.DOTALL)
    if found is None:
        return None
    params = Params.from_buffer_copy(defaults)
    for name, value in values.items():
        struct.pack_into(formats[name], params, found.start(name), value)
    return params
