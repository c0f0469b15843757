"""Print the script that lets a shell complete irmanet's commands, flags, paths and overrides."""

import os
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import argcomplete
from argcomplete.completers import FilesCompleter

from irmanet.cli import SUMMARIES, command_module
from irmanet.errors import IrmanetError

_TRAINS_FLAGS_WITH_A_VALUE = ("--like", "-cd", "--config-dir", "--trust", "-c", "--cfg", "-p", "--package")


def run(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))
    parser.epilog = 'Put this line in ~/.bashrc: eval "$(irmanet completion bash)"'
    shell = parser.parse_args(argv).shell
    print(argcomplete.shellcode(["irmanet"], shell=shell))
    return 0


def answer() -> None:
    """Tell the shell what may come next on its line, and exit."""
    parser = ArgumentParser("irmanet")
    parser.add_argument("--version", action="store_true")
    subparsers = parser.add_subparsers()
    for name, summary in SUMMARIES.items():
        declared = _Declarations(add_help=False)
        if name in os.environ["COMP_LINE"].split():
            with suppress(_DeclaredError):
                command_module(name).run(declared, [])
        subparsers.add_parser(name, help=summary, parents=[declared])
    _Finder()(parser, always_complete_options=False)


class _Finder(argcomplete.CompletionFinder):
    def collect_completions(
        self, active_parsers: list[ArgumentParser], parsed_args: Namespace, cword_prefix: str
    ) -> list[str]:
        """Also offer train's overrides after a flag, where argparse expects no positional arguments."""
        found = super().collect_completions(active_parsers, parsed_args, cword_prefix)
        before = os.environ["COMP_LINE"][: int(os.environ["COMP_POINT"])].removesuffix(cword_prefix).split()
        is_flag = cword_prefix.startswith("-") or before[-1] in _TRAINS_FLAGS_WITH_A_VALUE
        if active_parsers[-1].prog != "irmanet train" or is_flag:
            return found
        return _overrides(cword_prefix, parsed_args.config_dir)


class _DeclaredError(Exception):
    """Ends a command once it has declared its arguments."""


class _Declarations(ArgumentParser):
    def parse_known_args(self, *_: Any, **__: Any) -> NoReturn:
        raise _DeclaredError

    parse_known_intermixed_args = parse_known_args


def _overrides(prefix: str, config_dir: Path | None) -> list[str]:
    from irmanet.launch.hydra.overrides import PATH_KEYS, completions

    key, equals, value = prefix.partition("=")
    if equals and key.lstrip("+") in PATH_KEYS:
        return [f"{key}={path}" for path in FilesCompleter()(value)]
    typed = [word for word in os.environ["COMP_LINE"].split() if word != prefix]
    try:
        return completions(prefix, typed, config_dir)
    except IrmanetError:  # Running the line will say what is wrong with it.
        return []
