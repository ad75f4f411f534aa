"""Frozen, validated settings, read from TOML, with errors that name the field and a valid choice."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from largebatch.errors import UserError, nearest, unknown

MAX_FILE_BYTES = 1 << 20


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        for key, value in values.items() if isinstance(values, Mapping) else ():
            if key not in cls.model_fields:
                raise ValueError(cls.explain_unknown(key))
            annotation = cls.model_fields[key].annotation
            if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
                raise ValueError(f"{key} takes a value, not true or false")
        return values

    @classmethod
    def homes(cls) -> Mapping[str, str]:
        """Where each field of the file that this class is part of belongs."""
        return {}

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        homes = {name: home for name, home in cls.homes().items() if name not in cls.model_fields}
        meant = nearest(key, [*cls.model_fields, *homes])
        if meant and meant in homes:
            return f"{key!r} is no field here; {meant!r} belongs {homes[meant]}"
        return unknown("field", key, cls.model_fields)

    @classmethod
    def parse(cls, values: Mapping[str, Any], source: object = None) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            prefix = f"{source}: " if source else ""
            raise UserError("\n".join(prefix + problem for problem in describe(error))) from None

    def replace(self, **changes: Any) -> Self:
        """A validated copy. A dict given for a section changes only the fields that it names."""
        values = {name: getattr(self, name) for name in self.model_fields_set}
        for name, change in changes.items():
            section = getattr(self, name, None)
            if isinstance(change, dict) and isinstance(section, Settings) and "name" not in change:
                change = section.replace(**change)
            values[name] = change
        return self.parse(values)


def describe(error: ValidationError) -> list[str]:
    return [_describe_one(details) for details in error.errors()]


def _describe_one(details: ErrorDetails) -> str:
    context, given = details.get("ctx", {}), details["input"]
    if details["type"] == "value_error":
        message = str(context["error"])
    elif details["type"] == "literal_error":
        message = unknown("value", given, re.findall(r"'([^']*)'", context["expected"]))
    elif details["type"] == "union_tag_invalid":
        message = unknown("name", context["tag"], re.findall(r"'([^']*)'", context["expected_tags"]))
    elif details["type"] == "missing":
        message = "this field is required"
    elif details["type"] in ("model_type", "model_attributes_type", "dict_type", "union_tag_not_found"):
        message = f"should be a section, written [{details['loc'][-1]}], not {given!r}"
    elif details["type"] == "string_pattern_mismatch":
        message = f"{given!a} has a character that is not allowed here, such as a space"
    elif details["type"] == "tuple_type":
        message = f"should be a list, such as [{given!r}]"
    else:
        message = f"{details['msg'].removeprefix('Input ')}, not {given!r}"
    # A union adds the member's tag, written <tag>, to the location.
    field = ".".join(str(part) for part in details["loc"] if not str(part).startswith("<"))
    return f"{field}: {message}" if field else message


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path} is over the limit of 1 MiB for a settings file")
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text, which TOML requires. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        # Escapes show a curly quote or a no-break space for what it is.
        shown = [ascii(text.split("\n")[int(number) - 1][:200]) for number in re.findall(r"at line (\d+)", str(error))]
        raise UserError(
            f"{path} is not valid TOML: {error} {''.join(shown)}. "
            'Lines look like name = "text", lr = 0.1 or nesterov = true.'
        ) from None
