"""Export of a run's model as an ONNX bundle, verified against PyTorch."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from ..core.devices import supports_int8
from ..core.errors import RunError, UserError, format_exception
from ..core.files import write_directory_atomically, write_json
from ..core.manifest import (
    DURATION_MODEL,
    ENSEMBLE_FILE,
    FORMAT_VERSION,
    SEGMENTATION_MODEL,
    SavedModel,
    get_member_directory,
)
from ..core.network_specs import (
    AnticipationSpec,
    FrameSpec,
    ImageSpec,
    ModuleSpec,
    NetworkSpec,
    ProbeSpec,
    SegmentationSpec,
    SequenceSpec,
)
from ..core.precision import INT8, PrecisionCheck
from ..models.factory import load_model_network
from ..sources.deduplication.provenance import save_anonymous_provenance
from .duration import require_frame_methods
from .loading import load_saved_model
from .runtimes import load_forward_function, run_stepwise

RELATIVE_TOLERANCE = 1e-3
"""The maximum absolute error, as a fraction of max(1, largest absolute output)."""
VERIFICATION_STEP_COUNT = 50
TRACE_STEP_COUNT = 37
MAX_INT8_SIZE_RATIO = 0.8

PrecisionEvaluator = Callable[[SavedModel, str], PrecisionCheck | None]
"""Evaluates a model on validation data in float32 and a reduced precision, or returns None."""

_OUTPUT_NAMES = {
    AnticipationSpec: ["minutes", "next_state"],
    FrameSpec: ["features", "logits"],
    ProbeSpec: ["probabilities"],
    SegmentationSpec: ["logits"],
    SequenceSpec: ["outputs", "next_state"],
}


def _create_example_inputs(spec: NetworkSpec, seed: int, step_count: int) -> dict[str, np.ndarray]:
    """Create random inputs, keyed by their ONNX input names."""
    rng = np.random.default_rng(seed)
    if isinstance(spec, ImageSpec):
        return {"images": rng.integers(256, size=(1, *spec.size, 3), dtype=np.uint8)}
    if isinstance(spec, ProbeSpec):
        return {"features": rng.random((max(2, step_count), spec.inputs), np.float32)}
    assert isinstance(spec, SequenceSpec)
    inputs = rng.random((1, step_count, spec.inputs), np.float32)
    return {"inputs": inputs, "state": np.zeros((1, spec.state_size), np.float32)}


def _compute_relative_error(model: SavedModel, bundle: SavedModel, name: str) -> float:
    """Compare the outputs of network `name` in `bundle` with those in `model`.

    A causal temporal network runs stepwise in the bundle, and on the whole sequence in PyTorch.
    """
    spec = model.manifest.networks[name]
    inputs = _create_example_inputs(spec, 1, VERIFICATION_STEP_COUNT).values()
    expected = load_forward_function(model, name)(*inputs)
    exported = load_forward_function(bundle, name)
    is_stepwise = isinstance(spec, SequenceSpec) and not spec.is_offline
    actual = run_stepwise(exported, *inputs) if is_stepwise else exported(*inputs)
    pairs = zip(expected, actual, strict=True)
    relative_errors = [
        np.abs(reference - output).max(initial=0) / np.abs(reference).max(initial=1)
        for reference, output in pairs
    ]
    return float(np.max(relative_errors))


def _get_dynamic_shapes(spec: NetworkSpec) -> tuple[dict[int, Any] | None, ...] | None:
    """Mark the time axis of probes and non-causal networks as dynamic. Others have none."""
    if isinstance(spec, ProbeSpec):
        return ({0: torch.export.Dim.DYNAMIC},)
    return ({1: torch.export.Dim.DYNAMIC}, None) if spec.is_offline else None


def _clear_rnn_dispatch_cache() -> None:
    """Clear the LSTM and GRU kernels that PyTorch cached during an earlier export.

    To export a dynamic sequence length, PyTorch temporarily registers a `while_loop`
    decomposition of these operators, but does not invalidate their dispatch cache. Without this
    call, an export can reuse the decomposition of the previous export in the same process.

    `_dispatch_cache` is private and has no public equivalent. `tests/inference/test_export.py`
    fails if it changes, or if PyTorch starts to invalidate it.
    """
    for operator in (torch.ops.aten.lstm, torch.ops.aten.gru):
        operator.input._dispatch_cache.clear()


def _write_onnx(model: SavedModel, name: str, path: Path) -> None:
    spec = model.manifest.networks[name]
    example_inputs = _create_example_inputs(spec, 0, TRACE_STEP_COUNT if spec.is_offline else 1)
    network = load_model_network(model, name)
    _clear_rnn_dispatch_cache()
    try:
        program = torch.onnx.export(
            network,
            tuple(map(torch.from_numpy, example_inputs.values())),
            input_names=list(example_inputs),
            output_names=_OUTPUT_NAMES[type(spec)],
            dynamic_shapes=_get_dynamic_shapes(spec),
            optimize=not spec.is_offline,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise RunError(
            f"'{name}' cannot be written as ONNX ({format_exception(error.__cause__ or error)}). "
            "Nothing was written. Predict from the run instead."
        ) from None
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Removes stack traces, which contain local paths.
        # After an LSTM, the exporter records the traced length as a static shape, which graph
        # optimizers then rely on.
        for value in node.outputs if spec.is_offline else ():
            value.shape = None
    program.save(path, external_data=False)


def _try_quantize_network(bundle: SavedModel, name: str) -> bool:
    """Write an int8 copy of network `name`, and return whether it is worth evaluating.

    Only matrix multiplications are quantized, so a convolutional network gains nothing.
    """
    from onnxruntime.quantization import quantize_dynamic

    float32_path = bundle.files[name]
    int8_path = bundle.get_int8_path(name)
    logging.disable(logging.WARNING)  # The quantizer logs advice to the root logger.
    try:
        quantize_dynamic(float32_path, int8_path, op_types_to_quantize=["MatMul"], per_channel=True)
    finally:
        logging.disable(logging.NOTSET)
    return int8_path.stat().st_size < MAX_INT8_SIZE_RATIO * float32_path.stat().st_size


def _try_quantize_bundle(bundle: SavedModel, evaluate_precision: PrecisionEvaluator) -> SavedModel:
    """Add int8 networks and their validation scores to an anatomy `bundle`, if supported.

    Duration models are skipped, because their temporal networks were not trained on int8 features.
    """
    if bundle.manifest.task != SEGMENTATION_MODEL or not supports_int8():
        return bundle
    if not all(_try_quantize_network(bundle, name) for name in bundle.files):
        return bundle
    precision_check = evaluate_precision(bundle, INT8)
    return bundle.update_manifest(precision_check=precision_check)


def export_bundle(
    model: SavedModel, output_directory: Path, evaluate_precision: PrecisionEvaluator | None = None
) -> dict[str, float]:
    """Export `model` as an ONNX bundle.

    Args:
        model: The model of one fold of a run, or an ensemble of segmentation models.
        output_directory: Directory of the bundle.
        evaluate_precision: If given, int8 quantization is attempted and evaluated with it.

    Returns:
        The relative error against PyTorch, by network name.

    Raises:
        RunError: If a network cannot be exported or its error exceeds `RELATIVE_TOLERANCE`.
            Nothing is written in that case.
    """
    if model.manifest.task == DURATION_MODEL:
        require_frame_methods(model)
    if any(isinstance(spec, ModuleSpec) for spec in model.manifest.networks.values()):
        raise UserError(
            f"A model of task={model.manifest.task} cannot be exported, as lapsight does not know "
            "its inputs. Load its model.ckpt, and call the module's to_onnx."
        )
    for library in ("torch.onnx", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with TemporaryDirectory() as temporary_directory, warnings.catch_warnings(action="ignore"):
        networks = {
            name: spec.strip_component_args() for name, spec in model.manifest.networks.items()
        }
        manifest = replace(model.get_anonymous_manifest(), networks=networks)
        files = {name: Path(temporary_directory, f"{name}.onnx") for name in model.files}
        bundle = SavedModel(manifest, files, model.allow_import)
        differences = {}
        for name in model.manifest.networks:
            _write_onnx(model, name, bundle.files[name])
            differences[name] = _compute_relative_error(model, bundle, name)
            if not differences[name] <= RELATIVE_TOLERANCE:
                raise RunError(
                    f"The exported '{name}' differs from PyTorch by {differences[name]:.2g}, over "
                    f"{RELATIVE_TOLERANCE}. Nothing was written. Predict from the run instead."
                )
        if evaluate_precision:
            bundle = _try_quantize_bundle(bundle, evaluate_precision)
        bundle.save(output_directory)
    save_anonymous_provenance(model, output_directory)
    return differences


def export_members(model: SavedModel, output_directory: Path) -> dict[str, float]:
    """Export an ensemble as a bundle that contains the bundle of each member.

    Returns:
        The relative error against PyTorch, by member and network name.
    """
    differences = {}
    with write_directory_atomically(output_directory) as directory:
        for index, member in enumerate(model.members):
            path = get_member_directory(directory, index)
            errors = export_bundle(member, path)
            differences |= {f"{path.name}/{name}": error for name, error in errors.items()}
        listing = {"format_version": FORMAT_VERSION, "member_count": len(model.members)}
        write_json(directory / ENSEMBLE_FILE, listing)
        load_saved_model(directory).manifest.save(directory)
    return differences
