"""The report: one HTML file that needs no network and no other file."""

from dataclasses import KW_ONLY, dataclass
from importlib.resources import files
from pathlib import Path
from typing import Annotated

from tunnelprobe.analysis.results import as_list
from tunnelprobe.analysis.scales import capital, score_words
from tunnelprobe.errors import InputError
from tunnelprobe.files import PathLike, replacing, spare_inputs
from tunnelprobe.kinds import ANY, choice, several
from tunnelprobe.names import Names, as_names
from tunnelprobe.options import Option, takes
from tunnelprobe.progress import Tally
from tunnelprobe.report import sections, style
from tunnelprobe.report.answer import answer
from tunnelprobe.report.contents import draw
from tunnelprobe.report.findings import FigureOptions, Findings, work_out
from tunnelprobe.report.markup import Html, details, join, tag

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


@dataclass(frozen=True)
class PageOptions(FigureOptions):
    out: PathLike
    _: KW_ONLY
    title: Annotated[str | None, Option(ANY, "The page's heading.")] = None
    figures: Annotated[PathLike | None, Option(ANY, "A folder to save each figure in.")] = None
    formats: Annotated[Names, Option(ANY, "The figures' formats: pdf, svg or png.")] = "pdf"


@takes(PageOptions)
def write_report(asked: PageOptions) -> Path:
    """Write a self-contained HTML report on one or more probes tables, and return its path."""
    path, figures = Path(asked.out).expanduser(), asked.figures
    suffixes = several(choice(*style.FORMATS)).check("formats", list(map(str.lower, as_names(asked.formats))))
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {path} is not the name of a page. Name a file such as report.html.")
    tables = asked.probes, asked.comparisons, asked.slopes, asked.compression
    spare_inputs(path, [one for given in tables for one in as_list(given)])
    if figures is not None and Path(figures).expanduser().is_file():
        raise InputError(f"--figures {figures} is a file. Name a folder.")
    findings = work_out(asked)
    charts = draw(findings)
    tally = Tally(asked.progress, "report", sum(map(len, charts.values())), "figures")
    drawn: dict[str, list[Html]] = {section: [] for section in charts}
    for section, group in charts.items():
        for chart in group:
            picture = tag("div", Html(style.inline_svg(chart.figure)), role="img", aria_label=chart.caption)
            drawn[section].append(
                tag("figure", picture, tag("figcaption", chart.caption), id=f"figure-{chart.name}")
            )
            for suffix in () if figures is None else suffixes:
                style.save(chart.figure, Path(figures or "").expanduser() / f"{chart.name}.{suffix}")
            tally.add()
    with replacing(path) as temporary:
        temporary.write_text(_page(findings, drawn, asked.title), encoding="utf-8")
    return path


def _count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'s' * (n != 1)}"


def _page(findings: Findings, drawn: dict[str, list[Html]], title: str | None) -> str:
    curves = drawn["curves"]
    if findings.summary["backbone"].n_unique() > 16:
        curves = [curves[0], details("The other backbones", *curves[1:])]
    body = {
        "answer": ("Which layer to use", list(answer(findings))),
        "curves": (
            f"{capital(score_words(findings.curves['score_name']))} by layer",
            [*drawn["overlays"], *curves],
        ),
        "joined": ("Layers side by side", list(sections.side_by_side(findings))),
        "compression": ("Compression", [*drawn["compression"], *sections.compression(findings)]),
        "metrics": ("Tunnel metrics", list(sections.metrics(findings))),
        "tests": ("Paired tests", [*drawn["tests"], *sections.tests(findings)]),
        "slopes": ("SHAP Slope", drawn["slopes"]),
        "settings": ("Settings", list(sections.settings(findings))),
    }
    body = {name: section for name, section in body.items() if section[1]}
    if findings.remarks and (last := next((name for name in ("slopes", "tests") if name in body), None)):
        remarks = tag("ul", *(tag("li", remark) for remark in findings.remarks), class_="aside")
        many = len(findings.remarks) > 4
        body[last][1].append(
            details(f"{len(findings.remarks)} cautions on these tests", remarks) if many else remarks
        )

    probes = findings.results.probes
    n_backbones = probes["backbone"].n_unique()
    title = (
        title
        or f"Transfer by layer: {probes['backbone'][0] if n_backbones == 1 else f'{n_backbones} backbones'}"
    )
    counts = {"backbone": n_backbones, "dataset": probes["dataset"].n_unique(), "probe": probes.height}
    counts["probe"] += findings.results.joined.height
    assets = files("tunnelprobe.report")
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", name_="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", title),
        tag("style", Html(assets.joinpath("page.css").read_text(encoding="utf-8"))),
    ]
    content = [
        tag("header", tag("h1", title), tag("p", " · ".join(_count(n, noun) for noun, n in counts.items()))),
        tag("nav", *(tag("a", heading, href=f"#{name}") for name, (heading, _) in body.items())),
        tag(
            "main",
            *(tag("section", tag("h2", heading), *parts, id=name) for name, (heading, parts) in body.items()),
        ),
        tag("script", Html(assets.joinpath("page.js").read_text(encoding="utf-8"))),
    ]
    return "<!doctype html>\n" + tag("html", tag("head", *head), tag("body", join(content)), lang="en")
