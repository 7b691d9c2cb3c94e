"""Markdown tables."""

from benchmarks.results import number
from benchmarks.servers import TITLES

FAILED, MISSED = "**failed**", "**missed**"


def table(headings, rows, text_columns=1):
    """Nothing, if no row has a figure."""
    rows = [row for row in rows if any(row[text_columns:])]
    rule = "|" + "---|" * text_columns + "--:|" * (len(headings) - text_columns)
    lines = [f"| {' | '.join(row)} |" for row in [headings, *rows]]
    return "\n".join([lines[0], rule, *lines[1:]]) if rows else ""


def cell(results, words, figure, spread=False):
    """The median. With `spread`, also half of the range of the runs, as a share of it."""
    found = results.figure(words, figure)
    if not found:
        return FAILED if results.failed(words) else ""
    if spread and found.median and found.highest > found.lowest:
        return f"{number(found.median)} ±{(found.highest - found.lowest) / 2 / found.median:.0%}"
    return number(found.median)


def by_store(heading, labels, cell_of, *more_headings):
    """A column for each store that has a figure. `labels` maps each row's key to its first cells."""
    columns = {title: [cell_of(store, key) for key in labels] for store, title in TITLES.items()}
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    rows = [[*label, *cells] for label, *cells in zip(labels.values(), *columns.values(), strict=True)]
    return table([heading, *more_headings, *columns], rows, 1 + len(more_headings))


def figures_by_store(results, part, titles):
    """For a part that has one case on each store. `titles` names its figures."""
    labels = {figure: [title] for figure, title in titles.items()}
    return by_store("", labels, lambda store, figure: cell(results, [part, store], figure))


def times(value):
    return f"{value:.{1 if value >= 10 else 2}f}x"
