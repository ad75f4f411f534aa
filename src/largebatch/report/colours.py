"""One colour for each series, in all the panels and figures of a table."""

from collections import defaultdict

from largebatch.papers.table import Table
from largebatch.report import style
from largebatch.report.figure_data import FigureData


def series_by_panel(data: FigureData) -> list[list[str]]:
    panels: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for point in data.points:
        panels[point.panel, point.quantity][point.series] = None
    return [list(names) for names in panels.values()]


def legends(data: FigureData) -> list[list[str]]:
    """The series of each legend: one for the figure if its panels have nearly the same series, or else one each."""
    panels = series_by_panel(data)
    together = list(dict.fromkeys(name for names in panels for name in names))
    return [together] if len(together) <= max(map(len, panels), default=0) + 1 else panels


def series_colours(table: Table, figures: list[FigureData]) -> dict[str, str]:
    """Series that share a legend differ. A curve that is named after a cell's row or column takes the colour of that
    cell's points, if it is free."""
    all_legends = [names for data in figures for names in legends(data)]
    colours: dict[str, str] = {}
    for names in sorted(all_legends, key=len, reverse=True):
        if len(names) > len(style.COLOURS):
            colours = {name: style.colour(index, len(names)) for index, name in enumerate(names)} | colours
    for name in (name for names in all_legends for name in names if name not in colours):
        taken = {colours.get(other) for names in all_legends if name in names for other in names}
        of_points = {colours.get(cell.series or cell.column) for cell in table.cells if name in cell.place}
        preferred = [colour for colour in of_points if colour] if len(of_points) == 1 else []
        # Colours that no other figure uses come first, so that a colour does not seem to link two series.
        unused = [colour for colour in style.COLOURS if colour not in colours.values()]
        free = (colour for colour in (*preferred, *unused, *style.COLOURS) if colour not in taken)
        colours[name] = next(free, style.COLOURS[-1])
    return colours
