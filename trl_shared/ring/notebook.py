"""How a buffer looks in a notebook."""

import html

from trl_shared.ring.description import columns_of, dotted, fill, in_units, printable
from trl_shared.ring.interface import Store
from trl_shared.ring.limits import NO_LIMIT
from trl_shared.ring.stats import stats


def as_html(title: str, store: Store) -> str | None:
    """None makes the notebook show the `repr`."""
    if store.closed:
        return None
    found, limit = stats(store), store.limit or NO_LIMIT
    size, capacity = found["size"], found["capacity"]
    facts = [fill(size, capacity), in_units(found["memory_bytes"])]
    facts += [str(limit)] * (limit != NO_LIMIT) + ["shut down"] * bool(store.counts().shut_down)
    name = "" if store.name is None else f" <code>{_text(store.name)}</code>"
    rows = [
        _row("td", dotted(column["key"]), column["dtype"], column["shape"], column["codec"])
        for column in columns_of(store.schema)
    ]
    table = f"<table>{_row('th', 'key', 'dtype', 'shape', 'codec')}{''.join(rows)}</table>"
    return (
        f"<div><p><strong>{_text(title)}</strong>{name}</p>"
        f'<p><meter value="{size}" max="{capacity}"></meter> {_text(", ".join(facts))}</p>'
        f"{table if rows else '<p>Nothing has been written yet.</p>'}</div>"
    )


def _row(tag: str, *cells: object) -> str:
    inner = "".join(f'<{tag} style="text-align: left">{_text(cell)}</{tag}>' for cell in cells)
    return f"<tr>{inner}</tr>"


def _text(value: object) -> str:
    return html.escape(printable(str(value)))
