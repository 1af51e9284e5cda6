"""The style of all figures: one colour per method, print settings, and small files."""

import hashlib
import io
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from PIL import Image

from harness.records.atomic import write_atomically
from harness.report.cells import to_single_line

# Okabe and Ito's palette and Paul Tol's muted one, without their palest colours. No sixteen colours
# are safe for every reader, so a method also has a marker and a dash.
_COLOURS = (
    *("#000000", "#0072B2", "#999933", "#44AA99", "#D55E00", "#009E73", "#882255", "#E69F00"),
    *("#117733", "#888888", "#CC79A7", "#332288", "#664400", "#CC6677", "#AA4499", "#56B4E9"),
)
_MARKERS = "hPP<v>ss*^XdDpoo"
_DASHES = ((), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2), (8, 2), (3, 1, 1, 1, 1, 1))
_DASH_OF_MARKER = (3, 3, 1, 1, 1, 0, 0, 2, 0, 0, 2, 3, 0, 1, 0, 2)
# A hash of the name gives the style that a method keeps unless it collides within a report.
_COLOUR_MODULUS, _MARKER_MODULUS = 615_743, 5_842_309
_FILLS = ("full", "none", "left", "bottom", "right", "top")

_PAPER_RC: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#E8E8E8",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.2,
    "lines.markersize": 5.5,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    # Publishers refuse Matplotlib's default, Type 3 fonts.
    "pdf.fonttype": 42,
}


@dataclass(frozen=True)
class LineStyle:
    colour: str
    marker: str
    dash: int
    fill: str = "full"

    @property
    def point(self) -> dict[str, Any]:
        """Keyword arguments of `Axes.plot` or `Axes.errorbar`, for markers alone."""
        return self.line | {"linestyle": "none"}

    @property
    def line(self) -> dict[str, Any]:
        """Keyword arguments of `Axes.plot` or `Axes.errorbar`, for a line with markers."""
        return {
            "color": self.colour,
            "marker": self.marker,
            "fillstyle": self.fill,
            "markerfacecoloralt": "white",
            "linestyle": (0, _DASHES[self.dash]) if self.dash else "-",
        }


def get_style(method: str, variant: int = 0) -> LineStyle:
    """A method's preferred style. Variants keep the colour, and change the fill and the dash."""
    number = int.from_bytes(hashlib.sha256(method.encode(errors="replace")).digest()[:7])
    slot = number % _MARKER_MODULUS % len(_MARKERS)
    cycle, fill = divmod(variant, len(_FILLS))
    return LineStyle(
        _COLOURS[number % _COLOUR_MODULUS % len(_COLOURS)],
        _MARKERS[(slot + 3 * cycle) % len(_MARKERS)],
        (_DASH_OF_MARKER[slot] + variant) % len(_DASHES),
        _FILLS[fill],
    )


def assign_styles(rows: Iterable[tuple[str, str]]) -> dict[str, LineStyle]:
    """A style for each label of some (method, label) pairs. A method's first label is variant 0.

    A method whose colour an earlier one has gets a colour that no method here asks for, or else
    the least used one. If two then have the same colour and marker, the later gets another marker.
    """
    rows = list(dict.fromkeys(rows))
    colours = _assign_colours(list(dict.fromkeys(method for method, _ in rows)))
    styles: dict[str, LineStyle] = {}
    variant_counts: Counter[str] = Counter()
    used_markers: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for method, label in rows:
        style = get_style(method, variant_counts[method])
        variant_counts[method] += 1
        used = used_markers[colours[method], style.fill]
        marker = next((each for each in style.marker + _MARKERS if each not in used), style.marker)
        used.add(marker)
        styles[label] = replace(style, colour=colours[method], marker=marker)
    return styles


def _assign_colours(methods: list[str]) -> dict[str, str]:
    owners: dict[str, str] = {}
    for method in methods:
        owners.setdefault(get_style(method).colour, method)
    colours, counts = {method: colour for colour, method in owners.items()}, Counter(owners.keys())
    for method in methods:
        if method not in colours:
            colours[method] = min((get_style(method).colour, *_COLOURS), key=counts.__getitem__)
            counts[colours[method]] += 1
    return colours


def escape_text(text: str) -> str:
    """Makes Matplotlib display a user's text as typed."""
    text = to_single_line(text).replace("$", r"\$")
    # A legend omits labels that start with an underscore.
    return "\N{ZERO WIDTH SPACE}" * text.startswith("_") + text


def use_paper_style() -> Any:
    """The context in which to build a figure, for a `with` statement or as a decorator."""
    return mpl.rc_context(_PAPER_RC)


def freeze_layout(figure: Figure) -> None:
    """Computes the layout once. Otherwise each save computes it again, and draws twice."""
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    with mpl.rc_context({"figure.constrained_layout.use": False}):
        figure.set_layout_engine(None)


@use_paper_style()
def render_figure(figure: Figure, dpi: int = 200) -> dict[str, bytes]:
    """The contents of the "pdf" and "png" files. The same figure gives the same bytes."""
    pdf, raw_png, png = io.BytesIO(), io.BytesIO(), io.BytesIO()
    freeze_layout(figure)
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    figure.savefig(raw_png, format="png", dpi=dpi, pil_kwargs={"compress_level": 0})
    # A palette makes the file a third of the size.
    image = Image.open(raw_png).convert("RGB").quantize(method=Image.Quantize.MEDIANCUT)
    image.save(png, "png", dpi=(dpi, dpi))
    return {"pdf": pdf.getvalue(), "png": png.getvalue()}


def save_figure(figure: Figure, stem: Path) -> list[Path]:
    """Writes `stem`.pdf and `stem`.png, each atomically."""
    paths = []
    for suffix, content in render_figure(figure).items():
        paths.append(stem.with_name(f"{stem.name}.{suffix}"))
        write_atomically(paths[-1], content)
    return paths
