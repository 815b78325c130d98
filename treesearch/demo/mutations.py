"""Small generic changes to Python source. Nothing here knows what a program is meant to do."""

import ast
from collections.abc import Iterator
from copy import copy
from itertools import accumulate, combinations
from typing import Any

from treesearch.demo.inputs import parse
from treesearch.demo.omissions import completions, statements

Edit = tuple[int, int, str]
"""Replaces a span of the source's UTF-8 bytes, which leaves comments and layout as they were."""

_OPERATORS: list[tuple[type[ast.AST], ...]] = [
    (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq),
    (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod),
    (ast.BitAnd, ast.BitOr, ast.BitXor, ast.LShift, ast.RShift),
    (ast.Pow, ast.Mult),
    (ast.And, ast.Or),
    (ast.In, ast.NotIn),
    (ast.Is, ast.IsNot),
]
_PAIRS = ["min max", "any all", "lower upper", "append extend", "startswith endswith", "floor ceil", "keys values"]
_ONE = ast.Constant(1)


def mutations(source: str, function: str, omissions: bool = False) -> list[Edit]:
    """Every edit to the function and to the functions and classes that it uses: for slips, or else `omissions`."""
    data = source.encode()
    starts = [0, *accumulate(map(len, data.splitlines(keepends=True)))]
    edits: dict[Edit, None] = {}
    for scope in _used(parse(source), function):
        names = {node.arg for node in ast.walk(scope) if isinstance(node, ast.arg)}
        names |= {node.id for node in ast.walk(scope) if isinstance(node, ast.Name) and type(node.ctx) is ast.Store}
        missing = statements(scope, sorted(names)) if omissions else []
        for parent, node in _mutable_nodes(scope):
            begin = starts[node.lineno - 1] + node.col_offset
            end = starts[node.end_lineno - 1] + node.end_col_offset
            for variant in (completions if omissions else _variants)(parent, node, sorted(names)):
                if (text := ast.unparse(variant)) != ast.unparse(node):
                    edits[begin, end, f"({text})" if _needs_brackets(parent, node, variant) else text] = None
            indent = data[starts[node.lineno - 1] : begin].decode()
            if isinstance(node, ast.stmt) and not isinstance(node, ast.Return) and indent.isspace():
                edits |= {(end, end, f"\n{indent}{line}"): None for line in missing}
    return list(edits)


def _used(module: ast.Module, function: str) -> list[ast.AST]:
    defined = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    used = [function]
    for name in used:
        used += sorted({getattr(node, "id", "") for node in ast.walk(defined[name])} & defined.keys() - {*used})
    return [defined[name] for name in used]


def _mutable_nodes(parent: ast.AST) -> Iterator[tuple[ast.AST, Any]]:
    for node in ast.iter_child_nodes(parent):
        hints = getattr(parent, "annotation", None), getattr(parent, "returns", None)
        if node not in hints and not isinstance(node, ast.JoinedStr | ast.pattern):
            if isinstance(node, ast.expr | ast.stmt):
                yield parent, node
            yield from _mutable_nodes(node)


def _variants(parent: ast.AST, node: Any, names: list[str]) -> Iterator[ast.AST]:
    if isinstance(node, ast.BinOp | ast.BoolOp | ast.AugAssign):
        yield from (_with(node, op=other) for other in _alternatives(node.op))
    match node:
        case ast.Compare(ops=ops):
            for at, op in enumerate(ops):
                yield from (_with(node, ops=[*ops[:at], other, *ops[at + 1 :]]) for other in _alternatives(op))
        case ast.BinOp(left=left, right=right):
            yield from (_with(node, left=right, right=left), left, right)
        case ast.BoolOp(values=values):
            yield from values
        case ast.UnaryOp(operand=operand):
            yield operand
        case ast.Constant(value=bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(value=int(value) | float(value)):
            yield from (parse(repr(other)).body[0].value for other in (value + 1, value - 1, 0, 1))  # type: ignore
        case ast.Name(id=name):
            yield from (ast.Name(other) for other in (names if name in names else _paired_with(name)))
        case ast.Attribute(attr=name):
            yield from (_with(node, attr=other) for other in _paired_with(name))
        case ast.Call(args=arguments):
            yield from (_with(node, args=swapped) for swapped in _swaps(arguments))
            yield from (argument for argument in arguments if not isinstance(parent, ast.Expr))
        case ast.Tuple(elts=items):
            yield from (_with(node, elts=swapped) for swapped in _swaps(items))
        case ast.IfExp(body=body, orelse=orelse):
            yield _with(node, body=orelse, orelse=body)
        case ast.Break() | ast.Continue():
            yield from (ast.Break(), ast.Continue(), ast.Pass())
        case ast.AugAssign() | ast.Assign() | ast.Expr(value=ast.Call()):
            yield ast.Pass()
    if isinstance(parent, ast.If | ast.IfExp | ast.While) and node is parent.test:
        yield from (ast.UnaryOp(ast.Not(), node), ast.Constant(True))
    elif _may_be_number(parent, node):
        yield from (ast.BinOp(node, ast.Add(), _ONE), ast.BinOp(node, ast.Sub(), _ONE))


def _may_be_number(parent: ast.AST, node: Any) -> bool:
    called_or_indexed = [getattr(parent, field, None) for field in ("func", "iter")]
    if isinstance(parent, ast.Attribute | ast.Subscript | ast.Expr):
        called_or_indexed.append(parent.value)
    read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
    return read and isinstance(node, ast.Name | ast.Call | ast.Subscript | ast.BinOp) and node not in called_or_indexed


def _needs_brackets(parent: Any, node: ast.AST, variant: ast.AST) -> bool:
    """Whether Python's own printer brackets the variant in that place."""
    if not isinstance(parent, ast.expr):
        return False

    def printed(new: ast.AST) -> str:
        def put(value: Any) -> Any:
            return [*map(put, value)] if isinstance(value, list) else new if value is node else value

        return ast.unparse(_with(parent, **{field: put(value) for field, value in ast.iter_fields(parent)}))

    return printed(variant) != printed(ast.Name(ast.unparse(variant)))


def _with(node: ast.AST, **fields: Any) -> ast.AST:
    changed = copy(node)
    vars(changed).update(fields)
    return changed


def _alternatives(operator: ast.AST) -> list[ast.AST]:
    return [other() for family in _OPERATORS if type(operator) in family for other in family]


def _paired_with(name: str) -> list[str]:
    return [other for pair in _PAIRS if name in pair.split() for other in pair.split()]


def _swaps(items: list[ast.expr]) -> Iterator[list[ast.expr]]:
    for one, other in combinations(range(min(len(items), 6)), 2):
        swapped = list(items)
        swapped[one], swapped[other] = items[other], items[one]
        yield swapped
