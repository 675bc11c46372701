import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import read_csv_rows, write_text_file
from lapsight.core.errors import UserError
from lapsight.core.files import write_csv
from lapsight.sources.io.excel import _find_merged_ranges, _read_sheet_xml
from lapsight.sources.io.tables import read_table

COLUMNS = ["video", "start_s", "end_s"]


def read_columns(path):
    table = read_table(path, COLUMNS)
    return table.text("video"), table.seconds("start_s").tolist(), table.seconds("end_s").tolist()


@pytest.mark.parametrize(
    "text",
    [
        "video,start_s,end_s\n010,0,12.5\nb c,12.5,1750\n",
        "\ufeffvideo,start_s,end_s\r\n010,0,12.5\r\nb c,12.5,1750",
        "video,start_s,end_s\r010,0,12.5\rb c,12.5,1750\r",
        "sep=;\nVIDEO;Start (s);End S;;\n010;0;12,5;;\n;;;;\nb c;12,5;1.750;;\n",
        "Phases, as of May\n\nend_s\tnote\tvideo\tstart_s\n12.5\t\t 010 \t0\n\n1750\tx\tb "
        "c\t12.5\n",
        '"video", "start_s", "end_s"\n"010", "00:00:00", "0:00:12.5"\n"b c", 12.5, 00:29:10\n',
        'video,start_s,end_s\n010,0,12.5\nb c,12.5,"1,750"\n',
        'video  start_s  end_s\n 010  0  12.5 \n"b c"  12.5  1.75e3\n',
    ],
)
def test_read_table_accepts_dialects(tmp_path, text):
    assert read_columns(write_text_file(tmp_path / "t.csv", text)) == (
        ["010", "b c"],
        [0, 12.5],
        [12.5, 1750],
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the file is empty"),
        ("video,start_s\na,1", "no header with the columns"),
        ("video,start_s,end_s\n", "no rows"),
        ("video,start_s,end_s\na,0,12:30", "line 2.*hours or minutes"),
        ("video;start_s;end_s\na;0;1.234", "line 2.*ambiguous"),
        ("video,start_s,end_s\n\na,0,soon", "line 3.*not a number"),
        ("video,start_s,end_s\na,0,nan", "not a number"),
        ("video,start_s,end_s\na,0,", "'end_s' is empty"),
        ("video,start_s,end_s\na,0,12,5", "more cells"),
        ("video,start_s,end_s,End S\na,0,1,2", "two columns"),
        ("video,start_s,end_s\na,0,2400000", "not milliseconds"),
    ],
)
def test_read_table_reports_file_and_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=f"t.csv.*{message}"):
        read_columns(write_text_file(tmp_path / "t.csv", text))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_read_table_detects_encoding(tmp_path, encoding):
    (tmp_path / "t.csv").write_text("video,start_s,end_s\né€,0,75:10", encoding=encoding)
    assert read_columns(tmp_path / "t.csv") == (["é€"], [0], [4510])


def test_read_table_rejects_nul_characters(tmp_path):
    (tmp_path / "t.csv").write_text("video,start_s,end_s\na,0,1", encoding="utf-16-le")
    with pytest.raises(UserError, match="Save it as UTF-8"):
        read_columns(tmp_path / "t.csv")


NAMES = st.text('ab =+-@,;"é<', min_size=1).filter(lambda name: name == name.strip())


@given(st.lists(st.tuples(NAMES, st.floats(0, 80_000)), min_size=1))
def test_write_csv_round_trips_with_escaped_formulas(tmp_path_factory, cells):
    path = tmp_path_factory.mktemp("table") / "t.csv"
    names, times = map(list, zip(*cells, strict=True))
    write_csv(path, {"video": names, "start_s": np.array(times), "end_s": times})
    assert read_columns(path) == (names, times, times)
    assert not any(row["video"].startswith(tuple("=+-@")) for row in read_csv_rows(path))


@given(st.text('video,start_s;end\t\n"01.:- ', max_size=60))
def test_read_table_parses_or_rejects_arbitrary_text(tmp_path_factory, text):
    path = write_text_file(
        tmp_path_factory.mktemp("table") / "t.csv", "video,start_s,end_s\n" + text
    )
    try:
        names, starts, ends = read_columns(path)
    except UserError as error:
        assert str(path) in str(error)
    else:
        assert len(names) == len(starts) == len(ends) > 0


def test_read_sheet_xml_matches_openpyxl_private_api(tmp_path):
    """Fails if openpyxl removes or changes `ReadOnlyWorksheet._get_source`."""
    workbook = openpyxl.Workbook()
    workbook.create_sheet("merged").merge_cells("B2:B4")
    workbook.save(tmp_path / "t.xlsx")
    with (tmp_path / "t.xlsx").open("rb") as file:
        sheet = openpyxl.load_workbook(file, read_only=True)["merged"]
        assert b'<mergeCell ref="B2:B4"' in _read_sheet_xml(sheet)
        assert _find_merged_ranges(sheet) == {2: [(1, 4)]}
