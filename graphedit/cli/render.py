"""Reports as text for people."""

import shlex
from collections.abc import Iterator, Sequence

from graphedit.core import reports
from graphedit.core.formats import RAW
from graphedit.core.options import KEYS
from graphedit.core.text import columns, counted, listed, size
from graphedit.store.redis.address import variable_stem

Lines = Iterator[str]
_LEAST_WORTH_MOVING = 32 << 20  # TensorFlow itself takes ten times that.


def _tables(tables: Sequence[reports.TableReport], moved: str, kept: str) -> list[str]:
    def verdict(table: reports.TableReport) -> str:
        if not table.moves:
            return f"{kept}: {table.reason}"
        return moved if table.stored_format == RAW else f"{moved} as {table.stored_format}"

    rows = [
        (t.name, t.id, "x".join(map(str, t.shape)), t.dtype, size(t.bytes), t.lookups, verdict(t))
        for t in tables
    ]
    return _section("table, id, shape, dtype, size, lookups, verdict", rows)


def _vocabularies(found: Sequence[reports.VocabularyReport], moved: str, kept: str) -> list[str]:
    def row(v: reports.VocabularyReport) -> Sequence[object]:
        amounts = (None, None) if v.entries is None else (f"{v.entries:,}", size(v.bytes))
        verdict = moved if v.moves else f"{kept}: {v.reason}"
        return v.name, f"{v.key_dtype} -> {v.value_dtype}", *amounts, v.lookups, verdict

    return _section("vocabulary, types, entries, memory, lookups, verdict", list(map(row, found)))


def _section(header: str, rows: Sequence[Sequence[object]]) -> list[str]:
    """A table and a blank line, or nothing if it has no rows."""
    cells = [["-" if cell is None else cell for cell in row] for row in rows]
    return [*columns(header.split(", "), cells), ""] if rows else []


def _redis_memory(report: reports.InspectReport | reports.ConvertReport) -> str:
    saved = (
        f" (--store_as saves {size(report.redis_bytes_saved)})" if report.redis_bytes_saved else ""
    )
    return f"about {size(report.redis_bytes)} of memory{saved}"


def _packing(report: reports.InspectReport | reports.ConvertReport) -> Lines:
    saved = report.redis_bytes - report.redis_bytes_packed
    if saved >= max(1 << 20, report.redis_bytes / 5):
        needed = size(report.redis_bytes_packed)
        yield f"With --layout packed, these rows would need about {needed}: {size(saved)} less."


def _worth(report: reports.InspectReport) -> str:
    freed, replicas = (
        report.process_bytes_before - report.process_bytes_after,
        report.break_even_replicas,
    )
    if freed < _LEAST_WORTH_MOVING:
        return f"Too small to bother: a serving process would lose only {size(max(freed, 0))}."
    cache = f"a full cache of {size(report.cache_bytes)} in each"
    if replicas is None:
        return (
            f"With {cache} serving replica, the move never saves memory. It can if "
            f"GRAPHEDIT_CACHE_MB is well under {freed >> 20}."
        )
    return (
        f"Saves memory in total from {counted(replicas, 'serving replica')}, counting one copy in "
        f"Redis and {cache}."
    )


def inspect(report: reports.InspectReport) -> Lines:
    yield from _tables(report.tables, "moves", "stays") or ["No table is looked up.", ""]
    yield from _vocabularies(report.vocabularies, "moves", "stays")
    for name, count in report.round_trips.items():
        loop = (
            ", with more for each iteration of a loop" if name in report.looping_signatures else ""
        )
        yield f"Signature {name}: {counted(count, 'round trip')}{loop}"
    yield f"Model: {size(report.bytes_before)} -> about {size(report.bytes_after)}"
    before, after = size(report.process_bytes_before), size(report.process_bytes_after)
    yield f"A serving process, beside TensorFlow and the cache: about {before} -> {after}"
    yield f"Redis: {_redis_memory(report)}"
    yield from _packing(report)
    yield _worth(report)


def details(report: object) -> list[str]:
    """What only --verbose shows."""
    return [f"Not collapsed: {why}" for why in getattr(report, "uncollapsed", ())]


def verify(report: reports.VerifyReport) -> Lines:
    def row(o: reports.OutputReport) -> Sequence[object]:
        gap = None if o.largest_difference is None else f"{o.largest_difference:.3g}"
        return (
            o.signature,
            o.name,
            o.verdict,
            gap,
            f"{o.differing_values} of {o.values}",
            o.row or "",
        )

    header = "signature, output, verdict, largest difference, values beyond tolerance, at"
    yield from _section(header, list(map(row, report.outputs)))
    groups = [(g.name, g.rows, "passed" if g.passed else "FAILED") for g in report.groups]
    yield from _section("group, rows, verdict", groups)
    yield from _section("table, distinct rows reached", list(report.rows_reached.items()))
    yield from (
        f"Not checked: signature {name}: {why}" for name, why in report.skipped_signatures.items()
    )
    yield from (f"Warning: {warning}" for warning in report.warnings)
    yield from (f"Error: {error}" for error in report.errors[1:5])
    yield f"{'Verdict' if report.passed else 'FAILED'}: {report.verdict}"


def _conversion(report: reports.ConvertReport) -> Lines:
    yield from _tables(report.tables, "moved", "kept")
    yield from _vocabularies(report.vocabularies, "moved", "kept")
    yield from verify(report.verification)
    if report.uploaded and not report.verification.rows:
        yield "         Sample rows were read back. Pass --test_data_path to compare outputs."
    moved = sum(table.moves for table in report.tables)
    yield f"Tables:  {moved} moved, {len(report.tables) - moved} kept"
    yield f"Model:   {size(report.bytes_before)} -> {size(report.bytes_after)}"
    if report.uploaded:
        base = f", beside those of version {report.base_version}" if report.base_version else ""
        keys = counted(report.keys_written, "key")
        yield f"Redis:   {keys} written to {report.redis_url}{base}; {_redis_memory(report)}"
    else:
        yield f"Redis:   nothing written. `graphedit upload` needs {_redis_memory(report)}"
    yield from _packing(report)


def convert(report: reports.ConvertReport) -> Lines:
    yield from _conversion(report)
    yield ""
    yield f"Version {report.version} is in {report.path}. To serve it:"
    yield f"  in Python:   graphedit.load_op_library(); tf.saved_model.load({report.path!r})"
    yield f"  TF Serving:  LD_PRELOAD={shlex.quote(report.op_library)} (see docs/serving.md)"
    needed = ["URL"] * bool(report.store) + ["PASSWORD"] * report.needs_password
    if needed:
        variables = (f"{variable_stem(report.store)}_{name}" for name in needed)
        yield f"  Set {' and '.join(variables)} there."


def demo(report: reports.ConvertReport) -> Lines:
    yield from _conversion(report)
    yield ""
    yield "The demo's files and its Redis are gone again. For a model of your own:"
    yield "  graphedit --saved_model_dir EXPORT --output_dir out --redis_url HOST:PORT"


def upload(report: reports.UploadReport) -> Lines:
    where = f"version {report.version} in {report.redis_url}"
    if not report.checked:
        yield f"{counted(report.keys_written, 'key')} written: {where} is complete."
        return
    rows = [(t.name, t.rows, t.missing, t.differing, " ".join(t.examples)) for t in report.checked]
    yield from _section("table, rows, missing, differing, such as", rows)
    yield (
        f"Every row of {where} is right."
        if report.passed
        else f"FAILED: {where} is not whole. Run this without --check to restore it."
    )


def versions(found: Sequence[reports.VersionReport]) -> Lines:
    def row(v: reports.VersionReport) -> Sequence[object]:
        amounts = v.tables, f"{v.rows:,}", size(v.bytes)
        return (
            v.version,
            v.key_prefix or None,
            v.created,
            *amounts,
            v.base_version,
            v.state + f" ({v.layout})" * (v.layout != KEYS),
        )

    header = "version, prefix, date, tables, rows, bytes, base, state"
    yield from _section(header, list(map(row, found)))[:-1] or ["No versions."]


def drop(report: reports.DropReport) -> Lines:
    if report.versions:
        yield from versions(report.versions)
    yield from (f"Not dropping {version}: {why}" for version, why in report.spared.items())
    chosen = counted(len(report.versions), "version")
    if not report.versions:
        yield "Nothing to drop."
        if report.other_prefixes:
            yield f"This Redis holds versions under --key_prefix {listed(report.other_prefixes)}."
    elif report.dropped:
        unit = "row" if all(version.layout == KEYS for version in report.versions) else "key"
        yield f"Dropped {chosen}, {counted(report.keys_deleted, unit)} in all."
    else:
        yield f"Would drop {chosen}. Nothing is deleted without --yes."


def predict(report: reports.PredictReport) -> Lines:
    rows = counted(report.rows, "row")
    yield f"Wrote {rows} to {report.output}, in batches of {report.batch_size}."
    yield f"Added columns: {', '.join(report.columns)}"
