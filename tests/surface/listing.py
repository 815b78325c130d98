"""The public surface as text, and what the difference between two such texts means."""

import ast
import inspect
import json
import re

from api.middleware.metrics import Metrics
from tests.surface import public
from tests.surface.public import CHECKOUT, spelled
from treesearch.settings import Settings

FILE = CHECKOUT / "tests/surface/surface.txt"
_HEADER = """\
# All that treesearch promises to keep. `make surface` rewrites this file. A release may add to it, and no more.
# "name: type" is what a caller gives, after its position if it has one. "name -> type" is given to the caller.
"""
_REQUIRED = ", required"
_ADAPTER_CLASSES = {
    "gymnasium": ["TreesearchEnv"],
    "harbor": ["TreesearchEnvironment"],
    "inspect": ["TreesearchSandbox", "TreesearchConfig"],
    "mcp": [],
    "minisweagent": ["TreesearchEnvironment", "Config"],
    "task_rollouts": [],
    "transformers": ["TransformersSampler"],
    "treequest": ["Generator"],
    "trl": ["TreeGRPOTrainer"],
    "verl": ["TreeAgentLoop"],
}


def current():
    groups = [*_sdk(), *_adapters(), *_routes(), *_commands(), *_settings(), *_metrics()]
    return _HEADER + "".join(f"\n{name}\n" + "".join(f"    {line}\n" for line in lines) for name, lines in groups)


def compare(old, new):
    """The breaks and the additions, each as a line of text."""
    before, after = _parsed(old), _parsed(new)
    breaks, additions = [f"{key}: gone" for key in before if key not in after], []
    for key, now in after.items():
        was, group = before.get(key), key.partition(" > ")[0]
        if was is None:
            (breaks if now.endswith(_REQUIRED) and group in before else additions).append(f"{key}{now} (new)")
        elif was != now:
            (additions if _takes_all_of(now, was) else breaks).append(f"{key}{was}, and is now{now}")
    return breaks, additions


def report(breaks, additions):
    sections = {
        "BREAKS. Programs written for a release would fail. Undo these, or keep the old beside the new:": breaks,
        "Additions. They break nothing, but can never be taken back, so be sure that they are meant:": additions,
    }
    parts = [f"{title}\n" + "".join(f"  {line}\n" for line in lines) for title, lines in sections.items() if lines]
    return "".join(parts)


def _parsed(text):
    facts, group = {}, ""
    for line in text.splitlines():
        if line.startswith(" "):
            name, rest = re.fullmatch(r" +(.*?)(: .*| -> .*|)", line).groups()
            facts[f"{group} > {name}"] = rest
        elif line and not line.startswith("#"):
            facts[group := line] = ""
    return facts


def _takes_all_of(now, was):
    """Whether an input still takes each type that it did, with the same default."""
    if not (was.startswith(": ") and now.startswith(": ")):
        return False
    (old_types, old_rest), (new_types, new_rest) = (
        re.fullmatch(rf": (.*?)( = .*|{_REQUIRED}|)", each).groups() for each in (was, now)
    )
    return _alternatives(old_types) <= _alternatives(new_types) and old_rest in (new_rest, _REQUIRED)


def _alternatives(types):
    """A list that takes a new kind of item still takes the old ones."""
    if items := re.fullmatch(r"\[([^][]*)]", types):
        return {f"[{each}]" for each in items[1].split(" | ")}
    return set(types.split(" | "))


def _sdk():
    for name, thing in public.EXPORTS.items():
        if name.removeprefix("treesearch.") in public.ASYNC_ALIASES:
            yield f"type {name}", [f"is -> {thing.__name__}"]
        elif inspect.isfunction(thing):
            yield f"function {name}", _call(thing)
        elif not inspect.isclass(thing):
            yield f"type {name}", [f"is -> {spelled(thing)}"]
        elif public.is_error(thing):
            facts = [f"base -> {thing.__base__.__name__}", f"code -> {thing.code}", f"type -> {thing.type!r}"]
            own = [each for each in vars(thing).get("__annotations__", ()) if each[0] != "_"]
            yield f"error {name}", facts + sorted({*own, *public.members(thing)} - {"code", "type"})
        else:
            yield from _class(name, thing)


def _class(name, kind):
    members, made_by = public.members(kind), public.constructor(kind)
    lines = [f"{field} -> {spelled(hint)}" for field, (hint, _) in public.fields(kind).items()]
    for member, value in members.items():
        if isinstance(value, property):
            lines.append(f"{member} -> {spelled(public.signature(value.fget).return_annotation)}")
        elif member.endswith("enter__"):
            lines.append(member)
    yield f"class {name}", lines
    if made_by:
        yield f"constructor {name}", _call(made_by)[:-1]
    for member, value in members.items():
        if not (isinstance(value, property) or member.endswith("enter__")):
            yield f"method {name}.{member}", _call(value)


def _call(function):
    signature, lines = public.signature(function), []
    for position, each in enumerate(signature.parameters.values(), 1):
        if each.kind is each.VAR_KEYWORD:
            lines.append("**")
            continue
        name = each.name if each.kind is each.KEYWORD_ONLY else f"{position} {each.name}"
        default = _REQUIRED if each.default is each.empty else f" = {each.default!r}"
        lines.append(f"{name}: {spelled(each.annotation)}{default}")
    return [*lines, f"returns -> {spelled(signature.return_annotation)}"]


def _adapters():
    """From the source, since each needs its framework to be imported. The frameworks fix their methods' arguments."""
    for path in sorted(CHECKOUT.glob("treesearch/adapters/[!_]*")):
        files = path.glob("*.py") if path.is_dir() else [path]
        statements = [each for file in files for each in ast.parse(file.read_text()).body]
        classes = {each.name: each for each in statements if isinstance(each, ast.ClassDef)}
        for name in _ADAPTER_CLASSES[path.stem]:
            yield f"adapter treesearch.adapters.{path.stem}.{name}", [*dict.fromkeys(_written(classes[name]))]


def _written(kind):
    for each in kind.body:
        if isinstance(each, ast.AnnAssign):
            yield f"{each.target.id}: {ast.unparse(each.annotation)}"
        elif getattr(each, "name", "") == "__init__":
            if (ast.get_docstring(each) or "").startswith("Not public"):
                continue
            positional = each.args.args[1:]
            for at, argument in enumerate(positional, 1):
                required = _REQUIRED * (at <= len(positional) - len(each.args.defaults))
                yield f"{at} {argument.arg}: {ast.unparse(argument.annotation)}{required}"
            yield from (f"{argument.arg}: {ast.unparse(argument.annotation)}" for argument in each.args.kwonlyargs)
        elif getattr(each, "name", "_")[0] != "_":
            yield f"{each.name}()"


def _routes():
    """Then the shapes that they name: apart for requests and replies, since what breaks each differs."""
    schemas, named = public.openapi()["components"]["schemas"], {"request": set(), "reply": set()}
    for route, operation in sorted(public.routes().items(), key=lambda item: item[0].split()[::-1]):
        lines = [
            _input(f"?{each['name']}", each["schema"], each["required"], named["request"])
            for each in operation.get("parameters", ())
            if each["in"] == "query"
        ]
        for body in operation.get("requestBody", {}).get("content", {}).values():
            lines.append(f"body: {_json_type(body['schema'], named['request'])}")
        for status, reply in operation["responses"].items():
            shape = reply.get("content", {}).get("application/json", {}).get("schema")
            if status.startswith("2"):
                lines.append(f"{status} -> {_json_type(shape, named['reply'])}" if shape else status)
        yield f"route {route}", lines
    yield "routes of E2B", public.e2b_routes()
    named["reply"].add("Failure")
    for kind, names in named.items():
        shapes = {}
        while waiting := names - shapes.keys():
            for name in waiting:
                shape = schemas[name]
                shapes[name] = [
                    _input(field, schema, field in shape.get("required", ()), names)
                    if kind == "request"
                    else f"{field} -> {_json_type(schema, names)}"
                    for field, schema in shape["properties"].items()
                ]
        yield from ((f"{kind} {name}", shapes[name]) for name in sorted(shapes))


def _input(name, schema, required, named):
    default = f" = {json.dumps(schema['default'])}" if "default" in schema else ""
    return f"{name}: {_json_type(schema, named)}{_REQUIRED if required else default}"


def _json_type(schema, named):
    """Adds the shapes that it mentions to `named`."""
    if not isinstance(schema, dict):
        return "any"
    if name := schema.get("$ref", "").rpartition("/")[2]:
        if "properties" not in (shape := public.openapi()["components"]["schemas"][name]):
            return _json_type(shape, named)
        named.add(name)
        return name
    if alternatives := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(dict.fromkeys(_json_type(each, named) for each in alternatives))
    if values := schema.get("enum") or ("const" in schema and [schema["const"]]):
        return " | ".join(map(json.dumps, values))
    if schema.get("type") == "array":
        return f"[{_json_type(schema.get('items'), named)}]"
    if schema.get("type") == "object":
        value = next(iter(schema.get("patternProperties", {}).values()), schema.get("additionalProperties"))
        return f"{{{_json_type(value, named)}}}"
    return schema.get("type", "any")


def _commands():
    for name, command in sorted(public.commands().items()):
        lines, position = [], 0
        for each in command.params:
            kind = " | ".join(public.choices(each)) or spelled(public.kind_of(each))
            default = public.plain(each.default)
            rest = _REQUIRED if each.required else "" if default is None else f" = {default!r}"
            if each.param_type_name == "argument":
                lines.append(f"{(position := position + 1)}: {kind}{rest}")
            elif not each.hidden:
                lines.append(f"{each.opts[0]}: {kind}{rest}")
                aliases = [*each.opts[1:], *each.secondary_opts, *([f"${each.envvar}"] if each.envvar else [])]
                lines += [f"{alias} -> {each.opts[0]}" for alias in aliases]
        yield f"command {name}", lines


def _settings():
    fields = Settings.model_fields.items()
    yield "settings", [f"{name}: {spelled(each.annotation)} = {public.default_of(name)!r}" for name, each in fields]
    yield "variables", public.variables()


def _metrics():
    found = [each for each in Metrics().registry.collect() if each.name.startswith("treesearch_")]
    yield "metrics", sorted(f"{each.name} -> {each.type}" for each in found)
