"""The manual's reference, made from the code's own docstrings and help."""

import inspect
from itertools import chain

import treesearch
from api.rest.sandboxes import Start
from tests.surface import public
from tests.surface.public import CHECKOUT, spelled
from treesearch.models.lifetime import Lifetime
from treesearch.models.requests import UpdateNode
from treesearch.models.templates import Options
from treesearch.settings import Settings

MARK = "<!-- `make surface` writes the rest of this page from the code. -->\n"
UNDESCRIBED = "UNDESCRIBED"

_KEYWORDS = {
    "Client.start": Start,
    "Client.pull": Options,
    "Client.build": Options,
    "Node.update": UpdateNode,
    "Sandbox.update": Lifetime,
}
"""Operations that pass their keywords on as the fields of a request."""
_SHARED_OPTIONS = "--url", "--api-key", "--data-dir", "--monitor", "--accelerator", "--kernel", "--firecracker"


def pages():
    """Each page as it should be: what was written above its mark, then the reference."""
    made = {"sdk.md": _sdk(), "commands.md": chain(_settings(), _commands()), "api.md": _routes()}
    paths = {CHECKOUT / "docs" / name: blocks for name, blocks in made.items()}
    return {
        path: path.read_text().partition(MARK)[0] + MARK + "".join(f"\n{block}\n" for block in blocks if block)
        for path, blocks in paths.items()
    }


def _table(columns, rows):
    lines = [" | ".join(str(cell).replace("|", "\\|") for cell in row) for row in rows]
    head = [f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
    return "\n".join([*head, *(f"| {line} |" for line in lines)]) if lines else ""


def _words(text):
    return " ".join((text or UNDESCRIBED).split())


def _code(names):
    return ", ".join(f"`{name}`" for name in names)


def _sdk():
    first = "local", "Client", "AsyncClient", "Tree", "Node", "Sandbox"
    exported = dict.fromkeys(getattr(treesearch, name) for name in [*first, *treesearch.__all__])
    yield "## Functions"
    yield _calls({each.__name__: each for each in exported if inspect.isfunction(each)})
    for kind in exported:
        if inspect.isclass(kind) and not public.is_error(kind):
            yield from _class(kind, "##")
    yield "## Errors"
    errors = sorted(filter(public.is_error, exported), key=lambda kind: (kind.code, len(kind.__mro__), kind.__name__))
    yield _table(
        ["Class", "A kind of", "`code`", "`type`", "Meaning"],
        [(f"`{e.__name__}`", f"`{e.__base__.__name__}`", e.code, f"`{e.type}`", _words(e.__doc__)) for e in errors],
    )
    yield "## Algorithms"
    yield "In `treesearch.algorithms`, but for `ChatPolicy`, which is in `treesearch.algorithms.chat`."
    algorithms = {name.rpartition(".")[2]: each for name, each in public.EXPORTS.items() if ".algorithms." in name}
    del algorithms["AsyncSearch"]
    yield _calls({name: each for name, each in algorithms.items() if inspect.isfunction(each)})
    aliases = {name: each for name, each in algorithms.items() if hasattr(each, "__origin__")}
    yield _table(["Type", "Is"], [(f"`{name}`", f"`{spelled(each)}`") for name, each in aliases.items()])
    for kind in filter(inspect.isclass, algorithms.values()):
        yield from _class(kind, "###")


def _class(kind, level):
    name, made_by = kind.__name__, public.constructor(kind)
    members = {} if kind is treesearch.AsyncClient else public.members(kind)
    yield f"{level} {name}"
    called = f"`{name}{_arguments(made_by)}`. " if made_by and not public.fields(kind) else ""
    yield called + _words(kind.__doc__)
    rows = [(f"`{field}`", f"`{spelled(hint)}`", text) for field, (hint, text) in public.fields(kind).items()]
    for member, value in members.items():
        if isinstance(value, property):
            hint = public.signature(value.fget).return_annotation
            rows.append((f"`{member}`", f"`{spelled(hint)}`", _words(value.__doc__)))
    yield _table(["Field", "Type", "Notes"], rows)
    yield _calls({each: value for each, value in members.items() if each[0] != "_" and callable(value)}, name)


def _calls(functions, owner=""):
    def row(name, function):
        signature, text = public.signature(function), _words(function.__doc__)
        if request := _KEYWORDS.get(f"{owner}.{name}"):
            text += f" Keywords: {_code(each for each in request.model_fields if each not in signature.parameters)}."
        returns = spelled(signature.return_annotation).replace("Self", owner)
        return f"`{name}{_arguments(function)}`", "" if returns == "None" else f"`{returns}`", text

    return _table(["Call", "Gives", "Does"], [row(*each) for each in functions.items()])


def _arguments(function):
    parameters = public.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def _commands():
    commands = {name: each for name, each in public.commands().items() if not hasattr(each, "commands")}
    options = [each for command in commands.values() for each in command.params]
    shared = [next(each for each in options if each.opts[0] == name and each.envvar) for name in _SHARED_OPTIONS]

    def is_shared(option):
        return any((option.opts, option.help) == (each.opts, each.help) for each in shared)

    yield "## Shared options"
    yield _table(["Option", "Default", "Meaning"], map(_option, shared))
    for name, command in commands.items():
        yield f"## {name.removeprefix('treesearch ')}"
        usage = " ".join([name, *(_argument(each) for each in command.params if each.param_type_name == "argument")])
        also = _code(each.opts[0] for each in command.params if is_shared(each))
        yield f"`{usage}`: {_words(command.help)}" + (f" It takes {also}." if also else "")
        yield _table(
            ["Option", "Default", "Meaning"], [_option(each) for each in command.params if not is_shared(each)]
        )


def _argument(argument):
    name = (argument.metavar or argument.name.upper()).removesuffix("...") + "..." * (argument.nargs == -1)
    return name if argument.required else f"[{name}]"


def _option(option):
    positional, default = option.param_type_name == "argument", public.plain(option.default)
    names = [_argument(option).strip("[]")] if positional else [*option.opts, *option.secondary_opts]
    notes = [option.help] if option.help else []
    notes += [f"One of {_code(public.choices(option))}."] if public.choices(option) else []
    notes += [f"Or `{option.envvar}`."] if option.envvar else []
    shown = "required" if option.required and not positional else ""
    return _code(names), shown if default is None or default is False else f"`{default}`", _words(" ".join(notes))


def _settings():
    def row(name, field):
        default = public.default_of(name)
        shown = str(default).lower() if isinstance(default, bool) else default
        values = f" One of {spelled(field.annotation)}.".replace("'", "`").replace(" |", ",")
        meaning = _words(field.description) + (values if "`" in values else "")
        return f"`{name}`", "" if default in (None, "") else f"`{shown}`", meaning

    yield "### The server's settings"
    yield _table(["Setting", "Default", "Meaning"], [row(*each) for each in Settings.model_fields.items()])


def _routes():
    schemas, by_topic = public.openapi()["components"]["schemas"], {}

    def names(schema):
        shape = schemas.get(schema.get("$ref", "").rpartition("/")[2], {})
        return [name + "?" * (name not in shape.get("required", ())) for name in shape.get("properties", ())]

    for route, operation in public.routes().items():
        query = [each for each in operation.get("parameters", ()) if each["in"] == "query"]
        takes = _code(each["name"] + "?" * (not each["required"]) for each in query)
        for body in operation.get("requestBody", {}).get("content", {}).values():
            takes = _code(names(body["schema"])) or "An action"
        row = f"`{route}`", takes, _words(operation.get("description"))
        by_topic.setdefault(operation["tags"][0], []).append(row)
    for topic, rows in by_topic.items():
        yield f"### {topic.capitalize()}"
        yield _table(["Route", "Takes", "Notes"], rows)
