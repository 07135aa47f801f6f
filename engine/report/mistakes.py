"""The section "Mistakes": for each dataset, which classes its probe confuses, and its worst mistakes.

examined.py chooses the probes, figures/confusion.py draws their confusions, and inputs.py finds the inputs.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from tunnelprobe.analysis.recipes import Row
from tunnelprobe.probes.design.unions import ID_SEPARATOR
from tunnelprobe.report.examined import Examination, ExaminedProbe
from tunnelprobe.report.inputs import FoundInputs, Preview, Whereabouts, find_inputs
from tunnelprobe.report.markup import Html, aside, bullet_list, details, fact_list, tag

_MOST_PROBES_OPEN = 2  # of more, only the first is not folded away
_LONGEST_ID = 200  # characters


def mistakes_section(
    examination: Examination, figures: list[Html], n_shown: int, sources: Mapping[str, Any]
) -> Iterator[Html]:
    """Yield the section's parts. `sources` are those of `--data`.

    There is one of the `figures` for each probe that has confusions.
    """
    if not examination.probes:
        return
    unused_figures = iter(figures)
    for position, probe in enumerate(examination.probes):
        figure = next(unused_figures) if probe.has_confusions else None
        summary = probe.mistakes.summary()
        parts = [_introduction(probe), figure, *_worst_mistakes(probe, n_shown, sources)]
        if position == 0 or len(examination.probes) <= _MOST_PROBES_OPEN:
            yield tag("div", tag("h3", probe.title), tag("p", summary), *parts, class_="examined")
        else:
            yield tag("div", details(f"{probe.title}. {summary}", *parts), class_="examined")
    if examination.remarks:
        yield bullet_list(examination.remarks, "aside")


def _introduction(probe: ExaminedProbe) -> Html:
    """Return the small print that says which probe this is."""
    text = f"The probe of {probe.description}."
    if probe.mistakes.row["folds"]:
        text += f" Each {probe.mistakes.noun} has the answer of the fold that tested it."
    if probe.folds_disagree:
        text += " The score at the top of the page differs, since there each fold chooses its own layer."
    return aside(text)


def _worst_mistakes(probe: ExaminedProbe, n_shown: int, sources: Mapping[str, Any]) -> Iterator[Html]:
    """Yield a heading, a card for each of the worst mistakes, and any remarks on them."""
    mistakes = probe.mistakes
    worst = mistakes.table(n_shown)
    if worst.is_empty():
        return
    found = _find_inputs(probe, n_shown, sources)
    is_regression = mistakes.predictions.task == "regression"
    yield tag("h4", "The largest errors" if is_regression else "The most confident mistakes")

    names_split = mistakes.ids_need_splits
    cards = []
    for mistake in worst.iter_rows(named=True):
        name = str(mistake["sample_id"])
        preview = found.previews.get(name, Preview())
        cards.append(_card(mistake, preview, f"{mistake['split']} row {name}" if names_split else name))
    has_pictures = any(preview.picture for preview in found.previews.values())
    yield tag("ol", *cards, class_="mistakes pictures" if has_pictures else "mistakes")
    remarks = " ".join(filter(None, [found.remark, mistakes.certainty.remark, *mistakes.caveats]))
    if remarks:
        yield aside(remarks)


def _find_inputs(probe: ExaminedProbe, n_shown: int, sources: Mapping[str, Any]) -> FoundInputs:
    """Return the previews of a probe's worst mistakes."""
    mistakes = probe.mistakes
    tested = mistakes.tested
    digests = {}
    if tested.digests is not None:
        for position in mistakes.positions[:n_shown].tolist():
            digests[tested.sample_ids[position]] = tested.digests[position].tobytes()
    dataset = mistakes.row["test_on"] or mistakes.row["dataset"]
    if tested.origin is None or "members" not in tested.origin:
        return find_inputs(tested.origin, digests, Whereabouts(dataset, probe.stores, sources.get(dataset)))

    previews: dict[str, Preview] = {}
    remarks = []
    for member, origin in tested.origin["members"].items():  # of a union, each with a source of its own
        prefix = member + ID_SEPARATOR
        of_member = {name.removeprefix(prefix): digests[name] for name in digests if name.startswith(prefix)}
        if of_member:
            found = find_inputs(origin, of_member, Whereabouts(member, probe.stores, sources.get(member)))
            previews |= {prefix + name: preview for name, preview in found.previews.items()}
            remarks.append(found.remark)
    return FoundInputs(previews, " ".join(filter(None, dict.fromkeys(remarks))))


def _card(mistake: Row, preview: Preview, name: str) -> Html:
    """Return the card of one mistake: its input, the true and the predicted answer, and its id."""
    confidence = mistake["confidence"]
    facts = {
        "Label": _answer_text(mistake["label"]),
        "Predicted": _answer_text(mistake["prediction"]),
        "Confidence": None if confidence is None else f"{confidence:.1%}",
    }
    return tag(
        "li",
        None if preview.picture is None else tag("img", src=preview.picture, alt=name),
        None if preview.text is None else tag("blockquote", preview.text, dir="auto"),
        fact_list(facts),
        tag("small", name if len(name) <= _LONGEST_ID else f"…{name[-_LONGEST_ID:]}"),
    )


def _answer_text(answer: str | float) -> str:
    """Return a class, a set of labels or a number as a card shows it."""
    return f"{answer:.6g}" if isinstance(answer, float) else answer or "(none)"
