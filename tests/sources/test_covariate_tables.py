"""Tests of covariate table parsing and type inference."""

import numpy as np
import pandas as pd
import pytest

from helpers import write_text_file
from lapsight.core.errors import UserError
from lapsight.core.records import Surgery, SurgeryDataset
from lapsight.processing.covariates import Covariate
from lapsight.sources.prepared.surgeries import PreparedSurgeries
from lapsight.sources.surgeries.covariates import CovariateTable, validate_covariate_values

VALID_TABLE = "video,surgeon,bmi\n01,4,27.5\n02,12,\n03,4,31\n"


def read_covariate_table(directory, text, specs, names=("01", "02", "03")):
    write_text_file(directory / "facts.csv", text)
    surgeries = {name: Surgery(name, np.zeros(9, int)) for name in names}
    return CovariateTable.from_dataset(directory, SurgeryDataset(surgeries, ("a",), True), specs)


def fit_single_covariate(directory, spec, cells):
    names = [f"op{number}" for number in range(len(cells))]
    rows = "".join(f"{name};{cell}\n" for name, cell in zip(names, cells, strict=True))
    table = read_covariate_table(
        directory, f"video;{spec.partition(':')[0]}\n{rows}", [spec], names
    )
    return table.fit_covariates(names)[0]


@pytest.mark.parametrize(
    "text",
    [
        VALID_TABLE,
        "\ufeffVideo;Surgeon;BMI\r\n1;4;27,5\r\n2;12;n/a\r\n3;4;31\r\n;;\r\n",
        "Theatre list\n\ncase\tBMI\toutcome\tsurgeon\n03.mp4\t31.0\t1:30\t04\n01.mp4\t "
        "27.5\tok\t4.0\n02.mp4\tNA\t\t12\n99.mp4\t1:30\t\t7\n01.mp4\t27.5\t\t4\n",
    ],
)
def test_covariate_table_reads_every_save_format(tmp_path, text):
    table = read_covariate_table(tmp_path, text, ["surgeon", "bmi"])
    assert table.values == {
        "01": {"surgeon": 4, "bmi": 27.5},
        "02": {"surgeon": 12, "bmi": None},
        "03": {"surgeon": 4, "bmi": 31},
    }
    expected = [Covariate("surgeon", ["12", "4"]), Covariate("bmi", mean=29.25, sd=1.75)]
    assert table.fit_covariates(["01", "02", "03"]) == expected


@pytest.mark.parametrize(
    ("spec", "cells", "categories"),
    [
        ("surgeon", [4, 17, 230], ["17", "230", "4"]),
        ("RoomId", [11, 12], ["11", "12"]),
        ("asa", [1, 2, 3, 2], ["1", "2", "3"]),
        ("side", ["Left", " left", "RIGHT", "?"], ["left", "right"]),
        ("age:category", [40, 50], ["40", "50"]),
        ("age", [40, 50, ""], None),
        ("surgeon_age", [40, 50], None),
        ("planned", ["1:30:00", "0:45:00"], None),
        ("asa:number", [1, 2, 3], None),
    ],
)
def test_fit_covariates_infers_type(tmp_path, spec, cells, categories):
    assert fit_single_covariate(tmp_path, spec, cells).categories == categories


@pytest.mark.parametrize(
    ("spec", "cells", "message"),
    [
        ("age", [40, 50, "6o"], "the age of 'op2' is '6o', which is not a number"),
        ("age:number", ["old"], "line 2: age 'old' is not a number"),
        ("planned", ["1:30"], "may be hours or minutes"),
        ("planned", [f"{n} min" for n in range(30, 50)], "without their unit"),
        ("age", ["", "-"], "no training surgery has"),
    ],
)
def test_fit_covariates_rejects_invalid_column(tmp_path, spec, cells, message):
    with pytest.raises(UserError, match=message):
        fit_single_covariate(tmp_path, spec, cells)


@pytest.mark.parametrize(
    ("text", "specs", "message"),
    [
        (VALID_TABLE, ["surgon"], "no column 'surgon'. Did you mean surgeon?"),
        (VALID_TABLE, ["bmi", "BMI:number"], "has BMI twice"),
        (
            VALID_TABLE + "01,5,27.5\n",
            ["surgeon"],
            "line 5: '01' has a different surgeon in line 2",
        ),
        ("video,surgeon\n01,4\n", ["surgeon"], "has no row for 02, 03"),
    ],
)
def test_covariate_table_rejects_mismatched_table(tmp_path, text, specs, message):
    with pytest.raises(UserError, match=message):
        read_covariate_table(tmp_path, text, specs)


def test_covariate_encodes_values():
    surgeon, age = Covariate("surgeon", ["4", "ng"]), Covariate("age", mean=50, sd=10)
    encoded = [surgeon.encode_value(value).tolist() for value in (4.0, "NG ", 5.0, None)]
    assert encoded == [[1, 0], [0, 1], [0, 0], [0, 0]]
    assert [age.encode_value(value).tolist() for value in (50, 30, 999, None)] == [
        [1, 0],
        [1, -2],
        [1, 3],
        [0, 0],
    ]


def test_validate_covariate_values_parses_like_cells():
    covariates = [Covariate("band", ["<65"]), Covariate("age")]
    assert validate_covariate_values(covariates, {"Band": "<65", "age": pd.NA}) == {
        "band": "<65",
        "age": None,
    }


def test_cataract101_provides_covariates(real):
    data = PreparedSurgeries(real / "cataract101", "phases")
    table = CovariateTable.from_dataset(data.root, data.dataset, ["surgeon", "experience"])
    assert table.values["case_269"] == {"surgeon": 4, "experience": 1}
    expected = [Covariate("surgeon", ["1", "2", "3", "4"]), Covariate("experience", ["1", "2"])]
    assert table.fit_covariates(list(data.dataset.surgeries)) == expected
