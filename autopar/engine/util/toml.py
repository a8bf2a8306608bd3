"""Settings that users write as TOML, read into msgspec Structs, with errors that name the file and the key."""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import msgspec

T = TypeVar("T", bound=msgspec.Struct)

SIZE_LIMIT = 1 << 20

_PACKAGE = Path(__file__).parents[2]
# A wheel has the configs inside the package, and a checkout beside it.
_BUNDLED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


class SettingsError(ValueError):
    """A settings file that can't be read, or a key or value in it that is wrong."""


def find_config(name: str, group: str = "", base: Path = Path()) -> Path:
    """The config file `name` relative to `base`, or else the bundled one: `gpt-tiny` or `configs/gpt-tiny.toml`."""
    path = base / os.path.expanduser(name)
    if path.exists() and not path.is_dir():
        return path
    bundled = {file.stem: file for file in sorted((_BUNDLED / group).glob("*.toml"))}
    stem = name.removeprefix(f"{Path('configs', group)}/").removesuffix(".toml")
    if stem not in bundled:
        raise SettingsError(f"there is no file {path}, and the bundled ones are: {', '.join(bundled)}")
    return bundled[stem]


def read_toml(path: str | PathLike[str]) -> dict[str, Any]:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(SIZE_LIMIT + 1)
        if len(data) > SIZE_LIMIT:
            raise SettingsError(f"{path}: a settings file may have at most {SIZE_LIMIT:,} bytes")
        return tomllib.loads(text := data.decode("utf-8-sig"))
    except OSError as error:
        raise SettingsError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{path}: the file's encoding isn't UTF-8; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        place = re.search(r"at line (\d+),", str(error))
        # Escaped, so that a typographic quote or a no-break space shows.
        line = ": " + ascii(text.split("\n")[int(place[1]) - 1][:100]) if place else ""
        raise SettingsError(f"{path}: not valid TOML: {error}{line}") from None


def convert(table: Mapping[str, Any], kind: type[T], where: str) -> T:
    """`table` as a `kind`. Errors begin with `where`, and give keys in dotted form."""
    _refuse_unknown_keys(table, kind, where)
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        reason, _, key = str(error).partition(" - at `$")
        reason = re.sub("^Object missing required field", "missing key", reason).replace("`", "'")
        if isinstance(choices := _keys(kind).get(key := key.strip(".`")), msgspec.inspect.LiteralType):
            reason += f"; expected one of {', '.join(map(repr, choices.values))}"
        parts = [where, key, reason[:1].lower() + reason[1:]]
        raise SettingsError(": ".join(filter(None, parts))) from None


def _keys(kind: type[msgspec.Struct]) -> dict[str, msgspec.inspect.Type]:
    """Every dotted key of `kind`, with its type. Of a union that has a Struct, that one."""
    keys = {}
    pending: list[tuple[str, Any]] = [("", msgspec.inspect.type_info(kind))]
    for prefix, struct in pending:
        for field in struct.fields:
            options = getattr(field.type, "types", [field.type])
            tables = [option for option in options if isinstance(option, msgspec.inspect.StructType)]
            keys[prefix + field.encode_name] = tables[0] if tables else field.type
            pending += [(f"{prefix}{field.encode_name}.", table) for table in tables]
    return keys


def _refuse_unknown_keys(table: Mapping[str, Any], kind: type[msgspec.Struct], where: str) -> None:
    known = _keys(kind)
    pending = [("", table)]
    for prefix, entries in pending:
        for name, entry in entries.items():
            key = prefix + (f'"{name}"' if "." in name else name)
            if key not in known:
                # A right name in the wrong table is nearer than any misspelling.
                misplaced = [other for other in known if other.rpartition(".")[2] == name]
                (nearest,) = difflib.get_close_matches(key.lower(), misplaced or known, n=1, cutoff=0)
                raise SettingsError(f"{where}: unknown key '{key}'; the nearest is '{nearest}'")
            if isinstance(known[key], msgspec.inspect.StructType) and isinstance(entry, Mapping):
                pending.append((f"{key}.", entry))
