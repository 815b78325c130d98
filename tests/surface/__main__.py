"""`make surface`: rewrite the listing, the manual's reference and the async stub, and say what changed."""

from tests.surface import async_stub, listing, reference

old, new = listing.FILE.read_text(), listing.current()
for path, text in ({listing.FILE: new, async_stub.FILE: async_stub.current()} | reference.pages()).items():
    path.write_text(text)
print(listing.report(*listing.compare(old, new)) or "The public surface is as it was.")
