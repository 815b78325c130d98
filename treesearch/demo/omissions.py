"""Mutations that put in something that was left out. They are many and seldom right, so they are tried second."""

import ast
from collections.abc import Iterator
from typing import Any


def completions(parent: ast.AST, node: Any, names: list[str]) -> Iterator[ast.expr]:
    """Longer expressions to put in the place of `node`."""
    if not isinstance(node, ast.expr) or isinstance(node, ast.Starred | ast.Slice | ast.Yield | ast.YieldFrom):
        return
    if isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
        for form in _forms(parent, node):
            for name in names if "{name}" in form else [""]:
                yield ast.parse(form.format(it=f"({ast.unparse(node)})", name=name), mode="eval").body


def statements(scope: ast.AST, names: list[str]) -> list[str]:
    """Lines that may be missing: one more item for a collection that the code fills, or a step of a counter."""
    lines = []
    for node in ast.walk(scope):
        match node:
            case ast.Attribute(value=ast.Name(id=owner), attr="append" | "add" | "pop" as method):
                lines += [f"{owner}.{method.replace('pop', 'append')}({name})" for name in names if name != owner]
            case ast.Assign(targets=[ast.Name(id=owner)], value=ast.Constant(value=int())):
                lines += [f"{owner} += 1", f"{owner} -= 1"]
    return sorted(set(lines))


def _forms(parent: ast.AST, node: ast.expr) -> Iterator[str]:
    match parent, node:
        case _, ast.List(elts=[]):
            yield from ("[{name}]", "[[]]", "[0]", "[1]")
        case ast.Return(), ast.Constant(value=bool()):
            yield from ("{name} == 0", "{name} != 0", "not {name}")
        case ast.Return(), _:
            yield from ("{name}", "{name} + {it}", "{it} + {name}", "{name} * {it}", "not {it}", "-{it}")
        case ast.If(test=test) | ast.While(test=test), _ if node is test:
            yield from ("not {name} or {it}", "{name} and {it}")
        case ast.Assign(targets=[ast.Name(id=target)]), _:
            yield from (f"{pick}({other}, {{it}})" for pick in ("max", "min") for other in (target, 0))
            yield from (f"{target} + {{it}}", "abs({it})")
        case ast.For() | ast.comprehension(), _:
            yield from ("{it}[1:]", "{it}[:-1]", "{it}[{name}:]", "{it}[:{name}]", "sorted({it})", "reversed({it})")
        case ast.Call(func=called), ast.Name() if node is not called:
            yield from ("{it} - {name}", "{it} + {name}", "{it}[1:]", "{it}[:-1]", "{it}[:]")
        case ast.BinOp() | ast.Compare(), ast.Name() | ast.BinOp():
            yield from ("{it} ** 2", "{it} * 2", "{it} // 2", "abs({it})")
        case ast.Subscript(slice=index), ast.Name() if node is index:
            yield from ("{it} - {name}", "{it} + {name}")
    match node:
        case ast.Constant(value=int() | float()):
            yield from ("{name}", "-{it}")
        case ast.Compare(left=left, ops=[_], comparators=[ast.Constant(value=int(bound))]):
            text = ast.unparse(left).replace("{", "{{").replace("}", "}}")
            yield from (f"({text}) {sign} {bound + step}" for sign in ("<=", ">=") for step in (-1, 1))
