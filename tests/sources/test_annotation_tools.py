"""Tests of ELAN, BORIS, Anvil and Label Studio exports, in various file types and encodings."""

import csv
import datetime
import io
import json
import zipfile

import pytest
from openpyxl import Workbook

from helpers import inspect_dataset, score_predictions, write_text_file, write_video
from lapsight.core.errors import UserError
from lapsight.sources.io import text

ACCESS = "accès, côté"
EXPECTED_CASES = {"op1": {"seconds": 20, "phases": {ACCESS: 9, "closure": 11}}}
SPANS = [(0, 8.5, ACCESS), (8.5, 20, "closure")]

BORIS_HEADER = ["Observation id", "Subject", "Behavior", "Behavior type"]
TABLES = {
    "timelines": (
        "phases",
        [["video", "start_s", "end_s", "phase"], *(["op1", *span] for span in SPANS)],
    ),
    "elan-text": (
        "op1",
        [["phase", "", start_s, end_s, end_s - start_s, name] for start_s, end_s, name in SPANS],
    ),
    "boris": (
        "events",
        [
            [*BORIS_HEADER, "Start (s)", "Stop (s)"],
            ["op1", "", "bleeding", "POINT", 4, 4],
            *(["op1", "", name, "STATE", start_s, end_s] for start_s, end_s, name in SPANS),
        ],
    ),
    "boris, tabular": (
        "events",
        [
            ["Observation id", "op1"],
            [],
            ["Time offset (s)", 0.0],
            ["Time", "Subject", "Behavior", "Status"],
            *(
                [time_s, "", name, status]
                for start_s, end_s, name in SPANS
                for time_s, status in ((start_s, "START"), (end_s, "STOP"))
            ),
        ],
    ),
    "boris, tabular since version 8": (
        "events",
        [
            [*BORIS_HEADER, "Time"],
            *(
                ["op1", "", name, status, time_s]
                for start_s, end_s, name in SPANS
                for time_s, status in ((start_s, "START"), (end_s, "STOP"))
            ),
        ],
    ),
}


def format_delimited_text(rows, delimiter, decimal=".", **options):
    buffer = io.StringIO()
    width = max(map(len, rows))
    cells = (
        [str(cell).replace(".", decimal) if type(cell) is float else cell for cell in row]
        for row in rows
    )
    padded = ([*row, *[""] * (width - len(row))] for row in cells)
    csv.writer(buffer, delimiter=delimiter, **options).writerows(padded)
    return buffer.getvalue()


def write_workbook(path, *sheets):
    workbook = Workbook()
    workbook.active.append(["Notes, and no table"])
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    path.parent.mkdir(exist_ok=True)
    workbook.save(path)
    return path


SAVE_FORMATS = {
    "CSV UTF-8": (".csv", "utf-8-sig", {"delimiter": ","}),
    "CSV": (".csv", "cp1252", {"delimiter": ","}),
    "CSV, in a German Excel": (".CSV", "cp1252", {"delimiter": ";", "decimal": ","}),
    "Unicode text": (".txt", "utf-16", {"delimiter": "\t"}),
    "tab text, in a German Excel": (".txt", "cp1252", {"delimiter": "\t", "decimal": ","}),
    "all cells quoted": (".tsv", "utf-8", {"delimiter": "\t", "quoting": csv.QUOTE_ALL}),
    "CR line endings": (".csv", "utf-8", {"delimiter": ",", "lineterminator": "\r"}),
}


@pytest.mark.parametrize("save_format", [*SAVE_FORMATS, "workbook"])
@pytest.mark.parametrize("table_name", TABLES)
def test_table_formats_read_every_save_format(tmp_path, table_name, save_format):
    stem, rows = TABLES[table_name]
    if save_format == "workbook":
        write_workbook(tmp_path / f"{stem}.xlsx", rows)
    else:
        suffix, encoding, options = SAVE_FORMATS[save_format]
        (tmp_path / (stem + suffix)).write_bytes(
            format_delimited_text(rows, **options).encode(encoding)
        )
    report = inspect_dataset(tmp_path)
    assert (report["format"], report["cases"]) == (table_name.partition(",")[0], EXPECTED_CASES)


def test_workbook_repeats_merged_cell_in_each_row(tmp_path):
    workbook = Workbook()
    rows = [["Our surgeries"], ["start_s", "end_s", "phase", "video"], []]
    rows += [[*span, name] for name in ("op1", "op2") for span in SPANS]
    for row in rows:
        workbook.active.append(row)
    for cells in ("A1:D1", "A2:A3", "B2:B3", "C2:C3", "D2:D3", "D4:D5", "D6:D7"):
        workbook.active.merge_cells(cells)
    workbook.save(tmp_path / "phases.xlsx")
    assert inspect_dataset(tmp_path)["cases"] == EXPECTED_CASES | {"op2": EXPECTED_CASES["op1"]}
    workbook.active.append([20, 30, "closure"])
    workbook.save(tmp_path / "phases.xlsx")
    with pytest.raises(UserError, match="line 8"):
        inspect_dataset(tmp_path)


def build_eaf(tiers, origin_ms=0):
    time_slots, body = [], []
    for tier, spans in tiers.items():
        body.append(f'<TIER TIER_ID="{tier}">')
        for start, end, name in spans:
            index = len(time_slots)
            time_slots += [
                f'<TIME_SLOT TIME_SLOT_ID="t{index + offset}" '
                f'TIME_VALUE="{1000 * time_s - origin_ms:.0f}"/>'
                for offset, time_s in enumerate((start, end))
            ]
            body.append(
                f'<ANNOTATION><ALIGNABLE_ANNOTATION ANNOTATION_ID="a{index}" '
                f'TIME_SLOT_REF1="t{index}" TIME_SLOT_REF2="t{index + 1}">'
                f"<ANNOTATION_VALUE>{name}</ANNOTATION_VALUE>"
                "</ALIGNABLE_ANNOTATION></ANNOTATION>"
            )
        body.append("</TIER>")
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\n<ANNOTATION_DOCUMENT><HEADER><MEDIA_DESCRIPTOR '
        f'MEDIA_URL="file:///C:/My%20films/take%201.mp4" TIME_ORIGIN="{origin_ms}"/></HEADER>'
        f"<TIME_ORDER>{''.join(time_slots)}</TIME_ORDER>{''.join(body)}</ANNOTATION_DOCUMENT>"
    )


ELEMENT = '<el start="{}" end="{}"><attribute name="step">{}</attribute></el>'
ANVIL = (
    '<annotation>\n<head><video src="op1.mp4"/></head><body><track name="steps">'
    f"{''.join(ELEMENT.format(*span) for span in SPANS)}</track></body></annotation>"
)
RESULTS = [
    {
        "value": {
            "ranges": [{"start": 10 * start_s + 1, "end": 10 * end_s}],
            "timelinelabels": [name],
        }
    }
    for start_s, end_s, name in SPANS
]
TASK = {"data": {"video": "/data/upload/1/0a1b2c3d-op1.mp4"}, "annotations": [{"result": RESULTS}]}
DOCUMENTS = {
    "op1.eaf": build_eaf({"default": [], "phase": SPANS}),
    "op1.EAF": build_eaf({"phase": SPANS}, origin_ms=-500),
    "op1.anvil": ANVIL,
    "op1.xml": ANVIL,
    "project-1.json": json.dumps([TASK], ensure_ascii=False),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", DOCUMENTS)
def test_document_formats_read_every_encoding(tmp_path, name, encoding):
    (tmp_path / name).write_text("\n" + DOCUMENTS[name], encoding, newline="\r\n")
    assert inspect_dataset(tmp_path, "--fps=10")["cases"] == EXPECTED_CASES


@pytest.mark.parametrize(
    "row",
    [
        "phase\t00:00:{0:06.3f}\t00:00:{1:06.3f}\t00:00:{2:06.3f}\t{3}",
        "phase\t7\t00:00:{0:06.3f}\t{0}\t00:00:{1:06.3f}\t{1}\t00:00:{2:06.3f}\t{2}\t{3}\top1.eaf",
    ],
)
def test_elan_text_infers_column_layout(tmp_path, row):
    lines = [
        "Exported in May" + "\t" * 9,
        *(row.format(start_s, end_s, end_s - start_s, name) for start_s, end_s, name in SPANS),
    ]
    write_text_file(tmp_path / "op1.txt", "\n".join(lines))
    assert inspect_dataset(tmp_path)["cases"] == EXPECTED_CASES


def test_tier_is_required_if_several_exist(tmp_path):
    write_text_file(tmp_path / "op1.eaf", build_eaf({"Phase": SPANS, "tools": [(1, 2, "hook")]}))
    with pytest.raises(UserError, match=r"several tiers: Phase, tools.*--tier 'Phase'"):
        inspect_dataset(tmp_path)
    with pytest.raises(UserError, match="Did you mean tools"):
        inspect_dataset(tmp_path, "--tier=tool")
    assert inspect_dataset(tmp_path, "--tier=phase")["cases"] == EXPECTED_CASES


def test_elan_matches_referenced_video_and_checks_duration(tmp_path):
    write_text_file(tmp_path / "op1.eaf", build_eaf({"phase": SPANS}))
    write_video(tmp_path / "take 1.mp4", range(30), fps=1)
    report = inspect_dataset(tmp_path)
    assert (report["cases"], report["unused"], report["problems"]) == (EXPECTED_CASES, [], [])
    for seconds in (10, 60):
        write_video(tmp_path / "take 1.mp4", range(seconds), fps=1)
        assert f"lasts {seconds} s, but its labels" in inspect_dataset(tmp_path)["problems"][0]


def test_score_phases_counts_gap_as_misprediction(tmp_path):
    label_file = write_text_file(tmp_path / "truth/op1.anvil", ANVIL)
    prediction_file = write_text_file(
        tmp_path / "pred/op1.eaf", build_eaf({"phase": [(0, 6, ACCESS), (8, 20, "Closure")]})
    )
    assert score_predictions("phases", label_file, prediction_file)["accuracy"] == 17 / 20


XML_WITH_ENTITIES = '<!DOCTYPE a [<!ENTITY a "aa"><!ENTITY b "&a;&a;">]><a>&b;</a>'
TABULAR = "Time,Subject,Behavior,Status\n0,,a,START\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.eaf", XML_WITH_ENTITIES, "EntitiesForbidden"),
        ("a.eaf", DOCUMENTS["op1.eaf"][:300], "cannot be read"),
        ("a.eaf", build_eaf({"phase": []}), "contains no phase"),
        ("a.eaf", build_eaf({"phase": [(0, 9, "a"), (5, 20, "b")]}), "overlaps"),
        ("a.eaf", build_eaf({"phase": [(0, 1e9, "a")]}), "within 0 to 86400 s"),
        (
            "a.eaf",
            build_eaf({"phase": [(index, index + 1, f"p{index}") for index in range(251)]}),
            "over 250",
        ),
        ("a.csv", TABULAR, "line 2: this START has no STOP"),
        ("a.csv", f"Time offset (s),2.5\n{TABULAR}9,,a,STOP\n", "time offset"),
        ("a.txt", "phase\t\t0\t20000\t20000\ta\n", "seconds or milliseconds"),
        ("a.json", DOCUMENTS["project-1.json"], "frameRate"),
        ("phases.xlsx", "not a workbook", "Save it again"),
    ],
)
def test_reader_rejects_invalid_export(tmp_path, name, content, message):
    write_text_file(tmp_path / name, content)
    with pytest.raises(UserError, match=message):
        inspect_dataset(tmp_path)


def test_size_limit_applies_to_documents_and_workbooks(tmp_path, monkeypatch):
    write_text_file(tmp_path / "elan/op1.eaf", DOCUMENTS["op1.eaf"] + " " * 100_000)
    with zipfile.ZipFile(write_workbook(tmp_path / "excel/phases.xlsx"), "a", 8) as archive:
        archive.writestr("padding", " " * 100_000)
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 90_000)
    for directory in tmp_path.iterdir():
        with pytest.raises(UserError, match="over the limit"):
            inspect_dataset(directory)


def to_excel_time(time_text):
    hours, minutes, seconds = [*map(int, time_text.split(":")), 0][:3]
    duration = datetime.timedelta(hours=hours, minutes=minutes, seconds=seconds)
    return duration if hours >= 24 else datetime.time(hours, minutes, seconds)


@pytest.mark.parametrize("in_excel", [False, True])
@pytest.mark.parametrize(
    ("middle", "end", "video_s", "options", "expected_duration_s"),
    [
        ("12:30", "75:10", None, [], 4510),
        ("0:12:30", "1:15:10", None, [], 4510),
        ("0:40", "1:30", 90, [], 90),
        ("0:01", "0:02", 120, [], 120),
        ("2:00", "12:30", None, ["--times=minutes"], 750),
        ("1:00", "2:30", None, ["--times=elapsed"], 9000),
        ("2:00", "12:30", None, [], None),
    ],
)
def test_timelines_infers_time_unit(
    tmp_path, in_excel, middle, end, video_s, options, expected_duration_s
):
    rows = [["op1", "0:00", middle, "a"], ["op1", middle, end, "b"]]
    header = ["Video", "Start", "End", "Phase"]
    if in_excel:
        excel_rows = ([name, *map(to_excel_time, times), phase] for name, *times, phase in rows)
        write_workbook(tmp_path / "phases.xlsx", [header, *excel_rows])
    else:
        write_text_file(tmp_path / "phases.csv", format_delimited_text([header, *rows], ","))
    if video_s:
        write_video(tmp_path / "op1.mp4", range(video_s), fps=1)
    if expected_duration_s is None:
        with pytest.raises(UserError, match=r"12:30(:00)? may be hours or minutes"):
            inspect_dataset(tmp_path)
    else:
        report = inspect_dataset(tmp_path, *options)
        assert (report["cases"]["op1"]["seconds"], report["problems"]) == (expected_duration_s, [])


def test_timelines_infers_minutes_from_hms_times(tmp_path):
    table = "video,start,end,phase\nop1,0:00,{0},a\nop1,{0},2:05:30,b\n"
    write_text_file(tmp_path / "phases.csv", table.format("12:30"))
    assert inspect_dataset(tmp_path)["cases"]["op1"]["phases"]["a"] == 750
    write_text_file(tmp_path / "phases.csv", table.format("1:30"))
    with pytest.raises(UserError, match="1:30 may be hours or minutes"):
        inspect_dataset(tmp_path)


def test_timelines_rejects_ambiguous_workbook_and_prefers_csv(tmp_path):
    _, rows = TABLES["timelines"]
    write_workbook(tmp_path / "phases.xlsx", rows, rows)
    with pytest.raises(UserError, match="Sheet1, Sheet2 all match"):
        inspect_dataset(tmp_path)
    write_text_file(tmp_path / "phases.csv", format_delimited_text(rows, ","))
    assert inspect_dataset(tmp_path)["unused"][0]["why"] == "phases.csv is read instead"


@pytest.mark.parametrize("tool", ["elan", "boris", "anvil"])
def test_real_exports_match_expected_durations(real, tmp_path, tool):
    directory = real / "formats" / tool
    for name, tiers in json.loads((directory / "expected.json").read_text()).items():
        write_text_file(tmp_path / name / name, (directory / name).read_text())
        tiers.pop("media_length_s", None)
        for tier, expected in tiers.items():
            phases = {
                phase.strip(): duration_s
                for phase, duration_s in expected["seconds_per_phase"].items()
            }
            phases.pop("(unlabelled)")
            (surgery,) = inspect_dataset(tmp_path / name, "--tier", tier)["cases"].values()
            assert surgery == {"seconds": expected["seconds"], "phases": phases}
