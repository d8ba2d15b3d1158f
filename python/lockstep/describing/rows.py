"""Finds the steps that treat each token alone, and rewrites them for one token. A graph of such
steps serves any length, and any rows can be computed without the others."""

from dataclasses import replace

from lockstep.describing.views import Step, View

Split = tuple[int, tuple[int, int, int]]  # an axis, and its size as (before, tokens, after)


def find_tokens(views: list[View], length: int, axes: int) -> Split | None:
    """Where, in the first `axes` axes that the views share, the tokens go by."""
    sizes = views[0].shape[:axes]
    for view in views:
        unit = view.buffer.token_stride
        for index, (size, stride) in enumerate(view.axes[:axes] if unit else []):
            if unit and stride and unit % stride == 0 and size % (unit // stride * length) == 0:
                after = unit // stride
                return index, (size // length // after, length, after)
    # No weight or setting has a multiple of the length as its size.
    found = [index for index, size in enumerate(sizes) if size % length == 0]
    return (found[0], (1, length, sizes[found[0]] // length)) if len(found) == 1 else None


def tokens_first(view: View, split: Split) -> View:
    return view.split(*split).moved(split[0] + 1, 0)


def _share_of_one(view: View, unit: int, length: int) -> View | None:
    """Of a view with its tokens first: one token's values, in a buffer without the others."""
    period = unit * length
    rest = [(size, stride if size > 1 else 0) for size, stride in view.axes[1:]]
    inner = view.offset % period + sum((size - 1) * (stride % period) for size, stride in rest)
    if view.strides[0] != unit or view.buffer.size % period or inner >= unit:
        return None

    def shrunk(distance: int) -> int:
        return distance // period * unit + distance % period

    row = view.with_axes((size, shrunk(stride)) for size, stride in rest)
    return replace(row, offset=shrunk(view.offset))


def _for_one_row(step: Step, length: int) -> Step | None:
    views = [*step.inputs, step.out]
    if step.op == "range" and step.out.shape == (length,) and step.out.is_in_order():
        step.out.buffer.token_stride = 1
        return replace(step, op="position", out=step.out.with_axes([(1, 0)]))
    if not any(view.buffer.token_stride for view in views) and all(
        size % length for view in views for size in view.shape
    ):
        return step
    split = None if step.op == "unknown" else find_tokens(views, length, len(step.out.shape) - 1)
    if split is None:
        return None
    *inputs, out = (tokens_first(view, split) for view in views)
    if any(size % length == 0 for view in (*inputs, out) for size in view.shape[1:]):
        return None
    if not out.buffer.token_stride and out.buffer.writes[0] is not step:
        return None
    out.buffer.token_stride = out.buffer.token_stride or out.strides[0]
    rows: list[View] = []
    by_position = {}
    for view in (out, *inputs):
        if unit := view.buffer.token_stride:
            if (row := _share_of_one(view, unit, length)) is None:
                return None
            rows.append(row)
            continue
        # A table, such as learned positions, of which each token reads its own part.
        if view.strides[0]:
            by_position[len(rows)] = view.strides[0]
        rows.append(view.with_axes(view.axes[1:]))
    return replace(step, out=rows[0], inputs=tuple(rows[1:]), note=by_position)


def follow_tokens(step: Step, length: int) -> None:
    """Steps must come in order."""
    if not any(view.buffer.mixes_tokens for view in (step.out, *step.inputs)):
        step.for_one_row = _for_one_row(step, length)
    step.out.buffer.mixes_tokens = step.for_one_row is None
