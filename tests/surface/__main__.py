"""`make surface`: rewrite the listing and the manual's reference from the code, and say what that changed."""

from tests.surface import listing, reference

old, new = listing.FILE.read_text(), listing.current()
for path, text in ({listing.FILE: new} | reference.pages()).items():
    path.write_text(text)
print(listing.report(*listing.compare(old, new)) or "The public surface is as it was.")
