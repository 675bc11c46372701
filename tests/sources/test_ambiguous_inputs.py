"""Tests that ambiguous input is parsed correctly, or rejected with the setting that resolves it."""

import shutil

import numpy as np
import pytest
from PIL import Image

from helpers import (
    TIMELINE_PHASES,
    TINY_OVERRIDES,
    read_metrics,
    run_cli,
    score_predictions,
    train_recipe,
    write_image,
    write_text_file,
    write_timelines,
    write_video,
)
from lapsight.core.errors import UserError
from lapsight.estimators.duration_statistics import compute_default_horizon_s
from lapsight.sources.base import Request
from lapsight.sources.formats import read_surgery_dataset
from lapsight.sources.io.label_maps import read_mask
from lapsight.sources.io.tables import read_table
from lapsight.sources.surgeries.cholec80 import PHASES

TIMELINE = np.repeat([0, 1, 2], [4, 9, 7])


def read_phases(root, **options):
    surgeries = read_surgery_dataset(Request(root, **options)).surgeries
    return {name: surgery.phases.tolist() for name, surgery in surgeries.items()}


def write_phase_file(path, phases, step=1):
    return write_text_file(
        path,
        "Frame\tPhase\n"
        + "".join(f"{step * index}\t{phase}\n" for index, phase in enumerate(phases)),
    )


@pytest.mark.parametrize("step", [1, 30])
def test_label_fps_is_inferred_or_required(tmp_path, step):
    write_phase_file(tmp_path / "phase_annotations/a-phase.txt", TIMELINE, step)
    with pytest.raises(UserError, match=rf"Set data\.fps={step} if"):
        read_phases(tmp_path)
    with pytest.raises(UserError, match=f"Set --fps {step} if"):
        score_predictions("phases", tmp_path, tmp_path / "phase_annotations")
    assert read_phases(tmp_path, fps=step) == {"a": TIMELINE.tolist()}
    write_video(tmp_path / "videos/a.mp4", np.arange(600) / 30, fps=30)
    assert read_phases(tmp_path) == {"a": TIMELINE.tolist()}


def test_score_phases_requires_fps_for_real_1_hz_files(real, tmp_path):
    for path in real.glob("tmrnet/*/video*"):
        phases = [line.split()[1] for line in path.read_text().splitlines() if line[:1].isdigit()]
        write_phase_file(tmp_path / path.parent.name / path.name, phases)
    with pytest.raises(UserError, match="Set --fps 1 if"):
        score_predictions("phases", tmp_path / "truth", tmp_path / "predicted")
    for prediction_path in (tmp_path / "predicted", real / "tmrnet/predicted"):
        scores = score_predictions(
            "phases", tmp_path / "truth", prediction_path, "--relaxed", "--fps", 1
        )
        assert scores["jaccard"] == pytest.approx(0.7655, abs=5e-5)


def test_score_phases_requires_phase_ids_for_unordered_format(timelines, tmp_path):
    dataset = read_surgery_dataset(Request(timelines))
    for name, surgery in dataset.surgeries.items():
        ids = [TIMELINE_PHASES.index(dataset.phases[phase]) + 1 for phase in surgery.phases]
        write_text_file(tmp_path / f"{name}.csv", "".join(f"{number}\n" for number in ids))
    with pytest.raises(UserError, match="--phase-ids"):
        score_predictions("phases", timelines, tmp_path)
    order = "1=Access,dissection,clipping,closure"
    assert score_predictions("phases", timelines, tmp_path, "--phase-ids", order)["accuracy"] == 1
    with pytest.raises(UserError, match="Did you mean access"):
        score_predictions(
            "phases", timelines, tmp_path, "--phase-ids", order.replace("Access", "acess")
        )


@pytest.mark.parametrize(
    ("predicted", "accuracy"), [([0, 1, 2], 1 / 3), ([0, 3, 5], 2 / 3), ([0, 3.0, 30], 2 / 3)]
)
def test_score_phases_counts_unknown_id_as_misprediction(tmp_path, predicted, accuracy):
    label_file = write_phase_file(tmp_path / "truth/v.csv", [0, 3, 8], 25)
    prediction_path = write_phase_file(tmp_path / "pred/v.csv", predicted, 25)
    assert score_predictions("phases", label_file, prediction_path)["accuracy"] == pytest.approx(
        accuracy
    )


def test_cataract101_ids_are_zero_based_only_with_id_0(real, tmp_path):
    phases = (
        read_surgery_dataset(Request(real / "cataract101")).surgeries["case_269"].phases.clip(0, 8)
    )
    write_phase_file(tmp_path / "case_269.csv", phases)
    assert score_predictions("phases", real / "cataract101", tmp_path)["accuracy"] > 0.9
    write_phase_file(tmp_path / "case_269.csv", phases + 1)
    with pytest.raises(UserError, match="--phase-ids"):
        score_predictions("phases", real / "cataract101", tmp_path)


def format_hms(seconds):
    return f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"


@pytest.mark.parametrize(
    ("times", "format_time"),
    [
        ("clock", lambda seconds: format_hms(seconds + 8 * 3600)),
        ("clock", lambda seconds: seconds + 8 * 3600),
        ("minutes", lambda seconds: f"{seconds // 60}:{seconds % 60:02}:00"),
    ],
)
def test_timelines_requires_times_for_non_elapsed_values(timelines, tmp_path, times, format_time):
    root = write_timelines(tmp_path, format_time=format_time)
    with pytest.raises(UserError, match=rf"data\.times={times}"):
        read_phases(root)
    with pytest.raises(UserError, match=f"--times {times}"):
        score_predictions("rsd", root, root)
    assert read_phases(root, times=times) == read_phases(timelines)


def test_timelines_reads_whole_minutes(tmp_path):
    write_text_file(tmp_path / "phases.csv", "video,start_s,end_s,phase\na,0:00:00,0:35:00,x\n")
    assert len(read_phases(tmp_path)["a"]) == 2100
    write_text_file(tmp_path / "phases.csv", "video,start_s,end_s,phase\na,0:00:00,1:10:00,x\n")
    assert len(read_phases(tmp_path, times="elapsed")["a"]) == 4200


@pytest.mark.parametrize("closing_quote", ["", '"'])
def test_read_table_loses_no_row_to_quotes(tmp_path, closing_quote):
    path = write_text_file(
        tmp_path / "t.csv", f'a,b,note\n1,2,\n3,4,"hard\n5,6,{closing_quote}\n7,8,\n'
    )
    with pytest.raises(UserError, match="line 3: a quote opens here"):
        read_table(path, ["a", "b"])
    table = read_table(write_text_file(path, 'a,b,note\n1,2,"two\nlines"\n3,4,\n'), ["a", "b"])
    assert (table.text("a"), list(table.lines)) == (["1", "3"], [2, 4])


@pytest.mark.slow
def test_evaluate_matches_phases_by_name(timelines, tmp_path):
    run = train_recipe("rsd-baselines", timelines, tmp_path / "run")
    table = write_timelines(tmp_path / "new", "new", seed=1) / "phases.csv"
    text = table.read_text()

    def evaluate_mae(spelling):
        write_text_file(table, text.replace("dissection", spelling))
        output_directory = tmp_path / f"run-{len(list(tmp_path.iterdir()))}"
        run_cli("evaluate", run, f"data.root={table.parent}", f"run.dir={output_directory}")
        return read_metrics(output_directory)["test/phase-gt-mean/mae_s"]

    assert evaluate_mae("Dissection") == evaluate_mae("dissection")
    with pytest.raises(UserError, match="lacks the model's phases dissection, and has disection"):
        evaluate_mae("disection")


def test_evaluate_rejects_missing_class(trained, masks, tmp_path):
    run, root = trained("anatomy"), shutil.copytree(masks, tmp_path / "data")
    for table in root.glob("*.csv"):
        write_text_file(table, table.read_text().replace("tool", "instrument"))
    command = ["evaluate", run, f"data.root={root}", f"split.file={run / 'splits.csv'}"]
    with pytest.raises(UserError, match=r"lacks the model's tool.*data\.classes=\[liver\]"):
        run_cli(*command)
    run_cli(*command, "data.classes=[liver]", f"run.dir={tmp_path / 'out'}")
    assert read_metrics(tmp_path / "out")["test/iou"] == read_metrics(run)["test/iou/liver"]


def test_score_masks_rejects_missing_class(trained, masks, tmp_path):
    run = trained("anatomy")
    prediction_path = shutil.copytree(run / "predictions", tmp_path / "pred")
    (prediction_path / "tool").rename(prediction_path / "instrument")
    with pytest.raises(UserError, match="no directory for tool, but has instrument"):
        score_predictions("masks", masks, prediction_path)
    scores = score_predictions("masks", masks, prediction_path, "--classes", "liver")
    assert scores["iou"] == pytest.approx(read_metrics(run)["test/iou/liver"])


def test_score_masks_accepts_run_at_input_size(masks, tmp_path):
    settings = [*TINY_OVERRIDES, "seg.score_at=input", "seg.lr=1e-2", "seg.batch_size=2"]
    run = train_recipe("anatomy", masks, tmp_path, *settings)
    assert Image.open(run / "predictions/liver/20.png").size == (32, 32)
    assert score_predictions("masks", masks, run)["iou"] == pytest.approx(
        read_metrics(run)["test/iou"]
    )
    assert read_metrics(run)["test/iou"] > 0


def make_mask_image(foreground, background):
    """Create an image with 20 foreground and 80 background pixels."""
    return Image.fromarray(np.array([[foreground] * 10] * 2 + [[background] * 10] * 8, np.uint8))


@pytest.mark.parametrize(
    ("image", "pixels"),
    [
        (make_mask_image((0, 0, 0, 255), (255, 255, 255, 0)), 20),
        (make_mask_image((255, 0, 0, 128), (0, 0, 0, 0)), 20),
        (make_mask_image((0, 255), (255, 0)), 20),
        (make_mask_image((0, 0, 0, 255), (255, 255, 255, 0)).quantize(), 20),
        (make_mask_image((255, 255, 255, 0), (255, 255, 255, 0)), 0),
        (make_mask_image((255, 0, 0), (0, 0, 0)), 20),
        (make_mask_image((255, 0, 0), (255, 255, 255)), None),
        (make_mask_image((255, 0, 0), (255, 255, 255)).quantize(), None),
    ],
)
def test_read_mask_parses_single_class(tmp_path, image, pixels):
    path = write_image(tmp_path / "m.png", image)
    if pixels is None:
        with pytest.raises(UserError, match="a colour on white"):
            read_mask(path)
    else:
        assert read_mask(path).sum() == read_mask(path)[:2].sum() == pixels


@pytest.mark.parametrize("background", [(255, 255, 255, 0), (0, 0, 0, 0)])
@pytest.mark.parametrize("values", [{0: 0, 1: 1, 255: 255}, {0: 0, 1: 1, 255: 2}])
def test_read_mask_rejects_multiclass_transparency(tmp_path, background, values):
    with pytest.raises(UserError, match="Save it without transparency"):
        read_mask(
            write_image(tmp_path / "m.png", make_mask_image((0, 0, 0, 255), background)), values
        )


@pytest.mark.parametrize(
    ("median_s", "horizon_s"), [(2100, 1500), (1500, 600), (470, 180), (25, 10)]
)
def test_default_horizon_depends_on_median(median_s, horizon_s):
    assert compute_default_horizon_s([1, median_s, 9000]) == horizon_s


@pytest.mark.parametrize("setting", ["null", "100"])
@pytest.mark.slow
def test_score_rsd_uses_run_horizon(timelines, tmp_path, setting):
    run = train_recipe(
        "rsd-baselines", timelines, tmp_path / "run", f"forecast.horizon_s={setting}"
    )
    prediction_directory = run / "predictions/elapsed-median"
    for key in ("brier", "call_early_s"):
        expected = pytest.approx(read_metrics(run)[f"test/elapsed-median/{key}"])
        assert score_predictions("rsd", timelines, run)[f"elapsed-median/{key}"] == expected
        assert score_predictions("rsd", timelines, prediction_directory)[key] == expected
        assert read_metrics(run)[f"test/elapsed-median/{key}"] > 0
    with pytest.raises(UserError, match="--horizon: got 77 s"):
        score_predictions("rsd", timelines, run, "--horizon", 77)
    with pytest.raises(UserError, match="--horizon: is needed"):
        score_predictions(
            "rsd", timelines, shutil.copytree(prediction_directory, tmp_path / "copy")
        )


@pytest.mark.parametrize(
    ("row", "message"), [("2,1,3,50", "not percentages"), ("2,3,1,0.5", "Swap them")]
)
def test_score_rsd_rejects_invalid_predictions(tmp_path, row, message):
    write_text_file(tmp_path / "truth/phases.csv", "video,start_s,end_s,phase\na,0,1,x\n")
    prediction_path = write_text_file(
        tmp_path / "a.csv", f"second,rsd_s,rsd_low_s,rsd_high_s,p_ends_soon\n0,{row}\n"
    )
    with pytest.raises(UserError, match=f"line 2.*{message}"):
        score_predictions("rsd", tmp_path / "truth", prediction_path, "--horizon", 1)


@pytest.mark.slow
def test_score_phases_accepts_run(trained, videos):
    run = trained("rsd-paper")
    assert score_predictions("phases", videos, run)["jaccard"] == pytest.approx(
        read_metrics(run)["test/phase/jaccard"]
    )
    with pytest.raises(UserError, match="this run predicts no phases"):
        score_predictions("phases", videos, trained("rsd-baselines"))


@pytest.fixture
def recordings(tmp_path):
    for number, suffix in enumerate(("mp4", "m2ts", "mxf", "vob")):
        path = tmp_path / f"videos/op{number}.{suffix}"
        write_video(path, np.arange(55) / 25, codec="mpeg2video", seed=number)
    return tmp_path


def test_videos_format_reads_recorder_suffixes(recordings):
    write_text_file(recordings / "split.csv", "")
    write_text_file(recordings / "README.txt", "")
    assert list(read_phases(recordings, pictures=True)) == ["op0", "op1", "op2", "op3"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("phases.csv", "video,start_s,end_s,phase\nop0,0,2,x\n", r"op1\.m2ts: has no rows"),
        ("phases.ods", "", r"phases\.ods may contain labels.*data\.format=videos"),
        ("labels/op0.json", "", r"op0\.json may contain labels"),
        ("videos/op9.dav", "x" * 2**20, r"op9\.dav: may be a video"),
        ("videos/day2/op9.mp4", "", r"op9\.mp4: is in a subdirectory"),
        ("phase_annotations/op0-phase.ods", "", r"phase\.ods: unsupported label file type"),
    ],
    ids=lambda value: value[:20],
)
def test_reader_reports_skipped_files(recordings, name, text, message):
    write_text_file(recordings / name, text)
    with pytest.raises(UserError, match=message):
        read_phases(recordings, pictures=True)


def test_explicit_videos_format_ignores_label_candidates(recordings):
    write_text_file(recordings / "notes.xlsx", "")
    assert len(read_surgery_dataset(Request(recordings, True), "videos").surgeries) == 4


@pytest.mark.parametrize("extra_frame_count", [2, 3])
def test_cholec80_rejects_duplicated_first_frame(tmp_path, extra_frame_count):
    write_phase_file(tmp_path / "phase_annotations/a-phase.txt", np.take(PHASES, TIMELINE), 25)
    for number in range(len(TIMELINE) + extra_frame_count):
        image = np.full((8, 8, 3), 10 * max(0, number - 1), np.uint8)
        write_image(tmp_path / f"frames/a/{number + 1:06}.png", image)
    with pytest.raises(UserError, match="`ffmpeg -r 1` writes second 0 twice"):
        read_phases(tmp_path, pictures=True)
