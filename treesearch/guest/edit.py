"""The actions that change files. They run no program of the guest's, and return a report of what they did."""

from storage.concurrency import in_thread
from treesearch.guest.files import GuestFiles
from treesearch.guest.patch import GuestFolder, parse, plan
from treesearch.guest.patch.work_tree import within
from treesearch.models.actions import Content, Patch, Write


async def write(files: GuestFiles, action: Write) -> str:
    for path, file in action.write.items():
        content = Content(text=file) if isinstance(file, str) else file
        await files.write(within(action.cwd, path), content.data(), content.mode, action.user)
    return ""


async def patch(files: GuestFiles, action: Patch) -> str:
    folder = GuestFolder(files, action.cwd, action.user)
    draft = await plan(folder, await in_thread(parse, action.patch))
    await folder.save(draft.files)
    return draft.report
