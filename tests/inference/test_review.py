"""`lapsight review` and the live overlay, in a real browser where one is installed."""

import json
import os
import re
import shutil
import threading
import urllib.error
import urllib.request

import av
import numpy as np
import pytest

from browser import has_horizontal_overflow, open_page
from helpers import (
    decode_reference_frames,
    find_free_port,
    read_csv_rows,
    run_cli,
    start_cli_process,
    wait_for_exit,
    wait_until,
    write_text_file,
    write_video,
)
from lapsight.core.errors import UserError
from lapsight.inference.live_view import serve_live_view
from lapsight.reports.review import (
    BandTrack,
    ReviewMasks,
    trace_mask_frame,
    write_review_page,
)
from lapsight.sources.base import Request
from lapsight.sources.predictions import read_ground_truth
from lapsight.sources.splits.files import read_split

pytestmark = pytest.mark.slow


def read_page_data(path):
    return json.loads(re.search(r'application/json">(.*?)</script>', path.read_text())[1])


def get_current_time_s(page):
    return page.evaluate("document.querySelector('video').currentTime")


@pytest.fixture(scope="module")
def review(trained, videos, tmp_path_factory):
    """Return the page of a test video, with a model of each task."""
    output_directory = tmp_path_factory.mktemp("review")
    others = [f"--also={trained(recipe)}" for recipe in ("tools", "anticipation", "anatomy")]
    video = videos / "videos/video01.mp4"
    run_cli("review", trained("rsd"), video, *others, "--out", output_directory)
    return output_directory / "video01.html"


def test_review_shows_predictions_of_predict_and_labels(review, trained, videos, tmp_path):
    video = videos / "videos/video01.mp4"
    run_cli("predict", trained("rsd"), video, "--also", trained("tools"), "--out", tmp_path)
    rows = read_csv_rows(tmp_path / "video01.csv")
    dataset = read_ground_truth(Request(videos))
    surgery, data = dataset.surgeries["video01"], read_page_data(review)
    tracks = {(track["group"], track["name"]): track for track in data["tracks"]}
    predicted, target = (
        [track["classes"][index] for index in track["values"]]
        for track in (tracks["Phase", "Prediction"], tracks["Phase", "Ground truth"])
    )
    assert predicted == [row["phase"] for row in rows]
    assert target == [dataset.phases[index] for index in surgery.phases]
    is_error = [False, *(a != b for a, b in zip(predicted, target, strict=True))]
    expected_starts_s = [s for s in range(len(rows)) if is_error[s + 1] and not is_error[s]]
    assert tracks["Phase", "Prediction"]["error_starts_s"] == expected_starts_s
    remaining = tracks["Remaining time", "Remaining time"]
    for curve, column in ((remaining["values"], "rsd_s"), (remaining["bounds"][1], "rsd_high_s")):
        assert curve == pytest.approx([float(row[column]) / 60 for row in rows], abs=0.003)
    assert remaining["target"][0] == pytest.approx(surgery.duration_s / 60, abs=0.001)
    tool = tracks["Tools and labels", dataset.tools[0]]
    assert tool["values"] == pytest.approx([float(r[tool["name"]]) for r in rows], abs=0.002)
    assert tool["target"] == surgery.tools[:, 0].tolist()
    last_phase_start_s = target.index(target[-1])
    expected_min = tracks["Time until", target[-1]]["target"]
    assert expected_min[last_phase_start_s - 3 : last_phase_start_s + 1] == pytest.approx(
        [3 / 60, 2 / 60, 1 / 60, 0], abs=0.001
    )
    assert [time_s for time_s, _ in data["mask_frames"][:3]] == [0, 0.2, 0.4]
    assert {path.stat().st_mode & 0o077 for path in review.parent.iterdir()} == {0}


@pytest.mark.parametrize("width_px", [1400, 390])
def test_review_page_seeks_by_click_and_plays(review, width_px):
    data = read_page_data(review)
    with open_page(review.as_uri(), width_px) as page:
        wait_until(lambda: page.evaluate("document.querySelector('video').readyState") >= 2)
        assert not has_horizontal_overflow(page)
        plot = page.locator(".plot").nth(1)
        plot.click(position={"x": 0.75 * plot.bounding_box()["width"], "y": 5})
        time_s = get_current_time_s(page)
        assert time_s == pytest.approx(0.75 * data["duration_s"], abs=0.2)
        target = data["tracks"][1]
        expected = target["classes"][target["values"][int(time_s)]]
        wait_until(lambda: page.locator("output").nth(1).inner_text() == expected)
        page.keyboard.press("Space")
        wait_until(lambda: get_current_time_s(page) > time_s + 0.3)


def test_review_page_jumps_to_errors_and_hides_structures(tmp_path):
    write_video(tmp_path / "a #1.mp4", np.arange(50) / 5, fps=5)
    left, right = np.zeros((2, 40, 80), bool)
    left[10:30, :20], right[10:30, 60:] = True, True
    frames = [trace_mask_frame(0, [left, right]), trace_mask_frame(7, [right, left])]
    name = "</script><img src=x>"
    tracks = [BandTrack("Phase", "Prediction", [name], np.zeros(10, int), [3, 7])]
    masks = ReviewMasks([name, "tool"], frames)
    write_review_page(tmp_path / "a.html", name, "a #1.mp4", 10, tracks, masks)
    with open_page((tmp_path / "a.html").as_uri()) as page:
        wait_until(lambda: page.evaluate("document.querySelector('video').readyState") >= 2)
        assert page.locator("#structures label").first.inner_text() == name
        first, second = page.locator("#overlay path").all()
        assert first.evaluate("path => path.getBBox().width") == pytest.approx(250, abs=15)
        assert first.evaluate("path => path.getBBox().x") < 15
        seconds = []
        for key in "nnnp":
            page.keyboard.press(key)
            seconds.append(int(get_current_time_s(page)))
        assert seconds == [3, 7, 3, 7]
        wait_until(lambda: first.evaluate("path => path.getBBox().x") > 700)
        page.get_by_label("tool").uncheck()
        assert (first.is_visible(), second.is_visible()) == (True, False)


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.avi", "mpeg4")])
def test_review_video_keeps_times_and_drops_metadata(trained, tmp_path, name, codec):
    start_s = 2 if codec == "libx264" else 0
    video = write_video(tmp_path / name, start_s + np.arange(125) / 25, codec=codec)
    run_cli("review", trained("anatomy"), video, "--out", tmp_path / "out")
    copy = tmp_path / "out/a.review.mp4"
    with av.open(copy) as container:
        assert container.streams.video[0].codec_context.name == "h264"
        assert next(container.decode(video=0)).time == 0
    expected = decode_reference_frames(video, np.arange(125) / 25)
    assert np.abs(np.int16(decode_reference_frames(copy)) - expected).mean() < 8
    with pytest.raises(UserError, match="exists already"):
        run_cli("review", trained("anatomy"), video, "--out", tmp_path / "out")


def test_review_warns_of_training_surgery(trained, videos, tmp_path):
    fold = read_split(trained("rsd") / "splits.csv")[0]
    for name, is_seen in ((fold.train[0], True), (fold.test[0], False)):
        run_cli("review", trained("rsd"), videos / f"videos/{name}.mp4", "--out", tmp_path)
        page = (tmp_path / f"{name}.html").read_text()
        assert "Models: forecast (online)." in page
        assert ("so it is not held out" in page) == is_seen


def test_review_rejects_labels_of_another_length(trained, videos, tmp_path, caplog):
    video = tmp_path / "data/videos/op.mp4"
    video.parent.mkdir(parents=True)
    shutil.copy(videos / "videos/video01.mp4", video)
    labels = write_text_file(
        tmp_path / "data/phases.csv", "video,start_s,end_s,phase\nop,0,999,a\n"
    )
    command = ["review", trained("rsd"), video, "--out", tmp_path / "out"]
    with pytest.raises(UserError, match="labels cover 999 s"):
        run_cli(*command, "--truth", labels.parent)
    run_cli(*command)
    assert "The page shows no labels" in caplog.text
    assert len(read_page_data(tmp_path / "out/op.html")["tracks"]) == 2


def test_live_overlay_shows_in_browser(trained, tmp_path):
    content = write_video(tmp_path / "a.ts", np.arange(500) / 25, size=(96, 64)).read_bytes()
    pipe, is_seen = tmp_path / "pipe", threading.Event()
    os.mkfifo(pipe)

    def write_stream():
        with pipe.open("wb") as file:
            file.write(content)
            file.flush()
            is_seen.wait(120)

    threading.Thread(target=write_stream, daemon=True).start()
    options = ["--overlay", "--serve", find_free_port(), "--timeout", 120, "--out", tmp_path]
    process = start_cli_process("predict", trained("anatomy"), pipe, *options)
    try:
        url = next(line for line in process.stdout if "live overlay" in line).split()[-1]
        assert url.startswith("http://127.0.0.1:")
        with open_page(url) as page:
            wait_until(lambda: page.evaluate("document.images[0].naturalWidth") == 96)
    finally:
        is_seen.set()
        status, output = wait_for_exit(process)
    assert status == 0, output


def test_live_view_needs_its_random_path():
    with serve_live_view("0") as view:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert b"<img" in opener.open(view.url).read()
        with pytest.raises(urllib.error.HTTPError, match="404"):
            opener.open(f"http://127.0.0.1:{view.server_port}/stream")
        with (
            pytest.raises(UserError, match="cannot listen"),
            serve_live_view(str(view.server_port)),
        ):
            pass


def test_serve_rejects_file(trained, videos, tmp_path):
    with pytest.raises(UserError, match="lapsight review"):
        run_cli("predict", trained("anatomy"), videos, "--overlay", "--serve=0", "--out", tmp_path)
