"""The private PyTorch API that ONNX export depends on."""

import pytest
import torch
from torch.export import _patches

from lapsight.inference.export import _clear_rnn_dispatch_cache

DISPATCH_KEY = torch.DispatchKey.CompositeImplicitAutograd


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_clear_rnn_dispatch_cache_evicts_stale_decomposition(name):
    operator = getattr(torch.ops.aten, name).input
    register_decomposition = getattr(_patches, f"register_{name}_while_loop_decomposition")
    _clear_rnn_dispatch_cache()
    try:
        with register_decomposition():
            while_loop_kernel = operator._get_dispatch(DISPATCH_KEY)
        assert operator._dispatch_cache.get(DISPATCH_KEY) is while_loop_kernel, (
            "PyTorch now invalidates the cache itself. Remove _clear_rnn_dispatch_cache."
        )
        _clear_rnn_dispatch_cache()
        assert operator._get_dispatch(DISPATCH_KEY) is not while_loop_kernel
    finally:
        _clear_rnn_dispatch_cache()
