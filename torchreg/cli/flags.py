"""The argument parser, whose flags are generated from the fields of `Options`."""

import argparse
from collections.abc import Collection
from dataclasses import fields
from typing import Any, NoReturn

from torchreg import __version__
from torchreg.config.options import Options
from torchreg.config.validation import BOOLEAN, BOOLEAN_OR_NAME_LIST, NAME_LIST, format_flag
from torchreg.errors import InputError, suggest_name


class OptionParser(argparse.ArgumentParser):
    """Omits defaults from its result, so that flags can be merged over a config file. Errors raise `InputError`."""

    def __init__(self, prog: str, description: str | None, usage: str) -> None:
        super().__init__(prog, usage, description, argument_default=argparse.SUPPRESS, allow_abbrev=False)
        self.add_argument("--version", action="version", version=f"torchreg {__version__}")

    def add_options(self, names: Collection[str] | None = None) -> None:
        """Add a flag for each of the options `names`, or for all options, grouped in sections."""
        group: Any = self
        for option in fields(Options):
            if names is None and option.metadata["section"]:
                group = self.add_argument_group(option.metadata["section"])
            if names is not None and option.name not in names:
                continue
            option_type = option.metadata["type"]
            flag = format_flag(option.name)
            help_text = option.metadata["help"].replace("%", "%%")
            if option.default not in (None, (), False) and option_type is not BOOLEAN:
                help_text += f" (default: {option.default})"
            if option.name == "data":
                group.add_argument("data", nargs="?", metavar="DATA", help=help_text)
            elif option_type is BOOLEAN:
                group.add_argument(flag, action=argparse.BooleanOptionalAction, help=help_text)
            elif option_type is BOOLEAN_OR_NAME_LIST:
                group.add_argument(flag, nargs="*", metavar="X", help=help_text)
            elif option_type is NAME_LIST:
                group.add_argument(flag, nargs="+", action="extend", metavar="X", help=help_text)
            else:
                metavar = "X" if option_type.convert else "{" + ",".join(option_type.choices) + "}"
                group.add_argument(flag, metavar=metavar, help=help_text)

    def parse_options(self, arguments: list[str] | None) -> dict[str, Any]:
        """Return the unvalidated values of the flags in `arguments`. A list flag without values becomes True."""
        namespace, unknown = self.parse_known_args(arguments)
        if unknown and unknown[0].startswith("-"):
            suggestion = suggest_name(unknown[0], list(self._option_string_actions))
            raise InputError(f"There is no option {unknown[0]}.{suggestion}")
        if unknown:
            raise InputError(f"Unexpected argument {unknown[0]!r}. Put quotes around a glob, or a name with spaces.")
        return {key: True if value == [] else value for key, value in vars(namespace).items()}

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See --help.")
