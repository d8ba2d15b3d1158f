"""Writes GGUF files with the gguf package, which shares no code with Lockstep."""

import gguf

Kind = gguf.GGUFValueType


def rewrite(source, target, settings=(), tensors=()):
    """Copies a model with some settings and tensors replaced. None removes one.

    A tensor is an array, or a pair of raw bytes and their type.
    """
    reader = gguf.GGUFReader(source)
    fields = {
        name: field.contents()
        for name, field in reader.fields.items()
        if not name.startswith("GGUF.")
    }
    fields.update(settings)
    writer = gguf.GGUFWriter(target, fields.pop("general.architecture"))
    for name, value in fields.items():
        if value is not None:
            writer.add_key_value(
                name, value, Kind.UINT32 if type(value) is int else Kind.get_type(value)
            )
    stored = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for name, tensor in {**stored, **dict(tensors)}.items():
        if tensor is not None:
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
