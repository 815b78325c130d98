import codecs
import gzip
import io
import random
import tarfile

import pytest

from storage.oci.errors import ImageError
from tests.treesearch.builds.registries import member, tar
from treesearch import InvalidRequest, dockerfile_syntax
from treesearch.builds import dockerfile
from treesearch.builds.copy import TarFiles
from treesearch.builds.plan import Arg, Cmd, CopyStep, Entrypoint, Env, MountPoints, Note, RunStep, User, Workdir
from treesearch.local_files import DockerIgnore, read_text, tar_chunks

VARIABLES = {"A": "one two", "EMPTY": "", "FILE": "a.tar.gz"}


def steps(text, **build_args):
    return [step.step(VARIABLES) for step in dockerfile.parse(text, build_args, "amd64")[-1].steps]


@pytest.mark.parametrize(
    "text, meant",
    [
        ("ENV X=1 Y=\"$A !\" Z='$A' W=a\\ b", Env({"X": "1", "Y": "one two !", "Z": "$A", "W": "a b"})),
        ("env OLD  style $A", Env({"OLD": "style one two"})),
        ('ENV J="{\\"k\\": \\"a\\nb\\"}" E=', Env({"J": '{"k": "a\\nb"}', "E": ""})),
        ("RUN a \\\n  # note\n\n  && b # kept $A", RunStep("a   && b # kept $A")),
        ('RUN ["a", "$A"]', RunStep(["a", "$A"])),
        ("RUN [ -e /f ] && echo '<<NOT' $((1<<2))", RunStep("[ -e /f ] && echo '<<NOT' $((1<<2))")),
        ("RUN <<-EOF\n\t# kept\n\ta\n\tEOF", RunStep("# kept\na\n")),
        ("RUN cat <<'A' > /f\n$x\n\nA", RunStep("cat <<'A' > /f\n$x\n\nA")),
        ("RUN cat > /f << 'A'\n$x\nA", RunStep("cat > /f << 'A'\n$x\nA")),
        (
            'COPY --chown=1:2 --chmod=0644 ["a b", "$FILE", "c/"]',
            CopyStep(["a b", "a.tar.gz"], "c/", None, "1:2", 0o644),
        ),
        ("ADD --link x /y", CopyStep(["x"], "/y", extract=True)),
        ("COPY <<'F' /y\n$A\nF", CopyStep(["F"], "/y", {"F": "$A\n"})),
        ("RUN tee /f << NEVER", RunStep("tee /f << NEVER")),
        ("RUN --mount=type=cache,dst=/$FILE --mount=type=tmpfs,target=t a", RunStep("a", folders=["/a.tar.gz", "t"])),
        ("RUN --network=none --mount=type=secret,id=optional a", RunStep("a", offline=True)),
        ("VOLUME /a /$FILE", MountPoints(["/a", "/a.tar.gz"])),
        ("CMD a b", Cmd(["/bin/sh", "-c", "a b"])),
        ("ENTRYPOINT []", Entrypoint([])),
        ("USER ${NOBODY:-app}", User("app")),
        ('WORKDIR "/a b"', Workdir("/a b")),
    ],
)
def test_instructions(text, meant):
    assert steps(f"FROM base\n{text}\n") == [meant]


@pytest.mark.parametrize(
    "text",
    [
        'LABEL a="b \\\n c" d=${odd',
        "maintainer Ada O'Hara",
        "EXPOSE 80/tcp 443",
        "STOPSIGNAL SIGINT",
        "HEALTHCHECK --interval=5s CMD curl -f localhost",
        "ONBUILD RUN <<EOF\nfalse\nEOF",
    ],
)
def test_declarations_are_passed_over(text):
    [note] = steps(f"FROM base\n{text}\n")
    assert isinstance(note, Note) and note.text.startswith("passed over")


def test_a_shell_holds_for_its_stage_and_those_built_on_it():
    text = 'FROM base AS one\nRUN a\nSHELL ["bash", "-ec"]\nRUN b\n'
    assert steps(text)[::2] == [RunStep("a"), RunStep(["bash", "-ec", "b"])]
    assert steps(f"{text}FROM One\nENTRYPOINT c") == [Entrypoint(["bash", "-ec", "c"])]
    assert steps(f"{text}FROM base\nRUN c") == [RunStep("c")]


def test_every_refused_line_is_reported_and_no_other():
    text = "FROM --platform=linux/s390x a\nRUN --odd <<EOF\nbody\nEOF\nEXPOSE 1\nCOPY one\nRUN fine\nWHAT\nRUN <<A"
    with pytest.raises(InvalidRequest) as refused:
        dockerfile.parse(text, {}, "amd64")
    assert [line.partition(":")[0] for line in str(refused.value).split("\n")] == [
        f"Dockerfile line {number}" for number in (1, 2, 6, 8, 9)
    ]
    with pytest.raises(InvalidRequest, match=r"^Dockerfile line 1: RUN comes before the first FROM$"):
        dockerfile.parse("RUN a\nRUN b", {}, "amd64")


def test_arguments_have_scopes():
    text = "ARG TAG=1 OUTER=o\nFROM --platform=linux/amd64 app:$TAG AS One\nARG OUTER GIVEN=no UNSET TARGETARCH"
    [stage] = dockerfile.parse(f"{text}\nFROM one", {"TAG": "2"}, "amd64", target="ONE")
    assert (stage.base, stage.name) == ("app:2", "one")
    assert steps(text, GIVEN="yes") == [Arg({"OUTER": "o", "GIVEN": "yes", "TARGETARCH": "amd64"})]


def test_the_escape_directive():
    assert steps("# syntax=docker/dockerfile:1\n# escape=`\nFROM base\nENV P=c:\\x `\n Q=1") == [
        Env({"P": "c:\\x", "Q": "1"})
    ]


def test_modifiers():
    text = "${EMPTY:-d}|${EMPTY-d}|${A:+${FILE%%.*}}|${NO+x}|${FILE%.*}|${FILE#*.}|${FILE##*.}|\\$A|$"
    assert dockerfile_syntax.expand(text, VARIABLES) == "d||a||a.tar|tar.gz|gz|$A|$"


@pytest.mark.parametrize(
    "text, cause",
    [
        ("SHELL bash -c", "write SHELL as JSON"),
        ("FROM {image}", "not an image reference"),
        ("COPY --parents a b", "COPY --parents is not supported"),
        ("RUN --mount=type=secret,id=a,required true", "type=secret is not supported"),
        ("RUN --mount=type=cache,from=other,target=/c true", "type=cache,from is not supported"),
        ("RUN --mount=type=cache true", "needs a target"),
        ("RUN --network=mine true", "default, host or none"),
        ("&& true", "&& is not supported; .* end a line that goes on with"),
        ("RUN --mount=source=a,target=/c true", "type=bind is not supported"),
        ("ADD https://example.com/f /", "only local files"),
        ("COPY one", "a destination"),
        ("COPY --chmod=u+x a b", "octal"),
        ("ENV ALONE", "NAME=VALUE"),
        ('ENV A="open', 'closing " is missing'),
        ("ENV A=" + "${B:-" * 5000, "modifiers"),
        ("RUN <<EOF\ntrue", "no closing EOF"),
        ("WORKDIR", "needs an argument"),
        ("FROM --platform=linux/arm64 base", "not linux/arm64"),
        ("FROM $UNSET", "give any ARG in it a value"),
    ],
    ids=lambda text: text[:30],
)
def test_mistakes_are_refused_by_line(text, cause):
    with pytest.raises(InvalidRequest, match=f"^Dockerfile line 4: .*{cause}"):
        dockerfile.parse(f"FROM base\nRUN a \\\n b\n{text}", {}, "amd64")


@pytest.mark.parametrize("mark, encoding", [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le")])
def test_a_file_saved_on_windows_reads_like_any_other(tmp_path, mark, encoding):
    (file := tmp_path / "Dockerfile").write_bytes(mark + "from base\r\nrun é \\ \r\n b\r\n".encode(encoding))
    assert steps(read_text(file)) == [RunStep("é  b")]


def test_dockerignore(tmp_path):
    kept = {"keep.md", "src/a.md", "src/a.py", "docs/wanted/x", "temp12"}
    for name in kept | {"a.md", "src/deep/a.pyc", "b.pyc", "docs/other", ".git/HEAD", "temp1", "cache/x"}:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    ignored = DockerIgnore(
        "# keep.md\n*.md\n!keep.md\n**/*.py[co]\n/docs\n! docs/wanted\n  .git/  \ntemp?\n./cache/**\n"
    )
    with tarfile.open(fileobj=io.BytesIO(b"".join(tar_chunks(tmp_path, ignored)))) as archive:
        assert {member.name for member in archive if member.isfile()} == kept


def test_add_refuses_an_archive_that_is_cut_short():
    def added(data):
        files = TarFiles(io.BytesIO(tar(member("a.tgz", data))))
        changes = files.copied("/a.tgz", "/to", True, CopyStep([], "/to", extract=True), None, io.BytesIO())
        return [change[1] for change in changes if change[0] == "file"]

    whole = gzip.compress(tar(member("inner", random.randbytes(100_000))))
    assert added(whole) == ["/to/inner"]
    assert added(gzip.compress(b"no archive")) == added(b"") == ["/to/a.tgz"]
    with pytest.raises(ImageError, match=r"a\.tgz is not a whole tar archive"):
        added(whole[:50_000])
