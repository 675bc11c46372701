"""The base classes of data formats."""

from dataclasses import dataclass
from pathlib import Path

from ..core.errors import Problems
from ..core.records import MaskDataset, SurgeryDataset
from .io.name_lookup import find_path_ignoring_case


@dataclass(frozen=True)
class Request:
    """Options for reading a data set.

    Args:
        root: Directory of the data set, or a single label file.
        pictures: Whether every surgery must have a video or frame files. If False (default),
            they are not loaded.
        cache: Cache directory for measured video durations. None (default) disables caching.
        fps: Frame rate of the frame numbers in label files, if the format does not fix it. None
            (default) infers it or uses the format's default.
        times: Meaning of a table's ambiguous times: "minutes" (2:35 is minutes and seconds),
            "elapsed" (hours and minutes since the start) or "clock" (time of day). None
            (default) infers it.
        multilabel: Whether to use DSAD's `multilabel` masks. Defaults to True.
        tier: Tier that contains the phases, if the files have several. None (default) selects
            the format's default tier or the only one.
        trusts_headers: Whether to read video durations from container headers, which is fast
            but does not detect corrupt files. Defaults to False.
        surgery_pattern: Regular expression whose first group is the surgery id in an image
            name. None (default) infers the id.
        checks_surgery_ids: Whether to reject image names without a surgery id. Defaults to
            True. Scoring creates no splits, so it does not need the check.
        requires_tools: Whether to read tool labels also with `pictures`. Defaults to False.
    """

    root: Path
    pictures: bool = False
    cache: Path | None = None
    fps: float | None = None
    times: str | None = None
    multilabel: bool = True
    tier: str | None = None
    trusts_headers: bool = False
    surgery_pattern: str | None = None
    checks_surgery_ids: bool = True
    requires_tools: bool = False


class Format:
    """Base class of file layouts.

    Attributes:
        signs: File or directory names in the root, any of which identifies the format.
        title: Display name. A built-in format shows it and the next three in docs/formats.md.
        layout: Description of the expected files.
        own_split: Description of the official split, if there is one.
        met_real_files: Whether the reader was tested on real files.
    """

    signs: tuple[str, ...] = ()
    title = ""
    layout = ""
    own_split = ""
    met_real_files = "no"

    @classmethod
    def detect(cls, root: Path) -> bool:
        """Return whether `root` is in this format.

        Args:
            root: Directory of the data set. By default it matches if it contains any of `signs`,
                ignoring case.
        """
        return any(find_path_ignoring_case(root, sign).exists() for sign in cls.signs)


class SurgeryFormat(Format):
    """Base class of formats of whole surgeries, selected by `data.format`.

    The constructor receives `data.format.args` as keyword arguments.
    """

    def read(self, request: Request, problems: Problems) -> SurgeryDataset:
        """Read the data set.

        Args:
            request: Root path and read options.
            problems: Error collector. Its errors are raised together after this method returns.

        Returns:
            The surgeries, each with one phase index per second, and the phase names.
        """
        raise NotImplementedError


class MaskFormat(Format):
    """Base class of formats of images with masks, selected by `data.format`.

    The constructor receives `data.format.args` as keyword arguments.
    """

    def read(self, request: Request, problems: Problems) -> MaskDataset:
        """Read the data set.

        Args:
            request: Root path and read options.
            problems: Error collector. Its errors are raised together after this method returns.

        Returns:
            The samples and the class names.
        """
        raise NotImplementedError
