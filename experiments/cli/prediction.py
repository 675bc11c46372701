"""The commands that use a trained model. They import their dependencies lazily."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from ...core.errors import UserError
from .options import (
    AllowImport,
    Device,
    FoldOption,
    FoldSelectionOption,
    Out,
    Overwrite,
    Precision,
    check_directory_empty,
)
from .score import Fps, Tier, Times, use_option_names

if TYPE_CHECKING:
    from ...core.manifest import FoldSelection, SavedModel
    from ...inference.candidate_frames import CandidateFrames
    from ...inference.runtimes import Runtime

Model = Annotated[
    Path, Argument(help="A run, a bundle, a .ckpt, or a bundle's id on the Hugging Face hub.")
]
Also = Annotated[
    list[Path] | None,
    Option(help="A model of another task, to run on the same frames. Repeatable."),
]
Method = Annotated[
    str | None, Option(help="A duration method; by default the model's preferred one.")
]
Fact = Annotated[
    list[str] | None, Option(metavar="NAME=VALUE", help="A preoperative covariate. Repeatable.")
]
Facts = Annotated[Path | None, Option(help="A table of covariates, with a row for each video.")]


def _open_annotation_inputs(
    model_path: Path,
    fold: FoldSelection,
    source: Path,
    every_s: int,
    output_directory: Path,
    device: str,
    precision: str,
    allow_import: list[str] | None,
) -> tuple[CandidateFrames, SavedModel, Runtime]:
    from ...core.manifest import SEGMENTATION_MODEL
    from ...inference.candidate_frames import CandidateFrames
    from ...inference.hub import download_if_hub_id
    from ...inference.loading import load_saved_model, resolve_model_path
    from ...inference.runtimes import Runtime

    check_directory_empty(output_directory)
    resolved_path = resolve_model_path(download_if_hub_id(model_path), fold)
    model = load_saved_model(resolved_path, allow_import or ())
    if model.manifest.task != SEGMENTATION_MODEL:
        raise UserError(f"{model_path}: predicts no masks. Pass a model of the task anatomy.")
    frames = CandidateFrames(source, every_s, output_directory)
    return frames, model, Runtime.from_options(model, device, precision, optimize_throughput=True)


def export(
    run: Path,
    out: Out,
    fold: FoldSelectionOption = None,
    precision: Precision = "auto",
    allow_import: AllowImport = None,
    licence: Annotated[
        str | None, Option("--license", help="The model card's licence, such as cc-by-nc-sa-4.0.")
    ] = None,
) -> None:
    """Write a bundle: ONNX files that are checked against PyTorch, a manifest and a model card."""
    check_directory_empty(out)
    from ..exporting import export_model

    differences = export_model(run, fold, out, precision, allow_import or (), licence)
    for name, difference in differences.items():
        print(f"{name}: differs from PyTorch by {difference:.1e}")
    print(f"Exported {run}{'' if fold is None else f', fold {fold},'} to {out}")


def predict(
    model: Model,
    source: Annotated[
        str, Argument(metavar="INPUT", help="A video, an image, features, a directory or a URL.")
    ],
    out: Out,
    also: Also = None,
    fold: FoldSelectionOption = None,
    method: Method = None,
    fact: Fact = None,
    facts: Facts = None,
    overlay: Annotated[
        bool, Option("--overlay", help="Also draw the results on the frames.")
    ] = False,
    serve: Annotated[
        str | None,
        Option(
            metavar="[HOST:]PORT",
            help="Show a live source's --overlay in a browser; on loopback by default.",
        ),
    ] = None,
    masks: Annotated[bool, Option("--masks", help="Also write the masks of video frames.")] = False,
    annotation_format: Annotated[
        Literal["coco", "cvat", "label-map"] | None,
        Option("--format", help="Write the images and their masks for an annotation tool instead."),
    ] = None,
    polygons: Annotated[
        bool, Option("--polygons", help="With coco or cvat, write polygons and not run lengths.")
    ] = False,
    every: Annotated[
        int | None,
        Option(min=1, help="With --format, the seconds between a video's frames; 1 by default."),
    ] = None,
    smoothing: Annotated[
        float | None,
        Option(min=0, max=10, help="Overlay contour smoothing, in seconds; 0 disables it."),
    ] = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
    precision: Precision = "auto",
    timeout: Annotated[
        float, Option(min=0.1, help="Read timeout of a live source, in seconds.")
    ] = 10.0,
    allow_import: AllowImport = None,
) -> None:
    """Predict on videos, images or a live source."""
    from ...inference.predict import PredictionJob, is_live_source

    if serve and not (overlay and is_live_source(source)):
        raise UserError(
            "--serve: needs --overlay and a live source. For a file, use `lapsight review`.",
            key="--serve",
        )
    if polygons and annotation_format not in ("coco", "cvat"):
        raise UserError("--polygons: needs --format coco or --format cvat.", key="--polygons")
    if annotation_format:
        has_smoothing = smoothing is not None
        if also or overlay or masks or overwrite or method or fact or facts or has_smoothing:
            raise UserError(
                "--format: writes a data set into a new directory, so it takes no --also, "
                "--overlay, --masks, --overwrite, --smoothing, --method or facts.",
                key="--format",
            )
        from ...inference.preannotation import write_preannotations

        frames, saved, runtime = _open_annotation_inputs(
            model, fold, Path(source), every or 1, out, device, precision, allow_import
        )
        write_preannotations(saved, runtime, frames, out, annotation_format, polygons)
        return print(f"Wrote {len(frames)} model-labelled image(s) to {out}")
    if every:
        raise UserError("--every: needs --format.", key="--every")
    from ...core.precision import FLOAT32
    from ...inference.covariate_arguments import CovariateArguments
    from ...inference.live_view import serve_live_view
    from ...inference.multi_gpu import VideoDistributor
    from ...inference.predictor_set import PredictorSet
    from ...inference.runtimes import Runtime
    from ...inference.smoothing import DEFAULT_SMOOTHING_S

    paths = [model, *(also or ())]
    create_runtime = partial(
        Runtime.from_options,
        device=device,
        precision=precision,
        optimize_throughput=not is_live_source(source),
    )
    create_job = partial(
        PredictionJob.load,
        partial(PredictorSet.load, paths, fold, method, create_runtime, allow_import or ()),
        output_directory=out,
        save_overlay=overlay,
        save_masks=masks,
        overwrite=overwrite,
        covariate_arguments=CovariateArguments(fact or (), facts),
        use_exact_resize=precision == FLOAT32,
        smoothing_s=DEFAULT_SMOOTHING_S if smoothing is None else smoothing,
        model_paths=[f"{path.resolve()} {fold}" for path in paths],
    )
    with serve_live_view(serve) if serve else nullcontext() as view:
        job = create_job(publish_frame=view.publish_frame if view else None)
        job.run(source, timeout, VideoDistributor(create_job, device))


def review(
    model: Model,
    source: Annotated[Path, Argument(metavar="VIDEO", help="A video, or a directory of videos.")],
    out: Out,
    also: Also = None,
    truth: Annotated[
        Path | None, Option(help="The labels; by default those of the video's data set, if any.")
    ] = None,
    fps: Fps = None,
    times: Times = None,
    tier: Tier = None,
    fold: FoldSelectionOption = None,
    method: Method = None,
    fact: Fact = None,
    facts: Facts = None,
    mask_fps: Annotated[
        float, Option(min=0.01, max=120, help="The number of frames to segment per second.")
    ] = 5.0,
    overwrite: Overwrite = False,
    device: Device = "auto",
    precision: Precision = "auto",
    allow_import: AllowImport = None,
) -> None:
    """Write <video>.html, which plays the video beside its predictions and labels."""
    from ...inference.covariate_arguments import CovariateArguments
    from ...inference.predictor_set import PredictorSet
    from ...inference.review import ReviewJob
    from ...inference.runtimes import Runtime
    from ...sources.base import Request

    if (fps or times or tier) and not truth:
        raise UserError("--fps, --times and --tier: need --truth.", key="--truth")
    create_runtime = partial(
        Runtime.from_options, device=device, precision=precision, optimize_throughput=True
    )
    paths = [model, *(also or ())]
    predictors = PredictorSet.load(paths, fold, method, create_runtime, allow_import or ())
    labels = truth and Request(truth, fps=fps, times=times, tier=tier)
    covariates = CovariateArguments(fact or (), facts)
    with use_option_names():
        ReviewJob(predictors, out, labels, covariates, mask_fps, overwrite).run(source)


def rank(
    run: Annotated[Path, Argument(help="An anatomy run with several folds.")],
    source: Annotated[Path, Argument(metavar="INPUT", help="Unlabelled images or videos.")],
    out: Out,
    count: Annotated[int, Option(min=1, help="The maximum number of frames.")] = 100,
    every: Annotated[int, Option(min=1, help="The seconds between a video's frames.")] = 4,
    device: Device = "auto",
    precision: Precision = "auto",
    allow_import: AllowImport = None,
) -> None:
    """Select the frames to annotate next: distinct ones on which a run's folds disagree most."""
    from ...inference.loading import load_provenance, resolve_model_path
    from ...inference.ranking import rank_frames

    frames, model, runtime = _open_annotation_inputs(
        run, "all", source, every, out, device, precision, allow_import
    )
    provenance = load_provenance(resolve_model_path(run, "all"))
    selected_count = rank_frames(model, provenance, runtime, frames, count, out)
    print(f"Wrote {selected_count} of {len(frames)} frame(s), and their ranking, to {out}")


def extract(
    model: Annotated[str, Argument(help="A run, a bundle, a .ckpt or an encoder's name.")],
    source: Annotated[Path, Argument(metavar="INPUT", help="A video, or a directory of videos.")],
    out: Out,
    fold: FoldOption = None,
    size: Annotated[
        tuple[int, int] | None,
        Option(min=16, max=4096, help="An encoder's height and width; 224 224 by default."),
    ] = None,
    weights: Annotated[
        Path | None, Option(help="An encoder's weights file, instead of a download.")
    ] = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
    precision: Precision = "auto",
    allow_import: AllowImport = None,
) -> None:
    """Write <video>.npy of features, with a row for each second."""
    from ...inference.extract import DEFAULT_IMAGE_SIZE, VideoFeatureExtractor
    from ...inference.multi_gpu import VideoDistributor

    if not Path(model).is_dir() and Path(model).suffix != ".ckpt":
        arguments = (model, list(size or DEFAULT_IMAGE_SIZE), weights, device, precision)
        create_extractor = partial(VideoFeatureExtractor.from_encoder, *arguments)
    elif size or weights:
        raise UserError(f"{model}: defines its input size and weights. Omit --size and --weights.")
    else:
        arguments = (Path(model), fold, device, precision, allow_import or ())
        create_extractor = partial(VideoFeatureExtractor.from_model, *arguments)
    distributor = VideoDistributor(create_extractor, device)
    file_count = create_extractor().write_features(source, out, overwrite, distributor)
    print(f"Wrote {file_count} file(s) to {out}")
