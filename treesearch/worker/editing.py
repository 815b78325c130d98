"""The actions that change files. They run no program of the guest's, and return a report of what they did."""

from treesearch.actions import Content, Patch, Write
from treesearch.worker import transfers
from treesearch.worker.patches import GuestFolder, parse, plan
from treesearch.worker.patches.folder import within
from treesearch.worker.transfers import Call
from vmm.tasks import in_thread


async def write(call: Call, action: Write) -> str:
    for path, file in action.write.items():
        content = Content(text=file) if isinstance(file, str) else file
        await transfers.write(call, within(action.cwd, path), content.data(), content.mode, action.user)
    return ""


async def patch(call: Call, action: Patch) -> str:
    folder = GuestFolder(call, action.cwd, action.user)
    draft = await plan(folder, await in_thread(parse, action.patch))
    await folder.save(draft.files)
    return draft.report
