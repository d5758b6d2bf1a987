"""The cell magic `%%memgauge`."""

from __future__ import annotations

import argparse
import ast
import importlib
import shlex
from typing import Any, NoReturn

from memgauge import _arguments
from memgauge._guard import catch_errors
from memgauge._load import captures_in, load
from memgauge._session import Session


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        usage_error = importlib.import_module("IPython.core.error").UsageError
        raise usage_error(f"{message}; write %%memgauge [--out DIR] [VARIABLE]")


def register(shell: Any) -> None:
    def memgauge(line: str, cell: str) -> object:
        """%%memgauge [--out DIR] [VARIABLE]

        Records the cell into DIR (memgauge-out by default), and shows its report, also if the cell
        fails. VARIABLE receives what `memgauge.load` gives.
        """
        return _record_cell(shell, _parse(line), cell)

    shell.register_magic_function(memgauge, "cell")


def _parse(line: str) -> argparse.Namespace:
    parser = _Parser(add_help=False)
    parser.add_argument("--out", default="memgauge-out")
    parser.add_argument("variable", nargs="?")
    try:
        options = parser.parse_args(shlex.split(line, comments=True))
    except ValueError as error:
        parser.error(str(error))
    if options.variable and not options.variable.isidentifier():
        parser.error(f"{options.variable!r} cannot be the name of a variable")
    return options


def _record_cell(shell: Any, options: argparse.Namespace, cell: str) -> object:
    statements, last_expression = _compile(shell, cell)
    # The cell may change the working folder.
    out = _arguments.folder("--out", options.out)
    earlier = captures_in(out)
    try:
        with Session(out):
            exec(statements, shell.user_global_ns, shell.user_ns)
            return last_expression and eval(last_expression, shell.user_global_ns, shell.user_ns)
    finally:
        with catch_errors("show the cell's report"):
            trace = load(*sorted(captures_in(out) - earlier) or [str(out)])
            if options.variable:
                shell.user_ns[options.variable] = trace
            importlib.import_module("IPython.display").display(trace)


def _compile(shell: Any, cell: str) -> tuple[Any, Any]:
    """Compiles the cell under its own name. As in any cell, a last expression is its result."""
    # The empty line stands for that of the magic, so that each line keeps its number.
    blank_lines = len(cell[: len(cell) - len(cell.lstrip())].split("\n"))
    source = "\n" * blank_lines + shell.transform_cell(cell)
    number = shell.displayhook.prompt_count
    file = shell.compile.cache(source, number, raw_code=source)
    tree, last_expression = shell.compile.ast_parse(source, file), None
    if tree.body and isinstance(tree.body[-1], ast.Expr):
        last_expression = shell.compile(ast.Expression(tree.body.pop().value), file, "eval")
    return shell.compile(tree, file, "exec"), last_expression
