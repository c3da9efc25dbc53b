"""Drafts a commented config from a sample of a log and of a catalogue."""

from collections.abc import Collection, Mapping

import tomlkit

from adaptdiv_spark.commands.init import guessing
from adaptdiv_spark.commands.init.catalogue import attribute_keys, catalogue_roles
from adaptdiv_spark.commands.init.keys import Key, section, values_of
from adaptdiv_spark.commands.init.sampling import Sample, sample_of
from adaptdiv_spark.config.schema import MAX_ATTRIBUTES

_OPENING = """\
# Drafted by `adaptdiv init` from the first rows of your files. Read its guesses, then run
# `adaptdiv check` and `adaptdiv run` on it. Relative paths start at the working directory.
"""
_NO_ATTRIBUTES = """\
# Without [attributes], lists vary on embeddings that are learnt from the log.
# To vary them on a column of the catalogue, add a section such as:
# [attributes.genre]
# column = "genres"
# separator = "|"
"""
_CLOSING = """\
[rerank]
count = 10  # the length of a list
# relevance_weight = 0.3  # 1 keeps the model's order; `adaptdiv tune` finds a good value

[gates]
# max_age_hours = 26  # for a nightly job: refuse to publish from a stale log

[output]
path = "out"
# keep_runs = 7  # delete older runs
"""


def draft_config(
    log: str,
    catalogue: str | None = None,
    flags: Mapping[str, str] | None = None,
    encoding: str | None = None,
) -> str:
    """The text of a TOML file. `flags` name the log's user, item, time or value column."""
    sample = sample_of("interactions", log, encoding, list((flags or {}).values()))
    sample, roles = _with_names(sample, guessing.log_roles(sample, flags or {}))
    keys = [*guessing.missing_keys(sample.rows, roles), *guessing.log_keys(sample.rows, roles)]
    sections = [section("interactions", sample.form + keys, _passed_over(sample, roles.values()))]
    attributes = {}
    if catalogue:
        logged = set(guessing.texts_of(sample.rows[roles["item"]].unique()))
        sample = sample_of("items", catalogue, encoding, [roles["item"]], logged)
        sample, roles = _with_names(sample, catalogue_roles(sample, roles["item"], logged))
        found = attribute_keys(sample.rows, roles["item"], roles.get("title"))
        attributes = dict(list(found.items())[:MAX_ATTRIBUTES])
        keys = guessing.missing_keys(sample.rows, {"item": roles["item"]})
        keys += [Key(role, column) for role, column in roles.items()]
        used = [*roles.values(), *(values_of(own).get("column") for own in attributes.values())]
        sections.append(section("items", sample.form + keys, _passed_over(sample, used)))
    for name, keys in attributes.items():
        sections.append(section(f"attributes.{tomlkit.key(name).as_string()}", keys))
    if not any(map(values_of, attributes.values())):
        sections.append(_NO_ATTRIBUTES)
    return "\n".join([_OPENING, *sections, _CLOSING])


def _with_names(sample: Sample, roles: dict[str, str]) -> tuple[Sample, dict[str, str]]:
    """Where there is no header, each column that has a role takes its name."""
    if sample.has_header:
        return sample, roles
    rows = sample.rows.rename_columns({column: role for role, column in roles.items()})
    form = [*sample.form, Key("columns", rows.column_names, "there is no header")]
    return sample._replace(form=form, rows=rows), {role: role for role in roles}


def _passed_over(sample: Sample, used: Collection[str | None]) -> str:
    others = [name for name in sample.rows.column_names if name not in used]
    return f"Passed over: {', '.join(others)}" if others else ""
