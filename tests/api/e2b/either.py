"""For tests that are written once, and run with both the sync and the async SDK."""

import inspect


async def done(result):
    return await result if inspect.isawaitable(result) else result


async def pages(paginator):
    found = []
    while paginator.has_next:
        found.append(await done(paginator.next_items()))
    return found
