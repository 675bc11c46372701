"""Published surgical encoders whose pretraining data overlaps a public data set."""

import re

_SURGENET_CHOLEC80 = "76 of Cholec80's 80 videos"
PRETRAINING_OVERLAPS = {
    "SurgeNet": {
        "cholec80": _SURGENET_CHOLEC80,
        **dict.fromkeys(
            ("cholect50", "cholecseg8k", "endoscapes"),
            f"{_SURGENET_CHOLEC80}, some of which this data set shares",
        ),
        "dsad": "all of DSAD",
    },
}
"""By encoder and `data.format`, what the encoder was pretrained on."""


def list_pretraining_caveats(source: str, format_name: str) -> list[str]:
    """List the overlaps of a format with the encoders that `source` names, in any letter case."""
    return [
        f"{name}'s weights were pretrained on {overlaps[format_name]}. So the encoder has probably "
        "seen these test surgeries, and the scores may be optimistic."
        for name, overlaps in PRETRAINING_OVERLAPS.items()
        if format_name in overlaps and re.search(name, source, re.IGNORECASE)
    ]
