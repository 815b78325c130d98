"""Small generic changes to Python source. Nothing here knows what a program is meant to do."""

import ast
from collections.abc import Iterator
from copy import copy
from itertools import accumulate, combinations
from typing import Any

from treesearch.demo.inputs import parse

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
    """Every edit to the function and to the functions and classes that it uses: for slips, or else `omissions`.

    Those put in something that was left out. They are many and seldom right, so they are tried second.
    """
    data = source.encode()
    starts = [0, *accumulate(map(len, data.splitlines(keepends=True)))]
    edits: dict[Edit, None] = {}
    for scope in _used(parse(source), function):
        names = {node.arg for node in ast.walk(scope) if isinstance(node, ast.arg)}
        names |= {node.id for node in ast.walk(scope) if isinstance(node, ast.Name) and type(node.ctx) is ast.Store}
        missing = _missing_statements(scope, sorted(names)) if omissions else []
        for parent, node in _mutable_nodes(scope):
            begin = starts[node.lineno - 1] + node.col_offset
            end = starts[node.end_lineno - 1] + node.end_col_offset
            for variant in (_completions if omissions else _variants)(parent, node, sorted(names)):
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


def _completions(parent: ast.AST, node: Any, names: list[str]) -> Iterator[ast.expr]:
    """Longer expressions to put in the place of `node`."""
    if not isinstance(node, ast.expr) or isinstance(node, ast.Starred | ast.Slice | ast.Yield | ast.YieldFrom):
        return
    if isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
        for form in _forms(parent, node):
            for name in names if "{name}" in form else [""]:
                yield ast.parse(form.format(it=f"({ast.unparse(node)})", name=name), mode="eval").body


def _missing_statements(scope: ast.AST, names: list[str]) -> list[str]:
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
