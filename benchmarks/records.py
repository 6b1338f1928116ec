"""Reading real records, to send in place of the made-up ones."""

import codecs
import gzip
import itertools
import json

import click

_MOST = 100_000


def read_records(path, key_field, tag_field):
    """Return (body, key, tag) for the first lines of a file of JSON objects, which may be gzipped."""
    records = []
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            bodies = filter(None, (line.removeprefix(codecs.BOM_UTF8).strip() for line in file))
            for body in itertools.islice(bodies, _MOST):
                values = map(json.loads(body).get, (key_field, tag_field))
                records.append((body, *(None if value in (None, "") else str(value) for value in values)))
    except (ValueError, AttributeError, OSError, EOFError) as error:
        raise click.UsageError(f"{path}: record {len(records) + 1} is not a line with a JSON object: {error}") from None
    for place, field in enumerate((key_field, tag_field), 1):
        if not any(record[place] for record in records):
            raise click.UsageError(f"no record in {path} has the field {field!r}. Give --records FILE KEY TAG.")
    return records
