"""The state of a user's object as JSON and tensors, so that a checkpoint holds no pickle."""

from collections import Counter, defaultdict, deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raytrain_jobs.errors import InputError

_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "deque": deque}


def pack(value: Any, tensors: dict[str, Tensor], where: str) -> Any:
    """Returns JSON, and adds the tensors that it names. `where` is what an error calls the value."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: pack(torch.from_numpy(np.array(value)), tensors, where)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor) and value.layout == torch.strided:
        tensors[name := str(len(tensors))] = value
        return {"tensor": name}
    if isinstance(value, Counter):
        return {"counter": pack(dict(value), tensors, where)}
    if isinstance(value, dict) and not isinstance(value, defaultdict):
        return {"dict": [[pack(k, tensors, where), pack(v, tensors, f"{where}[{k!r}]")] for k, v in value.items()]}
    for kind, collection in _COLLECTIONS.items():
        if isinstance(value, collection) and not hasattr(value, "_fields"):  # a named tuple would lose its names
            items = [pack(item, tensors, f"{where}[{place}]") for place, item in enumerate(value)]
            return {kind: items} | ({"maxlen": value.maxlen} if kind == "deque" else {})
    raise InputError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold; keep to dense tensors, numeric "
        "arrays, numbers, text and None, in plain dicts, lists, tuples, sets and deques."
    )


def unpack(packed: Any, tensors: dict[str, Tensor]) -> Any:
    match packed:
        case {"tensor": name}:
            return tensors[name].clone()
        case {"array": tensor}:
            return unpack(tensor, tensors).numpy()
        case {"scalar": tensor}:
            return unpack(tensor, tensors).numpy()[()]
        case {"counter": counts}:
            return Counter(unpack(counts, tensors))
        case {"dict": pairs}:
            return {unpack(key, tensors): unpack(value, tensors) for key, value in pairs}
        case {"deque": items, "maxlen": most}:
            return deque((unpack(item, tensors) for item in items), most)
        case dict():
            ((kind, items),) = packed.items()
            return _COLLECTIONS[kind](unpack(item, tensors) for item in items)
    return packed
