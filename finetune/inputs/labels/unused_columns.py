"""A classifier's job reads only inputs and labels. It says so of columns that seem meant to change the training."""

from collections.abc import Iterable, Iterator

from finetune.inputs.rows import Notices, Row, listed, role_of_column, root_of

_MOST_SHOWN = 12


def warning_of_unused(rows: Iterable[Row], used: Iterable[str], notices: Notices) -> Iterator[Row]:
    """The same rows. In JSON, a column may first appear in any of them."""
    seen = {key for name in used for key in (name, root_of(name))}
    for row in rows:
        if not seen.issuperset(row.fields):
            roles = {key: role_of_column(key) for key in row.fields if key not in seen}
            seen.update(roles)
            if named := [f'"{key}" ({role}?)' for key, role in roles.items() if role]:
                notices.warning(
                    f"{row.place.source}: not using {listed(named, _MOST_SHOWN)}. Every row counts, and with the same "
                    "weight. Remove any rows that should not, and name the labels with --label_column."
                )
        yield row
