"""A custom data format: `data.format=json_format:JsonLabels`."""

import json

import numpy as np

from lapsight.sources import UNLABELLED, Part, Surgery, SurgeryDataset, SurgeryFormat


class JsonLabels(SurgeryFormat):
    """A directory with a `<name>.json` for each `<name>.mp4`.

    For example: `{"seconds": 1800, "steps": [{"name": "access", "start": 0, "end": 300}, ...]}`.
    """

    def read(self, request, problems):
        files = sorted(request.root.glob("*.json"))
        annotations = {file: json.loads(file.read_bytes()) for file in files}
        phase_names = sorted(
            {step["name"] for annotation in annotations.values() for step in annotation["steps"]}
        )
        surgeries = {}
        for file, annotation in annotations.items():
            phases = np.full(annotation["seconds"], UNLABELLED)
            for step in annotation["steps"]:
                if step["end"] > annotation["seconds"]:
                    problems.add(
                        f"{file}: {step['name']} ends after the surgery: "
                        f"end={step['end']} must be at most seconds={annotation['seconds']}."
                    )
                phases[step["start"] : step["end"]] = phase_names.index(step["name"])
            video = Part(file.with_suffix(".mp4"), 0, annotation["seconds"])
            surgeries[file.stem] = Surgery(file.stem, phases, parts=(video,))
        return SurgeryDataset(surgeries, tuple(phase_names), ordered=False)
