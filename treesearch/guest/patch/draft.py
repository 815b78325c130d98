"""Working out the files that a patch leaves, before any is written."""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

from storage.concurrency import in_thread
from treesearch.guest.files import GuestFiles
from treesearch.guest.patch.changes import CUT_OFF, BadPatch, FilePatch
from treesearch.guest.patch.hunks import apply
from treesearch.guest.patch.parser import parse
from treesearch.guest.patch.work_tree import FileVersion, WorkTree
from treesearch.models.actions import Patch


async def apply_patch(files: GuestFiles, action: Patch, lift_limit: Callable[[], None] = lambda: None) -> str:
    """Returns a line for each file that it changed. `files` may raise `TimeoutError` until `lift_limit` is called."""
    folder = WorkTree(files, action.cwd, action.user)
    draft = await _best_draft(folder, await in_thread(parse, action.patch))
    await folder.save(draft.files, lift_limit)
    return draft.report


async def _best_draft(folder: WorkTree, changes: list[FilePatch]) -> "_PatchedFiles":
    commits = [list(group) for _, group in groupby(await _rooted(folder, changes), lambda change: change.commit)]
    orders = [commits, commits[::-1]] if len(commits) > 1 and all(change.logged for change in changes) else [commits]
    drafts, failures = [], []
    for order in orders:
        draft = _PatchedFiles(folder)
        try:
            for commit in order:
                await draft.add(commit)
            drafts.append(draft)
        except BadPatch as error:
            failures.append((draft.mismatches, error))
    if not drafts:
        raise min(failures, key=lambda failure: failure[0])[1]
    first, *others = sorted(drafts, key=lambda draft: draft.mismatches)
    if any(other.mismatches == first.mismatches and other.files != first.files for other in others):
        raise BadPatch("the log does not show which of its commits comes first; use `git format-patch --stdout`")
    return first


async def _rooted(folder: WorkTree, changes: list[FilePatch]) -> list[FilePatch]:
    """A diff of two folders is for whichever of them is here, or else for the working folder itself."""
    pairs = {change.roots for change in changes if change.roots}
    if len(pairs) != 1:
        return changes
    [(old, new)] = pairs
    if not all((change.old or old).startswith(old) and (change.new or new).startswith(new) for change in changes):
        return changes
    roots = [new, old, ""] if old.count("/") == new.count("/") == 1 else [new, old]
    needed = next((each.old.removeprefix(old) for each in changes if each.old and any(h.old for h in each.hunks)), "")
    for root in roots:
        if not root + needed or await folder.holds(root + needed):
            return [
                replace(
                    change,
                    old=change.old and root + change.old.removeprefix(old),
                    new=change.new and root + change.new.removeprefix(new),
                    roots=(old, new) if root == new else None,
                )
                for change in changes
            ]
    raise BadPatch(f"{old}{needed}: no such file in {folder}, nor is there {new}{needed}; check the paths and `cwd`")


class _PatchedFiles:
    def __init__(self, folder: WorkTree) -> None:
        self._folder = folder
        self.files: dict[str, FileVersion | None] = {}
        self.report = ""
        self.mismatches = 0
        """How many changes met another file than git made them from."""

    async def add(self, commit: list[FilePatch]) -> None:
        """Git's renames and copies all read the files as they were before the commit, whatever their order."""
        originals = {each.old: await self._load(each.old) for each in commit if each.old and each.moves}
        leaving = {each.old for each in commit if each.renames and each.old and originals[each.old]}
        replaced: set[str] = set()  # Those that got another's content before their own turn to be renamed.
        for change in commit:
            source, target = await self._names(change)
            old = current = await self._load(source) if source else None
            if source and change.moves and originals[source] and not (current and change.starts_from(current.data)):
                old = originals[source] if change.copies or source in replaced else current
            existing = await self._load(target) if target and target != source else None
            if existing and existing.data and (target not in leaving or target in replaced):
                raise BadPatch(f"{target}: the patch makes this file, but it exists")
            if target and not (old and source == target) and (was := await self._folder.read(target)) and was.is_link:
                raise BadPatch(f"{target}: a patch cannot put a file in place of a link; use a command")
            data = await self._patched(change, source, old)
            if source and not change.copies and not (change.renames and source in replaced):
                self.files[source] = None
            if source and change.renames:
                leaving.discard(source)
                replaced.discard(source)
                originals[source] = None
            if target:
                self.files[target] = FileVersion(data, change.mode or (old.mode if old else None))
                replaced |= {target} & leaving if target != source else set()
            if change.copies:
                self._folder.count(change.name, len(data))
            self.report += f"{'deleted' if not target else 'patched' if old else 'created'} {target or source}\n"

    async def _load(self, path: str) -> FileVersion | None:
        return self.files[path] if path in self.files else await self._folder.read(path)

    async def _names(self, change: FilePatch) -> tuple[str | None, str | None]:
        """Two names, as in `diff -u file.orig file`, stand for one file: the second, if it exists."""
        source, target = change.old, change.new
        if not source or not target or change.moves:
            return source, target
        if source == target and change.roots and target.startswith(change.roots[1]):
            source = change.roots[0] + target.removeprefix(change.roots[1])
        if source == target or not (second := await self._load(target)):
            name = target if change.old == target else source
            return name, name
        if (first := await self._load(source)) and first.data != second.data:
            try:
                done = await in_thread(apply, change, first.data) == second.data
            except BadPatch:
                done = False
            if done:
                raise BadPatch(f"{target} is already {source} with this patch; name the one to change on both lines")
        return target, target

    async def _patched(self, change: FilePatch, source: str | None, old: FileVersion | None) -> bytes:
        if source and not old:
            existed = change.dated or (change.blobs and change.blobs[0].strip("0")) or change.moves
            if existed or not (change.new and change.hunks) or any(hunk.old for hunk in change.hunks):
                raise BadPatch(f"{source}: no such file in {self._folder}; check the path and `cwd`")
        if old and old.is_link and change.moves:
            raise BadPatch(f"{source}: a patch cannot move or copy a link; use a command")
        before = old.data if old else b""
        known = await in_thread(change.starts_from, before)
        if old and change.blobs and not known:
            self.mismatches += 1
            if change.hunks and not change.moves and change.leads_to(before):
                raise BadPatch(f"{source}: the patch has been applied to this file already")
            if change.starts_from(b""):
                raise BadPatch(f"{source}: the patch is for an empty file, but this one is not")
        data = await in_thread(apply, change, before)
        if not change.new and change.hunks and data:
            raise BadPatch(f"{source}: the patch deletes this file, but it holds more than the patch shows")
        if known and change.new and change.hunks and any(change.hunks[-1].missing) and not change.leads_to(data):
            raise BadPatch(f"{source}: the last hunk {CUT_OFF}")
        return data
