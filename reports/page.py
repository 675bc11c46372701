"""A self-contained HTML page of sections. All text is escaped."""

import base64
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ..core.errors import UserError
from ..core.files import write_bytes
from .tables import TextTable
from .terms import find_definition

PAGE_SUFFIXES = (".html", ".htm")
FOOTER = "Made by lapsight, which is research software and not a medical device."


@dataclass(frozen=True)
class ReportFigure:
    """An image that is embedded in a page, with its caption."""

    data: bytes
    mime_subtype: str
    """`svg+xml` or `jpeg`."""
    caption: str
    render_pdf: Callable[[], bytes] | None = None
    """Set for matplotlib's charts, which are also saved as files."""
    file_stem: str | None = None
    """The relative path, without a suffix, at which any other SVG figure is saved."""

    @property
    def uri(self) -> str:
        return f"data:image/{self.mime_subtype};base64,{base64.b64encode(self.data).decode()}"


@dataclass(frozen=True)
class SectionEntry:
    """A list item that expands to show its figures or text, or that is a link."""

    title: str
    score: str
    figures: Sequence[ReportFigure] = ()
    anchor: str = ""
    link: str = ""
    text: str = ""


@dataclass(frozen=True)
class Section:
    """One titled part of a page."""

    title: str
    text: Sequence[str] = ()
    tables: Sequence[TextTable] = ()
    figures: Sequence[ReportFigure] = ()
    use_thumbnails: bool = False
    """Whether to lay out the figures as thumbnails."""
    legend: dict[str, str] = field(default_factory=dict)
    """CSS colors by label, for a legend that is common to all figures."""
    is_collapsed: bool = False
    has_patient_images: bool = False
    """If true, the section is written to a separate page, because reports get e-mailed."""
    links: Mapping[str, str] = field(default_factory=dict)
    """Relative URLs of other pages, by link text."""
    entries: Sequence[SectionEntry] = ()


@dataclass(frozen=True)
class PageSummary:
    """The top of a page."""

    properties: Mapping[str, str] = field(default_factory=dict)
    """Short descriptions by label, such as the data set's."""
    sentences: Sequence[str] = ()
    table: TextTable | None = None


def is_generated_page(path: Path, heading: str) -> bool:
    """Return whether `path` is a page of `write_page` that contains the text `heading`."""
    content = path.read_bytes() if path.is_file() else b""
    return FOOTER.encode() in content and heading.encode() in content


def check_page_replaceable(path: Path, heading: str) -> None:
    """Check that `path` is absent, or is an earlier page of the same type, which has `heading`."""
    if path.exists() and not is_generated_page(path, heading):
        raise UserError(
            f"{path} exists, and this command did not write it. Choose another --out.", key="--out"
        )


def render_template(name: str, script_name: str, **variables: Any) -> bytes:
    """Render the package's template `name`, whose only permitted script is `script_name`."""
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    directory = Path(__file__).parent
    script = (directory / script_name).read_text(encoding="utf-8")
    environment = Environment(
        loader=FileSystemLoader(directory),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    template = environment.get_template(name)
    return template.render(
        variables, footer=FOOTER, script=script, script_hash=script_hash
    ).encode()


def write_page(
    path: Path,
    title: str,
    subtitle: str,
    caveats: Sequence[str],
    sections: Sequence[Section],
    summary: PageSummary = PageSummary(),
) -> None:
    """Write a self-contained HTML page.

    Args:
        path: Output file. It is written as private if a section has patient images.
        title: Title and main heading.
        subtitle: Text below the heading.
        caveats: Warnings, which are highlighted above the sections.
        sections: The sections, in page order.
        summary: What the page shows above the caveats.
    """
    html = render_template(
        "page.html",
        "sort_tables.js",
        title=title,
        subtitle=subtitle,
        summary=summary,
        caveats=caveats,
        sections=sections,
        find_definition=find_definition,
    )
    write_bytes(path, html, is_private=any(section.has_patient_images for section in sections))


def _replace_images_with_links(section: Section, url: str) -> Section:
    text = "The frames are patient images, so they are on a separate page."
    entries = [
        SectionEntry(entry.title, entry.score, link=f"{url}#{entry.anchor}")
        for entry in section.entries
    ]
    links = {} if entries else {"Open the images": url}
    return Section(section.title, [*section.text, text], links=links, entries=entries)


def move_images_to_separate_page(
    images_path: Path, title: str, sections: Sequence[Section]
) -> list[Section]:
    """Write the sections with patient images to `images_path`, and replace them with links."""
    if image_sections := [section for section in sections if section.has_patient_images]:
        caveat = "This page holds patient images. A run with report.images=false has no such page."
        write_page(images_path, title, "Test images.", [caveat], image_sections)
    url = quote(images_path.name)
    return [_replace_images_with_links(s, url) if s.has_patient_images else s for s in sections]


def save_figures(directory: Path, sections: Sequence[Section], as_pdf: bool = False) -> None:
    """Save the figures of `sections`. A chart is named after the first clause of its caption."""
    stems: list[str] = []
    for figure in (f for s in sections for item in (s, *s.entries) for f in item.figures):
        if figure.file_stem and not as_pdf:
            write_bytes(directory / f"{figure.file_stem}.svg", figure.data)
        if figure.render_pdf is None:
            continue
        first_clause = re.split(r"[.,]\s", figure.caption)[0]
        stem = "-".join(re.findall(r"[a-z0-9]+", first_clause.lower()))[:80]
        stems.append(stem)
        if stems.count(stem) > 1:
            stem += f"-{stems.count(stem)}"
        if as_pdf:
            write_bytes(directory / f"{stem}.pdf", figure.render_pdf())
        else:
            write_bytes(directory / f"{stem}.svg", figure.data)
