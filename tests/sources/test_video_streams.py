"""Cover images, DICOM files and live streams that start late or lose packets."""

import os
import threading

import av
import numpy as np
import pytest
from av.stream import Disposition

from helpers import inspect_dataset, write_video
from lapsight.core.errors import UserError
from lapsight.inference.inputs import find_input_files
from lapsight.sources.io.images import encode_jpeg
from lapsight.sources.video.containers import build_packet_index
from lapsight.sources.video.frame_sources import LiveFrameSource

TS_PACKET_BYTES = 188


def split_boxes(data):
    while data:
        size = int.from_bytes(data[:4])
        yield data[:size]
        data = data[size:]


def test_packet_index_skips_cover_image(tmp_path):
    source_path = write_video(tmp_path / "plain.mp4", np.arange(75) / 25)
    with av.open(source_path) as source, av.open(tmp_path / "both.mp4", "w") as target:
        track = target.add_stream_from_template(source.streams.video[0])
        cover = target.add_stream("mjpeg", width=16, height=16, pix_fmt="yuvj444p")
        cover.disposition = Disposition.attached_pic
        image = av.Packet(encode_jpeg(np.zeros((16, 16, 3), np.uint8)))
        for packet in (image, *(packet for packet in source.demux() if packet.size)):
            packet.stream = cover if packet is image else track
            target.mux(packet)
    *boxes, moov = split_boxes((tmp_path / "both.mp4").read_bytes())
    children = sorted(split_boxes(moov[8:]), key=lambda box: box[4:8] == b"trak")
    (tmp_path / "op.mp4").write_bytes(b"".join([*boxes, moov[:8], *children]))
    with av.open(tmp_path / "op.mp4") as container:
        assert container.streams.video[0].disposition & Disposition.attached_pic
    assert build_packet_index(tmp_path / "op.mp4").duration_s == 3


@pytest.mark.parametrize("name", ["op.dcm", "IM0001", "videos/op.dcm", "op.mp4"])
def test_dicom_error_includes_conversion_command(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(bytes(128) + b"DICM" + bytes(1000))
    with pytest.raises(UserError, match=r"DICOM.*gdcmraw"):
        inspect_dataset(tmp_path)
    with pytest.raises(UserError, match=r"DICOM.*gdcmraw"):
        build_packet_index(tmp_path / name)


def test_find_input_files_rejects_dicom(tmp_path):
    (tmp_path / "op.dcm").write_bytes(bytes(128) + b"DICM")
    with pytest.raises(UserError, match="DICOM"):
        find_input_files(tmp_path, {".mp4"}, "videos")


def read_live_times_s(data, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[data], daemon=True).start()
    return [item.time_s for item in LiveFrameSource(str(tmp_path / "pipe"), every_frame=True)]


@pytest.fixture
def transport_stream(tmp_path):
    """20 s of H.264 with a keyframe every 10 s."""
    options = {"tune": "zerolatency", "sc_threshold": "0", "g": "250"}
    return write_video(
        tmp_path / "live.ts", np.arange(500) / 25, encoder_options=options
    ).read_bytes()


def test_live_source_starts_at_next_keyframe(transport_stream, tmp_path):
    offset = len(transport_stream) // 20 // TS_PACKET_BYTES * TS_PACKET_BYTES
    assert read_live_times_s(transport_stream[offset:], tmp_path)[-1] == pytest.approx(9.96)


def test_live_source_continues_after_corrupt_packet(transport_stream, tmp_path):
    position = transport_stream.index(b"\0\0\1\x41", len(transport_stream) // 4) + 4
    corrupt_stream = transport_stream[:position] + bytes([1] * 4) + transport_stream[position + 4 :]
    assert read_live_times_s(corrupt_stream, tmp_path)[-1] == pytest.approx(19.96)
