"""One HTML page with tables, claims and figures. It needs no other file, and runs no script."""

import base64
from collections import Counter
from collections.abc import Iterable
from html import escape
from pathlib import Path

import largebatch
from largebatch.files import write_text
from largebatch.report import figures, tables
from largebatch.report.scores import Score, Scores
from largebatch.report.verdicts import AGREEMENT_RULE, CLAIM_RULE, Verdict, agreement, verdicts

SCALES = {
    "paper": ("Full-size experiments", "Published values stand only here, beside runs on the papers' full data."),
    "small": ("Small scale", "Comparisons on the embedded data. They are not comparable with the papers."),
    "smoke": ("Smoke scale", "Two steps each, to show that the runs work."),
}
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 72rem; margin: 0 auto;
  padding: 1rem 1.25rem 4rem; overflow-wrap: break-word }
h2 { margin-top: 3rem; border-bottom: 2px solid #1a1a1a } h3 { margin: 2.5rem 0 0.5rem }
a { color: #005a8f } .wide { overflow-x: auto } .note { color: #555; font-size: 0.87rem; margin: 0.3rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: 0.6rem 0 }
th, td { padding: 0.25rem 0.7rem; border-bottom: 1px solid #ddd; text-align: left; vertical-align: top }
thead th { border-bottom: 1px solid #1a1a1a; vertical-align: bottom } tbody th { font-weight: normal }
.values td, .values tbody th, .verdict { white-space: nowrap } .missing { color: #767676 }
.verdict { font-weight: 600 } .held { color: #005a8f } .not-held { color: #b34700 } .undecided { color: #555 }
img { display: block; max-width: 100%; margin: 1rem 0 } summary { cursor: pointer; color: #555 }
"""


def _table(header: list[str], rows: Iterable[str], kind: str = "") -> str:
    head = "".join(f'<th scope="col">{escape(text)}</th>' for text in header)
    body = "\n".join(f"<tr>{row}</tr>" for row in rows)
    return (
        f'<div class="wide"><table class="{kind}"><thead><tr>{head}</tr></thead><tbody>\n{body}\n</tbody></table></div>'
    )


def _cell(score: Score | None) -> str:
    if score is None:
        return "<td></td>"
    value = f'<br><span class="note">paper: {escape(tables.published_text(score))}</span>' if score.published else ""
    return f'<td class="{"missing" * (score.state == "missing")}">{escape(tables.measured_text(score))}{value}</td>'


def _values(scores: Scores) -> str:
    labels, columns = (list(dict.fromkeys(names)) for names in zip(*scores.by_place, strict=True))
    rows = (
        f'<th scope="row">{escape(label)}</th>' + "".join(_cell(scores.by_place.get((label, name))) for name in columns)
        for label in labels
    )
    return _table(["", *columns], rows, "values")


def _claims(found: list[Verdict]) -> str:
    rows = [
        f'<td>{escape(each.claim.text)}</td><td class="verdict {each.state.replace(" ", "-")}">{each.state}</td>'
        f"<td>{escape(each.evidence or 'no runs')}</td>"
        for each in found
    ]
    return _table(["Claim", "Verdict", "Evidence"], rows) if rows else ""


def _counts(states: Iterable[str]) -> str:
    return ", ".join(f"{count} {state}" for state, count in sorted(Counter(filter(None, states)).items()))


def _scale(scores: Scores) -> str:
    """A table on the embedded data, such as the demo, is small at whichever scale it was asked for."""
    table = scores.table
    embedded = all(cell.spec.data_set.embedded for cell in table.cells)
    return "small" if embedded and table.scale == "paper" else table.scale


def _overview(scores: Scores) -> str:
    done = f"{sum(bool(score.values) for score in scores.cells)} of {len(scores.cells)}"
    claims = _counts(each.state for each in verdicts(scores) if each.evidence)
    cells = [_scale(scores), done, _counts(map(agreement, scores.cells)), claims]
    link = f'<a href="#{scores.table.file_stem}">{escape(scores.table.heading)}</a>'
    return f'<th scope="row">{link}</th>' + "".join(f"<td>{escape(text)}</td>" for text in cells)


def _section(scores: Scores, images: list[bytes]) -> str:
    table, found = scores.table, verdicts(scores)
    untested = [each for each in found if not each.evidence]
    parts = [
        f'<h3 id="{table.file_stem}">{escape(table.heading)}</h3>',
        _claims([each for each in found if each.evidence]),
        f"<details><summary>Claims without runs: {len(untested)}</summary>{_claims(untested)}</details>"
        if untested
        else "",
        _values(scores),
        *(f'<p class="note">{escape(text)}</p>' for text in [*tables.caption(scores), f"Name: {table.name}."]),
        *(
            f'<img alt="Figure of {escape(table.heading)}" src="data:image/svg+xml;base64,{encoded.decode()}">'
            for encoded in map(base64.b64encode, images)
        ),
    ]
    return "\n".join(filter(None, parts))


def write_page(all_scores: list[Scores], path: Path) -> Path:
    ordered = sorted(all_scores, key=lambda scores: list(SCALES).index(_scale(scores)))
    drawn = [[sheet for sheet in figures.sheets(scores) if sheet.data.points] for scores in ordered]
    images = iter(figures.for_each(figures.as_svg, [sheet for sheets in drawn for sheet in sheets]))
    columns = ["Table", "Scale", "Cells with values", "Against the paper", "Claims with runs"]
    body = [
        "<h1>largebatch results</h1>",
        _table(columns, map(_overview, ordered)) if ordered else "<p>No runs yet.</p>",
    ]
    body += [f'<p class="note">{escape(text)}</p>' for text in (AGREEMENT_RULE, CLAIM_RULE)]
    scale = None
    for scores, sheets in zip(ordered, drawn, strict=True):
        if _scale(scores) != scale:
            heading, text = SCALES[scale := _scale(scores)]
            body += [f"<h2>{heading}</h2>", f"<p>{escape(text)}</p>"]
        body.append(_section(scores, [next(images) for _ in sheets]))
    head = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta name="generator" content="largebatch {largebatch.__version__}">',
        f"<title>largebatch results</title>\n<style>{STYLE}</style>",
    ]
    write_text(path, "\n".join([*head, *body, "</html>\n"]))
    return path
