"""ONNX Runtime's attention operators."""

from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper

from ..worker import Variant, Variants, attention_inputs
from ..workloads import Workload


def prepare(workload: Workload) -> Variants:
    variants: Variants = (
        {"GroupQueryAttention f32": partial(grouped, workload, np.float32)}
        if workload.causal or workload.shape[3] == 1
        else {}
    )
    if workload.suite == "decode":
        variants["GroupQueryAttention f16"] = partial(grouped, workload, np.float16)
    if not workload.causal:
        variants["MultiHeadAttention"] = partial(multi_head, workload)
    return variants


def token_major(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x.swapaxes(1, 2)).reshape(x.shape[0], x.shape[2], -1)


def bound(workload: Workload, node: Any, copies: list[dict[str, np.ndarray]], heads: int) -> Variant:
    """Binds every buffer once. An output called `present_x` is the buffer of the input `past_x`."""
    dtype = helper.np_dtype_to_tensor_dtype
    inputs = [
        helper.make_tensor_value_info(name, dtype(array.dtype), array.shape)
        for name, array in copies[0].items()
    ]
    outputs = [
        helper.make_tensor_value_info(name, dtype(copies[0]["query"].dtype), None) for name in node.output
    ]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph([node], "attention", inputs, outputs), opset_imports=opsets, ir_version=10
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = workload.threads, 4
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    out, bindings = np.empty_like(copies[0]["query"]), []
    for arrays in copies:
        binding = session.io_binding()
        values = {
            name: onnxruntime.OrtValue.ortvalue_from_numpy(array)
            for name, array in (arrays | {"out": out}).items()
        }
        for name in arrays:
            binding.bind_ortvalue_input(name, values[name])
        for name in node.output:
            binding.bind_ortvalue_output(name, values[name.replace("present", "past")])
        bindings.append((binding, values, arrays))
    return Variant(
        lambda copy: session.run_with_iobinding(bindings[copy][0]),
        lambda _: out.reshape(*out.shape[:2], heads, -1).swapaxes(1, 2),
    )


def grouped(workload: Workload, dtype: type) -> Variant:
    batch, heads, kv_heads, queries, keys, _ = workload.shape
    q, k, v = (array.astype(dtype) for array in attention_inputs(workload))
    new = {
        "query": token_major(q),
        "key": token_major(k[:, :, -queries:]),
        "value": token_major(v[:, :, -queries:]),
    }
    lengths = {"last": np.full(batch, keys - 1, np.int32), "total": np.array([keys], np.int32)}
    copies = [new | {"past_key": k.copy(), "past_value": v.copy()} | lengths for _ in range(workload.copies)]
    attributes: dict[str, Any] = {
        "num_heads": heads,
        "kv_num_heads": kv_heads,
        "local_window_size": workload.window or -1,
        "softcap": workload.soft_cap,
    }
    node = helper.make_node(
        "GroupQueryAttention",
        list(copies[0]),
        ["out", "present_key", "present_value"],
        domain="com.microsoft",
        **attributes,
    )
    return bound(workload, node, copies, heads)


def multi_head(workload: Workload) -> Variant:
    """It has no groups, so each group's heads become rows of one."""
    batch, _, kv_heads, _, _, dim = workload.shape
    q, k, v = attention_inputs(workload)
    query = token_major(q.reshape(batch, kv_heads, -1, dim))
    copies = [{"query": query, "key": k.copy(), "value": v.copy()} for _ in range(workload.copies)]
    node = helper.make_node(
        "MultiHeadAttention", list(copies[0]), ["out"], domain="com.microsoft", num_heads=kv_heads
    )
    return bound(workload, node, copies, kv_heads)
