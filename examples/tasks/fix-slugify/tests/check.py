from slugify import slugify

CASES = {"Hello World": "hello-world", "Top 10": "top-10", "this -- that": "this-that", " Why not? ": "why-not"}

passed = sum(slugify(title) == slug for title, slug in CASES.items())
with open("/logs/verifier/reward.txt", "w") as file:
    print(passed / len(CASES), file=file)
