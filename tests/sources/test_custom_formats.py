"""Tests of the validation of records from custom formats."""

import numpy as np
import pytest

from helpers import write_video
from lapsight.core.errors import UserError
from lapsight.sources import Part, Request, Surgery, SurgeryDataset, SurgeryFormat
from lapsight.sources.formats import read_surgery_dataset


class OneSurgery(SurgeryFormat):
    def __init__(self, name="a", phases=(0, 0, 1, 1, 1), end_s=5):
        self.name = name
        self.phases = np.array(phases)
        self.end_s = end_s

    def read(self, request, problems):
        parts = (Part(request.root / "a.mp4", 0, self.end_s),) if self.end_s else ()
        surgery = Surgery(self.name, self.phases, parts=parts)
        return SurgeryDataset({self.name: surgery}, ("open", "close"), ordered=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"phases": [1, 1, 2, 2, 2]}, "must be in 0 to 1.*got 1 to 2"),
        ({"phases": [0.0] * 5}, "1-D array of signed integers"),
        ({"phases": [0] * 125}, "parts last 5 s, but its phases 125 s"),
        ({"phases": [0] * 125, "end_s": 125}, "lasts 5 s.*end_s=125"),
        ({"end_s": 0}, "needs frames"),
        ({"name": "../a"}, "is not a valid file name"),
    ],
)
def test_custom_format_rejects_invalid_record(tmp_path, monkeypatch, arguments, message):
    monkeypatch.setattr("custom_components.OneSurgery", OneSurgery, raising=False)
    write_video(tmp_path / "a.mp4", range(5), fps=1)
    request = Request(tmp_path, pictures=True)
    assert (
        read_surgery_dataset(request, "custom_components:OneSurgery").surgeries["a"].duration_s == 5
    )
    with pytest.raises(UserError, match=message):
        read_surgery_dataset(request, {"name": "custom_components:OneSurgery", "args": arguments})
