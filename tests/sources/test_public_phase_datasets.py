"""Tests of public phase data set readers, on synthetic and real files."""

import gzip
import json
import shutil

import numpy as np
import pytest

from helpers import (
    inspect_dataset,
    read_csv_rows,
    read_expected_values,
    score_predictions,
    train_recipe,
    write_image,
    write_text_file,
    write_video,
)
from lapsight.core.errors import UserError
from lapsight.evaluation.phases import compute_relaxed_summary
from lapsight.sources.deduplication.fingerprint import SurgeryFingerprint
from lapsight.sources.prepared.base import ReaderOptions, SplitOptions
from lapsight.sources.prepared.surgeries import PreparedSurgeries
from lapsight.sources.surgeries.cholec80 import M2CAI16_PHASES, PHASES
from lapsight.sources.surgeries.public_datasets import AutoLaparo

IMAGE = np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype=np.uint8)


def join_lines(rows, header=""):
    return header + "".join(f"{row}\n" for row in rows)


def write_m2cai16(root):
    frames = enumerate(np.repeat(M2CAI16_PHASES, 50))
    write_text_file(
        root / "train_dataset/workflow_video_01.txt",
        join_lines((f"{index}\t{phase}" for index, phase in frames), "Frame\tPhase\n"),
    )
    write_video(root / "train_dataset/workflow_video_01.mp4", range(16), fps=1)
    return {"workflow_video_01": (16, dict.fromkeys(M2CAI16_PHASES, 2))}


def write_autolaparo(root, first_id=1):
    rows = (f"{index + 1:04}\t{index // 3 + first_id}" for index in range(21))
    write_text_file(root / "labels/label_01.txt", join_lines(rows, "Frame\tPhase\n"))
    write_video(root / "videos/01.mp4", range(21), fps=1)
    return {"01": (21, dict.fromkeys(AutoLaparo.phases, 3))}


def write_autolaparo_from_0(root):
    return write_autolaparo(root, 0)


def write_heichole(root):
    for number, fps in ((1, 25), (2, 50)):
        rows = (f"{index},{index // (2 * fps)}" for index in range(14 * fps))
        write_text_file(root / f"Phase/Hei-Chole{number}_Annotation_Phase.csv", join_lines(rows))
        write_video(root / f"Videos/Hei-Chole{number}.mp4", np.arange(14 * fps) / fps, fps=fps)
    return dict.fromkeys(["Hei-Chole1", "Hei-Chole2"], (14, dict.fromkeys(PHASES, 2)))


def write_multibypass140(root):
    spans = [
        (2500, 20000, "preparation", 0),
        (5000, 7000, "out_of_body", 12),
        (20000, 30400, "pouch", 1),
    ]
    phases = [
        dict(zip(("start", "end", "label_name", "label_id"), span, strict=True)) for span in spans
    ]
    document = {"phases": phases, "steps": phases[:1]}
    write_text_file(root / "labels/bern/labels_by70/BBP01.mp4.json", json.dumps(document))
    write_video(root / "BernBypass70/videos/BBP01.mp4", range(40), fps=1)
    return {"BBP01": (30, {"preparation": 17, "pouch": 10})}


def write_cholect50(root):
    frames = {index: [[-1] * 14 + [phase]] for index, phase in enumerate([0, 0, 1, -1, 1, 1])}
    document = {"num_frames": 99, "categories": {"phase": {0: "a", 1: "b"}}, "annotations": frames}
    write_text_file(root / "labels/VID01.json", json.dumps(document))
    for second in frames:
        write_image(root / f"videos/VID01/{second:06}.png", IMAGE)
    return {"VID01": (6, {"a": 2, "b": 3})}


def write_cataract1k(root):
    table = "caseId,comment,frame,endFrame,sec,endSec\n"
    table += "7,Incision,120,600,2.0,10.0\n7,Phaco,900,1800,15.0,30.0\n"
    write_text_file(root / "annotations/case_7/case_7_annotations_phases.csv", table)
    write_video(root / "videos/case_7.mp4", range(35), fps=1)
    return {"case_7": (30, {"Incision": 8, "Phaco": 15})}


def write_pitvis(root):
    rows = (f"1,{index},{step},0" for index, step in enumerate(np.repeat([-1, 1, 2, -1], 5)))
    write_text_file(
        root / "annotations_01.csv",
        join_lines(rows, "int_video,int_time,int_step,int_instrument1\n"),
    )
    write_text_file(
        root / "map_steps.csv", "int_step,str_step\n-1,out\n1,nasal corridor\n2,sellotomy\n"
    )
    write_video(root / "video_01.mp4", range(20), fps=1)
    return {"video_01": (15, {"nasal corridor": 5, "sellotomy": 5})}


def write_action_segmentation(root):
    write_text_file(root / "groundTruth/op1.txt", join_lines(["cut"] * 10 + ["sew"] * 20))
    write_text_file(root / "mapping.txt", "0 cut\n1 sew\n")
    return {"op1": (30, {"cut": 10, "sew": 20})}


def write_cholec80_flat(root):
    write_text_file(
        root / "video01-phase.txt",
        join_lines((f"{25 * index}\t{index // 4}" for index in range(8)), "Frame\tPhase\n"),
    )
    write_video(root / "video01.mp4", range(8), fps=1)
    return {"video01": (8, dict.fromkeys(PHASES[:2], 4))}


@pytest.mark.parametrize(
    "write_dataset",
    [
        write_m2cai16,
        write_autolaparo,
        write_autolaparo_from_0,
        write_heichole,
        write_multibypass140,
        write_cholect50,
        write_cataract1k,
        write_pitvis,
        write_action_segmentation,
        write_cholec80_flat,
    ],
)
def test_public_format_reads_labels_and_uses_every_file(tmp_path, write_dataset):
    expected = write_dataset(tmp_path / "data")
    report = inspect_dataset(tmp_path / "data")
    assert write_dataset.__name__.startswith("write_" + report["format"].replace("-", "_"))
    assert {
        name: (surgery["seconds"], surgery["phases"]) for name, surgery in report["cases"].items()
    } == expected
    assert (report["unused"], report["problems"]) == ([], [])
    if write_dataset is not write_action_segmentation:
        frames = PreparedSurgeries(tmp_path / "data", size=(16, 16)).frames
        assert {name: len(surgery_frames) for name, surgery_frames in frames.items()} == {
            name: duration_s for name, (duration_s, _) in expected.items()
        }


def test_example_layouts_match_expected_values(real):
    if not (layouts := real.parent / "layouts").is_dir():
        pytest.skip("there are no examples beside LAPSIGHT_DATA")
    for directory, options, seconds, phase_durations_s in [
        ("multibypass140", [], 30, [10, 17]),
        ("cholect50", [], 6, [2, 4]),
        ("m2cai16/truth", [], 16, [2] * 8),
        ("autolaparo/set", [], 21, [3] * 7),
        ("autolaparo/truth", [], 700, [100] * 7),
        ("heichole/set", [], 14, [2] * 7),
        ("cataract-1k", [], 30, [8, 15]),
        ("pitvis/truth", [], 15, [5, 5]),
        ("one-column-of-names", [], 30, [10, 20]),
        ("elan", [], 20, [9, 11]),
        ("elan/tab", [], 20, [9, 11]),
        ("boris", [], 20, [9, 11]),
        ("anvil", [], 20, [8, 8]),
        ("label-studio", ["--fps=25"], 10, [10]),
    ]:
        for surgery in inspect_dataset(layouts / directory, *options)["cases"].values():
            assert (surgery["seconds"], sorted(surgery["phases"].values())) == (
                seconds,
                phase_durations_s,
            )
    assert inspect_dataset(layouts / "endoscapes-official/set")["pixels"]["gallbladder"] == 6 * 640
    pixels = inspect_dataset(layouts / "cadis/set")["pixels"]
    assert (pixels["Pupil"], pixels["I/A Handpiece"]) == (576, 192)
    names = layouts / "one-column-of-names"
    assert score_predictions("phases", names / "truth80", names / "pred80")["seconds"] == 10
    external_outputs = layouts / "other-models-outputs"
    assert (
        score_predictions("masks", external_outputs / "set", external_outputs / "label-maps")["iou"]
        == 1
    )
    boxes = score_predictions(
        "boxes", external_outputs / "truth.json", external_outputs / "coco-results"
    )
    assert boxes["iou/model"] == pytest.approx(0.5)


def get_labeled_durations(expected):
    return {
        phase: duration_s
        for phase, duration_s in expected["seconds_per_phase"].items()
        if phase != "(unlabelled)"
    }


def test_multibypass140_reads_real_files(real):
    cases = inspect_dataset(real / "formats/multibypass140")["cases"]
    for name, expected in read_expected_values(real, "multibypass140").items():
        expected_phases = expected["phases_ids_0_to_11"]
        assert cases[name[:5]] == {
            "seconds": expected_phases["seconds"],
            "phases": get_labeled_durations(expected_phases),
        }
    steps = inspect_dataset(real / "formats/multibypass140", "--tier=steps")["cases"]["BBP01"][
        "phases"
    ]
    assert "s1_cavity_exploration" in steps


def test_cholect50_reads_real_files_with_cholec80_ids(real):
    expected = read_expected_values(real, "cholect50")["VID75.json"]
    surgery = inspect_dataset(real / "formats/cholect50")["cases"]["VID75"]
    assert surgery == {"seconds": expected["last"] + 1, "phases": get_labeled_durations(expected)}
    assert SurgeryFingerprint("VID75").id_key == SurgeryFingerprint("video75").id_key


def test_m2cai16_reads_real_predictions(real, tmp_path):
    expected = read_expected_values(real, "m2cai16-predictions")
    for name, stem in zip(expected, ("workflow_video_02_pred", "workflow_video_02"), strict=True):
        compressed = (real / "formats/m2cai16-predictions" / name).read_bytes()
        write_text_file(tmp_path / name[:3] / f"{stem}.txt", gzip.decompress(compressed).decode())
    cnn, hmm = expected.values()
    assert inspect_dataset(tmp_path / "hmm")["cases"]["workflow_video_02"][
        "phases"
    ] == get_labeled_durations(hmm)
    scores = score_predictions("phases", tmp_path / "hmm", tmp_path / "cnn")
    assert (scores["seconds"], scores["accuracy"]) == (
        873,
        pytest.approx(cnn["agreement_with_hmm"]),
    )


def test_m2cai16_relaxed_metrics_equal_shifted_cholec80():
    rng = np.random.default_rng(0)
    target = np.tile(np.repeat(np.arange(7), 30), 9)
    predicted = (target + rng.integers(-2, 3, len(target))).clip(0, 6)
    m2cai16_summary = compute_relaxed_summary({"v": (target + 1, predicted + 1)}, M2CAI16_PHASES)
    assert m2cai16_summary == pytest.approx(
        compute_relaxed_summary({"v": (target, predicted)}, PHASES), nan_ok=True
    )


def test_choose_folds_uses_official_split(tmp_path):
    for number in range(1, 22):
        table = join_lines(
            (f"{index + 1}\t{1 + (index > number)}" for index in range(30)), "Frame\tPhase\n"
        )
        write_text_file(tmp_path / f"labels/label_{number:02}.txt", table)
    data = PreparedSurgeries(tmp_path, "phases")
    (fold,) = data.choose_folds(SplitOptions())
    assert [(subset[0], subset[-1]) for subset in (fold.train, fold.val, fold.test)] == [
        ("01", "10"),
        ("11", "14"),
        ("15", "21"),
    ]


def test_action_segmentation_uses_features_fps_and_splits(tmp_path):
    root = tmp_path / "data"
    for number in range(8):
        names = ["cut"] * (30 + 6 * number) + ["sew"] * 45
        write_text_file(root / f"groundTruth/op{number}.txt", join_lines(names))
        (root / "features").mkdir(exist_ok=True)
        np.save(
            root / f"features/op{number}.npy",
            np.arange(len(names)) + np.arange(4)[:, None] * number,
        )
    for split in (1, 2):
        write_text_file(
            root / f"splits/test.split{split}.bundle",
            join_lines(f"op{index}.txt" for index in range(split - 1, 8, 2)),
        )
        write_text_file(
            root / f"splits/train.split{split}.bundle",
            join_lines(f"op{index}.txt" for index in range(2 - split, 8, 2)),
        )
    data = PreparedSurgeries(root, "features", options=ReaderOptions(fps=3))
    assert np.load(data.features["op1"].path)[:, 2].tolist() == list(range(2, 83, 3))
    settings = ["data.inputs=features", "data.fps=3", "split.folds=2", "trainer.max_epochs=1"]
    run = train_recipe("phase-tecno", root, tmp_path / "run", *settings)
    test_assignments = [
        (row["fold"], row["case"])
        for row in read_csv_rows(run / "splits.csv")
        if row["split"] == "test"
    ]
    assert test_assignments == [
        (str(index % 2), f"op{index}") for index in (0, 2, 4, 6, 1, 3, 5, 7)
    ]
    results = write_text_file(
        tmp_path / "results/op0", "### Frame level recognition: ###\n" + "cut " * 15 + "sew " * 60
    )
    assert score_predictions("phases", root, results.parent, "--fps=3")["accuracy"] == 0.8


def test_score_phases_accepts_dataset_frame_and_id_numbering(tmp_path):
    write_heichole(tmp_path / "heichole")
    assert (
        score_predictions("phases", tmp_path / "heichole", tmp_path / "heichole/Phase")["accuracy"]
        == 1
    )
    write_autolaparo(tmp_path / "truth")
    for first_id in (0, 1):
        write_autolaparo(tmp_path / "pred", first_id)
        assert (
            score_predictions("phases", tmp_path / "truth", tmp_path / "pred/labels")["accuracy"]
            == 1
        )
    write_text_file(tmp_path / "pred/labels/label_01.txt", join_lines(["3"] * 21))
    with pytest.raises(UserError, match="--phase-ids"):
        score_predictions("phases", tmp_path / "truth", tmp_path / "pred/labels")


def test_heichole_requires_video_or_fps(tmp_path):
    write_heichole(tmp_path / "heichole")
    shutil.rmtree(tmp_path / "heichole/Videos")
    with pytest.raises(UserError, match="its video's rate") as raised:
        inspect_dataset(tmp_path / "heichole")
    assert raised.value.key == "data.fps"


def test_pitvis_predictions_may_cover_trailing_rows(tmp_path):
    write_pitvis(tmp_path / "data")
    steps = np.repeat(["nasal corridor", "sellotomy"], 10)
    write_text_file(
        tmp_path / "pred/video_01.csv",
        join_lines(map("{0[0]},{0[1]}".format, enumerate(steps)), "second,phase\n"),
    )
    scores = score_predictions("phases", tmp_path / "data", tmp_path / "pred")
    assert (scores["accuracy"], scores["seconds"], scores["dropped_s"]) == (1, 15, 5)
