"""Edits to Lightning's own files. Each looks for its spot, and says so if the spot has gone."""

import re
from typing import Callable, NamedTuple, Optional

from . import PACKAGE, ExportError

CHANGELOG = f"{PACKAGE}/CHANGELOG.md"


class Edit(NamedTuple):
    path: str
    #: What the edit looks for, in words.
    spot: str
    pattern: str
    replace: Callable[["re.Match[str]"], str]

    def apply(self, text: Optional[str]) -> str:
        matches = list(re.finditer(self.pattern, text or "", re.MULTILINE))
        if text is None or len(matches) != 1:
            found = "the file is gone" if text is None else f"found {len(matches)} such spots instead of one"
            raise ExportError(
                f"Upstream has moved. In {self.path}, looked for {self.spot}, but {found}. Check out an earlier commit"
                " of Lightning, or adapt the edit in tools/patch_export/series.py."
            )
        return text[: matches[0].start()] + self.replace(matches[0]) + text[matches[0].end() :]


def before_line(path: str, line: str, new: str) -> Edit:
    """``line`` is how the line begins, after its indentation."""
    return Edit(path, f"the line `{line}`", rf"^ *{re.escape(line)}", lambda match: new + match[0])


def in_place_of(path: str, old: str, new: str) -> Edit:
    return Edit(path, f"`{old}`", re.escape(old), lambda match: new)


def add_import(path: str, module: str, names: str) -> Edit:
    """Puts the import in its alphabetical place in the first run of imports from ``lightning.pytorch``."""

    def replace(match: "re.Match[str]") -> str:
        statements = re.split(r"^(?=from )", match[2], flags=re.MULTILINE)[1:]
        place = sum(statement.split()[1] < module for statement in statements)
        statements.insert(place, f"from {module} import {names}\n")
        return match[1] + "".join(statements)

    statement = r"from lightning\.pytorch\S* import (?:\([^)]*\))?.*\n"
    return Edit(path, "the imports from `lightning.pytorch`", rf"\A((?:.*\n)*?)((?:{statement})+)", replace)


def add_to_all(path: str, name: str) -> Edit:
    def replace(match: "re.Match[str]") -> str:
        lines = match[1].splitlines(keepends=True)
        line = f'    "{name}",\n'
        place = max((index + 1 for index, other in enumerate(lines) if other < line), default=0)
        return "".join(["__all__ = [\n", *lines[:place], line, *lines[place:]])

    return Edit(path, "`__all__`, with one name a line", r'^__all__ = \[\n((?:    "\w+",\n)+)', replace)


def add_to_changelog(line: str, pull_request: Optional[int]) -> Edit:
    if pull_request is not None:
        line += f" ([#{pull_request}](https://github.com/Lightning-AI/pytorch-lightning/pull/{pull_request}))"

    def replace(match: "re.Match[str]") -> str:
        entries = match[2].strip()
        return f"{match[1]}\n" + ("" if entries in ("", "-") else f"{entries}\n\n") + f"- {line}\n\n"

    body = r"(?:(?!##).*\n)*"
    pattern = rf"^(## \[(?i:unreleased)\].*\n{body}### Added\n)({body})"
    return Edit(CHANGELOG, "`### Added` at the top of the unreleased section", pattern, replace)
